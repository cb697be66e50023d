"""Storages cut down to the elements that tensors show, since torch saves a storage whole."""

from __future__ import annotations

import io
import pickle
import types
from collections import defaultdict
from typing import Any, NamedTuple

import torch

_ALIGNMENT = 64  # bytes. Kernels are chosen by it, so each tensor keeps its own.


class _View(NamedTuple):
    """The place of a tensor in its storage, in bytes. The last axis is that of one element."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> _View:
        width = tensor.element_size()
        strides = (*(step * width for step in tensor.stride()), 1)
        return _View(int(tensor.storage_offset()) * width, (*tensor.shape, width), strides)

    @property
    def end(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.start + (last + 1 if all(self.shape) else 0)

    def within(self, content: torch.Tensor, start: int) -> torch.Tensor:
        shape = [size if step else 1 for size, step in zip(self.shape, self.strides, strict=True)]
        return content.as_strided(shape, self.strides, start)


class Trimmed:
    """New storages for the tensors anywhere in `value`, with zeros in the gaps of a slice.

    Tensors keep their strides, and share and overlap as they did.
    """

    def __init__(self, value: Any) -> None:
        views: dict[int, set[_View]] = defaultdict(set)
        old: dict[int, torch.UntypedStorage] = {}

        class Finder(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                is_named = isinstance(part, type | types.FunctionType)
                return 0 if is_named or torch.is_storage(part) else None

            def reducer_override(self, part: Any) -> Any:
                found = _storage_in(_recipe(part)) if isinstance(part, torch.Tensor) else None
                if found is not None:
                    old[found._cdata] = found
                    views[found._cdata].add(_View.of(part))
                return NotImplemented

        Finder(io.BytesIO()).dump(value)
        self._old = old  # they go by address, and so must stay
        self._new = {key: _trimmed(old[key], views[key]) for key in views}

    def recipe(self, tensor: torch.Tensor) -> Any:
        """What a pickler saves in the place of one of the tensors."""
        recipe = _recipe(tensor)
        if (old := _storage_in(recipe)) is None:  # it is made of other tensors
            return NotImplemented
        storage, starts = self._new[old._cdata]
        return _with(recipe, storage, starts[_View.of(tensor)] // tensor.element_size())


def _trimmed(old: torch.UntypedStorage, views: set[_View]) -> tuple[Any, dict[_View, int]]:
    starts, dropped, end = {}, 0, 0
    for view in sorted(views):
        # A byte of each gap stays, so that an offset does not become zero.
        dropped += max(view.start - end - 1, 0) // _ALIGNMENT * _ALIGNMENT
        starts[view], end = view.start - dropped, max(end, view.end)
    source = torch.empty(0, dtype=torch.uint8, device=old.device).set_(old)
    # The reader of a storage takes its size for a multiple of its dtype's.
    content = source.new_zeros(min(end + -end % _ALIGNMENT, old.nbytes()) - dropped)
    for view, start in starts.items():
        if view.end > view.start:
            view.within(content, start).copy_(view.within(source, view.start))
    return content.untyped_storage(), starts


def _recipe(tensor: torch.Tensor) -> Any:
    return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _is_place(part: Any) -> bool:
    """Whether it is the arguments of a function that builds a tensor: storage, offset, ..."""
    return len(part) > 1 and torch.is_storage(part[0]) and isinstance(part[1], int)


def _storage_in(recipe: Any) -> torch.UntypedStorage | None:
    if type(recipe) is not tuple:
        return None
    if _is_place(recipe):
        return getattr(recipe[0], "_untyped_storage", recipe[0])
    return next((x for x in map(_storage_in, recipe) if x is not None), None)


def _with(recipe: Any, storage: torch.UntypedStorage, offset: int) -> Any:
    if type(recipe) is not tuple:
        return recipe
    if not _is_place(recipe):
        return tuple(_with(part, storage, offset) for part in recipe)
    old, _, *rest = recipe
    if isinstance(old, torch.TypedStorage):
        storage = torch.TypedStorage(wrap_storage=storage, dtype=old.dtype, _internal=True)
    return storage, offset, *rest
