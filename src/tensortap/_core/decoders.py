"""The names under which language models take tokens and a cache, and what follows from them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.inputs import InputSpec
from tensortap._core.records import Value

IDS, MASK, POSITIONS = "input_ids", "attention_mask", "position_ids"
_SWITCH = "use_cache_branch"
# Of the argument and the result in Python, and the first word of those of an export.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "mems")
_CACHE = re.compile(
    rf"(?:output(?:\.|\['))?(?:{'|'.join(CACHE_NAMES)}|past|present|present_key_values)"
    r"(?:\b|_(?=\d|key|value|conv|ssm))"
)


def is_cache(name: str) -> bool:
    """Whether an input or a result is a part of the cache."""
    return _CACHE.match(name) is not None


def meaning(name: str) -> tuple[str, ...]:
    """What `cache.layers[0].keys`, `past_key_values.0.key` and `present.0.key` have in common."""
    words = [x for x in re.findall(r"[A-Za-z_]\w*", name) if x != "output"]
    if not words:  # a position is not a name
        return (name,)
    attends = [word for word in ("cross", "encoder") if is_cache(name) and word in name][:1]
    last = words[-1].removesuffix("_cache").removesuffix("s")
    return last, *re.findall(r"\b\d+\b", name), *["cross"] * len(attends)


def positions_for(mask: Array) -> Array:
    """Those that `generate` passes."""
    real = (mask != 0).astype(np.int64)
    return np.asarray((real.cumsum(-1) - 1) * real)


def without_empty_cache(named: Mapping[str, Value]) -> dict[str, Value]:
    """The inputs of a first call, without those that `implied` would make for its cache."""
    cache = {name: x for name, x in named.items() if is_cache(name)}
    is_empty = all(x is None or 0 in getattr(x, "shape", ()) for x in cache.values())
    return {k: x for k, x in named.items() if not (is_empty and (k in cache or k == _SWITCH))}


def implied(named: Mapping[str, Value], specs: Sequence[InputSpec]) -> dict[str, Array]:
    """The inputs that an export declares and that follow from the tokens, where they are lacking.

    They are the mask, the positions, the token types, an empty cache, and the switch of a merged
    decoder.
    """
    if not arrays.is_array(named.get(IDS)) or (ids := arrays.to_numpy(named[IDS])).ndim != 2:
        return {}
    pasts = [x for name, x in named.items() if is_cache(name) and np.ndim(x) > 2]
    seen = pasts[0].shape[-2] if pasts else 0
    mask = np.ones((len(ids), seen + ids.shape[1]), np.int64)
    mask = arrays.to_numpy(named[MASK]) if MASK in named else mask
    made = {MASK: mask, "token_type_ids": np.zeros_like(ids)}
    made |= {POSITIONS: positions_for(mask)[..., -ids.shape[1] :]} if mask.ndim == 2 else {}
    found = {}
    for spec in (x for x in specs if x.name not in named and not x.optional):
        if spec.name in made:
            found[spec.name] = made[spec.name].astype(spec.dtype)
        elif spec.name == _SWITCH:
            found[spec.name] = np.full([1] * len(spec.shape or ()), seen > 0, spec.dtype)
        elif is_cache(spec.name) and spec.shape and not pasts:
            sizes = [x if isinstance(x, int) else 0 for x in spec.shape]
            sizes[0] = sizes[0] or len(ids)
            found[spec.name] = np.zeros(sizes, spec.dtype)
    return found
