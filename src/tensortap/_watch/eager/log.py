"""Writing operations down, with the values that they read traced to those that wrote them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.records import Line
from tensortap._models.pytorch.originals import is_dense
from tensortap._models.pytorch.origins import CallSite
from tensortap._numerics.sketch import digest_of, sketch_of
from tensortap._recording import operations
from tensortap._recording.operations import EARLIER, INPUT, STATE, VIEW, Site
from tensortap._watch.eager.memory import Held, Memories, Memory, Window
from tensortap._watch.torch_compile.memory import is_readable

_RECORDS_AT_A_TIME = 2048
_NO_WINDOW = Window((1,), (1,), 0, torch.uint8)  # for a tensor without a storage of its own


class Log:
    """The log of one process. `write` gets its records, and the lines of the sites among them."""

    def __init__(self, write: Callable[[str, Iterable[Line]], None]) -> None:
        self._write = write
        self._records: list[str] = []
        self._lines: list[Line] = []
        self._sites: dict[tuple[object, ...], tuple[int, CallSite]] = {}
        self._memories = Memories()
        self._stretch = self._values = 0

    def add(
        self,
        site: int,
        inputs: Sequence[Held],
        outputs: Sequence[Held] | None,
        **details: Any,
    ) -> int:
        """Log an operation, and return the number of its first output."""
        read = list(map(self.number, inputs))
        first, made = self._values, None if outputs is None else [x.packed for x in outputs]
        self._records.append(operations.encoded(site, read, made, **details))
        for number, held in enumerate(outputs or (), first):
            held.number, held.stretch = number, self._stretch
        self._values += 1 if outputs is None else len(outputs)
        if len(self._records) >= _RECORDS_AT_A_TIME:
            self._flush()
        return first

    def number(self, held: Held) -> int:
        """A value of an earlier stretch is logged again, so that each can be read alone."""
        if held.stretch != self._stretch:
            site = self.site(STATE if held.name else EARLIER, held.place)
            self.add(site, (), [held], name=held.name, field=held.field, shard=held.shard)
        return held.number

    def site(
        self, kind: str, place: CallSite, ops: tuple[str, ...] = (), is_builtin: bool = True
    ) -> int:
        key = kind, id(place), ops
        if key not in self._sites:
            self._sites[key] = len(self._sites), place
            site = Site(kind, place.lines, place.module, place.phase, ops, is_builtin)
            self.note("site", dataclasses.asdict(site))
            self._lines += place.lines
        return self._sites[key][0]

    def note(self, kind: str, content: object) -> None:
        self._records.append(f"{json.dumps({kind: content}, separators=(',', ':'))}\n")

    def end(self, has_step: bool) -> None:
        self.note("end", has_step)
        self._flush()
        self._stretch, self._values = self._stretch + 1, 0

    def _flush(self) -> None:
        self._write("".join(self._records), self._lines)
        self._records, self._lines = [], []

    def memory(self, tensor: torch.Tensor) -> tuple[Memory, Window]:
        if not is_dense(tensor):
            memory = self._memories.of(tensor)
            memory.is_doubted = True
            return memory, _NO_WINDOW
        storage = tensor.untyped_storage()
        memory, window = self._memories.of(storage), Window.of(tensor)
        # NumPy, or another process, can write to what cannot be resized.
        if not storage.resizable() and not any(x.name for x in memory.writes.values()):
            memory.is_doubted = True
        return memory, window

    def written(self, tensor: torch.Tensor, place: CallSite, pending: Any = None) -> Held:
        """The value that a tensor has been given. If that is `pending`, it is looked at later."""
        memory, window = self.memory(tensor)
        held = Held(place, pending=pending) if pending else _sketched(Held(place), tensor)
        memory.write(window, held)
        memory.is_computed, memory.is_doubted = True, False
        return held

    def read(
        self, tensor: torch.Tensor, place: CallSite, as_it_is: bool = False
    ) -> tuple[Held, int]:
        """The value that a tensor shows, and a hash of how it rearranges that, or 0."""
        memory, window = self.memory(tensor)
        own = window if window in memory.known or as_it_is else memory.rearranged(window) or window
        if held := self._known(memory, own, tensor):
            is_plain = own == window and not (tensor.is_conj() or tensor.is_neg())
            return held, 0 if is_plain else _arrangement(own, window, tensor.is_conj())
        behind = [] if memory.is_doubted else memory.behind(window)
        inputs = [self._resolved(x, part, tensor) for part, x in behind]
        held = _sketched(Held(memory.place or place), tensor)
        if behind:
            numbers = {"offset": window.offset - behind[0][0].offset, "shape": window.shape}
            self.add(self.site(VIEW, held.place), inputs, [held], numbers=numbers)
            memory.remember(window, held)
        else:
            held.place = followed_by(held.place, place)
            self.add(self.site(INPUT, held.place, is_builtin=not memory.is_computed), (), [held])
            memory.write(window, held)
        memory.is_doubted = False
        return held, 0

    def _known(self, memory: Memory, window: Window, tensor: torch.Tensor) -> Held | None:
        held = memory.known.get(window)
        if held and held.pending:
            return self._resolved(held, window, tensor)
        if held and memory.is_doubted:
            if digest_of(_as_array(_shown(window, tensor))) != held.digest:
                return None
            memory.is_doubted = False
        return held

    def _resolved(self, held: Held, window: Window, tensor: torch.Tensor) -> Held:
        """The program reads it, and so has waited for whatever writes it."""
        if held.pending:
            (site, inputs, details), held.pending = held.pending, None
            self.add(site, inputs, [_sketched(held, _shown(window, tensor))], **details)
        return held


@functools.cache
def followed_by(origin: CallSite, reader: CallSite) -> CallSite:
    """The place where a value came from, with the line that went on with it."""
    stack = tuple(dict.fromkeys([*origin.lines[:1], *reader.lines]))
    return dataclasses.replace(origin, lines=stack)


@functools.lru_cache(maxsize=1 << 14)
def _arrangement(own: Window, shown: Window, is_conjugate: bool) -> int:
    return zlib.crc32(repr((own.strides, shown.shape, shown.strides, is_conjugate)).encode())


def _shown(window: Window, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if window is _NO_WINDOW else window.onto(tensor)


def _sketched(held: Held, tensor: torch.Tensor) -> Held:
    sketch = sketch_of(_as_array(tensor))
    held.packed, held.digest = operations.packed(sketch), sketch.digest
    return held


def _as_array(tensor: torch.Tensor) -> Array:
    if (tensor.layout != torch.strided and not tensor.is_mkldnn) or tensor.is_nested:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if not is_readable(tensor):
        return np.zeros(0)
    is_plain = tensor.dtype is torch.float32 and tensor.is_cpu and is_dense(tensor)
    if is_plain and tensor.is_contiguous() and tensor.data_ptr() and not tensor.is_neg():
        memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        return np.ndarray(tensor.shape, np.float32, memory)
    return arrays.to_numpy(tensor)
