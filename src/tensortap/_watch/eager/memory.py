"""Which logged value each piece of memory holds."""

from __future__ import annotations

import functools
import math
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from tensortap._models.pytorch.origins import CallSite
from tensortap._numerics.joining import Shard

_MOST_WINDOWS = 512  # of one storage, as the slices of a data set are


class Window(NamedTuple):
    """The part of a storage that a tensor shows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(x: torch.Tensor) -> Window:
        return Window(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype)

    def onto(self, other: torch.Tensor) -> torch.Tensor:
        """What it shows of that tensor's storage."""
        if self == Window.of(other):
            return other
        empty = torch.empty(0, dtype=self.dtype, device=other.device)
        return empty.set_(other.untyped_storage(), self.offset, self.shape, self.strides)


@functools.lru_cache(maxsize=1 << 14)
def _extent(x: Window) -> tuple[int, int, int]:
    """In bytes: where it starts, where it ends, and how many of those between it shows."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True))
    shown = math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride)
    start, width = x.offset * x.dtype.itemsize, x.dtype.itemsize
    return (start, start + span * width, shown * width) if all(x.shape) else (0, 0, 0)


def _overlap(a: Window, b: Window) -> bool:
    return _extent(a)[0] < _extent(b)[1] and _extent(b)[0] < _extent(a)[1]


def _covers(a: Window, b: Window) -> bool:
    start, end, shown = _extent(a)
    return shown == end - start and start <= _extent(b)[0] and _extent(b)[1] <= end


@dataclass(eq=False, slots=True)
class Held:
    """A value in memory. It has `number` in the log of that `stretch`."""

    place: CallSite
    packed: str = ""  # its sketch, unless the operation that writes it is still `pending`
    digest: int = 0
    number: int = -1
    stretch: int = -1
    name: str | None = None
    field: str | None = None
    shard: Shard | None = None
    pending: Any = None


@dataclass(eq=False)
class Memory:
    """What is known of one storage."""

    known: dict[Window, Held] = field(default_factory=dict)  # just what these windows show now
    writes: dict[Window, Held] = field(default_factory=dict)  # what any other shows a part of
    place: CallSite | None = None  # where it came from, or was last sliced
    is_computed: bool = False  # torch has allocated or written it, so what it holds is not data
    is_doubted: bool = False  # it may have been written unseen

    def write(self, window: Window, held: Held) -> None:
        if self.writes or self.known:
            self.known = {x: y for x, y in self.known.items() if not _overlap(window, x)}
            kept = [x for x in self.writes.items() if x[0] != window and not _covers(window, x[0])]
            self.writes = dict(kept[-_MOST_WINDOWS:])
        self.known[window] = self.writes[window] = held

    def remember(self, window: Window, held: Held) -> None:
        if len(self.known) > _MOST_WINDOWS:
            self.known = {x: y for x, y in self.known.items() if x in self.writes}
        self.known[window] = held

    def behind(self, window: Window) -> list[tuple[Window, Held]]:
        return [(x, held) for x, held in self.writes.items() if _overlap(window, x)]

    def rearranged(self, window: Window) -> Window | None:
        """The known window that has just the same elements."""
        extent = _extent(window)
        alike = (x for x in self.known if _extent(x) == extent and x.dtype == window.dtype)
        return next(alike, None) if extent[2] == extent[1] - extent[0] else None


class Memories:
    """Those of the storages that are alive."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[Any], Memory]] = {}

    def of(self, owner: object) -> Memory:
        key, by_id = id(owner), self._by_id
        if (found := by_id.get(key)) is None:
            found = by_id[key] = weakref.ref(owner, lambda _: by_id.pop(key, None)), Memory()
        return found[1]
