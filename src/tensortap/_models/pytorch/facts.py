"""What there is to compare in a model's results, beside the elements of its tensors."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tensortap._core.results import Fact
from tensortap._models.pytorch import objects

NamedFact = tuple[str, Fact]

_SPELLED_OUT = (
    *(type(None), str, bytes, numbers.Number, np.generic, enum.Enum, range, slice, type, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_OWN = "its own"


def text_of(value: Any, depth: int = 3) -> str:
    """A Python value, the same in every run: without addresses, and with sets in order."""
    if isinstance(value, _SPELLED_OUT):
        return repr(value)
    if depth and isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(text_of(item, depth - 1) for item in value))}}}"
    if depth and isinstance(value, list | tuple):
        return f"[{', '.join(text_of(item, depth - 1) for item in value)}]"
    return "a tensor" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"


def of_structure(
    value: Any, path: str, is_minor: bool = False, inside: tuple[int, ...] = ()
) -> Iterator[NamedFact]:
    """The types, keys and plain values in a nested output. Numbers and text are arrays."""
    if isinstance(value, torch.Tensor):
        kind = "Tensor" if type(value) is torch.nn.Parameter else type(value).__name__
        yield f"the type of {path}", Fact(kind, path)
        if value.layout == torch.strided and not value.is_nested and value.numel():
            axes = zip(value.stride(), value.shape, strict=True)
            strides = ", ".join(str(stride) if length > 1 else "any" for stride, length in axes)
            yield f"the stride of {path}", Fact(f"({strides})", path, is_minor=True)
    elif isinstance(value, np.ndarray | numbers.Number | np.generic | str):
        is_array = isinstance(value, np.ndarray)
        yield f"the type of {path}", Fact("ndarray" if is_array else "a scalar", path)
    elif isinstance(value, (*_SPELLED_OUT, set, frozenset)):
        yield path, Fact(text_of(value), is_minor=is_minor)
    elif id(value) not in inside and not callable(value):
        yield f"the type of {path}", Fact(type(value).__name__, is_minor=is_minor)
        if isinstance(value, dict):
            yield f"the order of the keys of {path}", Fact(text_of([*value]), is_minor=True)
        items = objects.items(path, value)
        # Any other object's attributes may be private bookkeeping.
        is_minor |= not (items or dataclasses.is_dataclass(value))
        for child_path, child in items or objects.fields(path, value):
            yield from of_structure(child, child_path, is_minor, (*inside, id(value)))


def memory_name(tensor: str) -> str:
    return f"the memory of {tensor}"


def of_memory(
    given: Mapping[str, Any], stored: Mapping[str, Any], outputs: Mapping[str, Any]
) -> Iterator[NamedFact]:
    """Which input or state each new tensor shares its memory with: a later write would show it."""
    owners = {objects.memory_of(x): path for path, x in reversed(list(_filled(given)))}
    among_outputs: dict[int, str] = {}
    for tensors, known in [(stored, owners), (outputs, among_outputs)]:
        for name, tensor in _filled(tensors):
            memory = objects.memory_of(tensor)
            owner = owners.get(memory)
            yield memory_name(name), Fact(f"shared with {owner}" if owner else _OWN, name)
            if not owner and (first := known.setdefault(memory, name)) != name:
                yield f"what {name} is a view of", Fact(first, name, is_minor=True)


def _filled(values: Mapping[str, Any]) -> Collection[objects.Child]:
    return [(name, x) for name, x in values.items() if isinstance(x, torch.Tensor) and x.numel()]
