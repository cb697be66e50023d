"""The cache of a language model, which may be any object that holds tensors."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensortap._core import arrays, decoders
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.text import listing
from tensortap._models.pytorch import objects


def among(returned: Any, takes_one: bool) -> Any:
    """The cache that a model returned: by its name, or last in a tuple. None if there is none."""
    if isinstance(returned, tuple | list) and not hasattr(returned, "_fields"):
        is_nested = len(returned) > 1 and not isinstance(returned[-1], torch.Tensor)
        return returned[-1] if is_nested and takes_one else None
    get = returned.get if isinstance(returned, Mapping) else lambda x: getattr(returned, x, None)
    return next((x for x in map(get, decoders.CACHE_NAMES) if x is not None), None)


def tensors_in(cache: Any) -> list[torch.Tensor]:
    return [x for _, x in objects.reachable([("", cache)]) if isinstance(x, torch.Tensor)]


def converted(cache: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy with tensors of its own, since a call changes a cache in place."""
    return copy.deepcopy(cache, {id(x): convert(x.detach()).clone() for x in tensors_in(cache)})


def filled(tensors: Mapping[str, torch.Tensor], found: Results) -> Results:
    """Write a back end's results into those tensors of a cache that have their names."""
    for name, tensor in tensors.items():
        if name in found and found[name].shape == tensor.shape:
            tensor.copy_(arrays.like(found[name], tensor))
    return found


def assembled(model: Any, named: Mapping[str, Value]) -> Any:
    """The cache whose keys and values an export takes under these names."""
    tensors = {decoders.meaning(name): value for name, value in named.items()}
    layers = [str(at) for at in range(len(tensors) // 2)]
    wanted = [(word, layer) for layer in layers for word in ("key", "value")]
    if set(wanted) != set(tensors):
        stem = re.split(r"\W", next(iter(named)))[0]
        raise Error(
            f"A cache is made of {stem}.N.key and {stem}.N.value for each layer, and not of "
            f"{listing(list(named), 4)}. Give the model's own cache from Python."
        )
    pairs = tuple((tensors["key", layer], tensors["value", layer]) for layer in layers)
    transformers = sys.modules.get("transformers")
    if not (transformers and isinstance(model, transformers.PreTrainedModel)):
        return pairs
    cache = transformers.DynamicCache(config=model.config)
    for layer, (keys, values) in enumerate(pairs):
        cache.update(keys, values, layer)
    return cache
