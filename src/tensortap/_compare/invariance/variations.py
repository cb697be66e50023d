"""The calls that should give a sample the same results: in a batch, padded, or with a cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensortap._compare.selections import Selection, Shape, differing_axes
from tensortap._core import arrays, decoders
from tensortap._core.arrays import Array
from tensortap._core.decoders import IDS, MASK, POSITIONS
from tensortap._core.records import Value
from tensortap._core.side import Side
from tensortap._core.subject import Call

Named: TypeAlias = Mapping[str, Value]
# For an axis, with its size in the reference's result and in the other's: the shared rows.
Rows: TypeAlias = Callable[[int, int], Sequence[int] | None]
_PADDING = 3  # positions
_MOST_STEPS = 8  # single tokens after a prefill
MOST_SAMPLES = 8  # that are padded or decoded
_NO_LABEL = -100


class DoesNotApply(Exception):
    """Its message completes "..., since"."""


@dataclass(frozen=True)
class Varied:
    """One call that is held to the reference's. It gets the cache that the one before returned."""

    call: Call
    rows: Rows | None  # None if nothing of it is compared
    first: int = 0  # the position of its first token
    is_last: bool = True
    tokens: int | None = None  # that it takes, where it is one of several calls

    def selection(self, source: Shape, shape: Shape) -> Selection | None:
        axes = differing_axes(source, shape)
        picks = [(x, tuple(self.rows(source[x], shape[x]) or ())) for x in axes if self.rows]
        is_whole = picks and all(x for _, x in picks) and self.tokens in (None, shape[axes[0]])
        return Selection(source, shape, tuple(picks)) if is_whole else None


@dataclass(frozen=True)
class Case:
    """One sample's own call, and the calls that vary it."""

    sample: int
    how: str  # as in "padded on the left"; cases with the same words run the same code
    reference: Call
    calls: Sequence[Varied]


def in_a_batch(call: Call) -> Iterator[Case]:
    """Each sample keeps its own padding."""
    sizes = [len(x) for x in _leaves(call) if x.ndim]
    count = next((x for x in sizes if x > 1), 1)
    if count < 2 or not set(sizes) <= {1, count} or sizes[0] == 1:
        raise DoesNotApply("the inputs do not share a first axis that is longer than 1")
    for sample in range(count):

        def rows(alone: int, batched: int, at: int = sample) -> Sequence[int] | None:
            return range(at * alone, (at + 1) * alone) if batched == count * alone else None

        alone = Call(*_cut((call.args, dict(call.kwargs)), sample, count))
        yield Case(sample, f"in a batch of {count}", alone, [Varied(call, rows)])


def _leaves(value: object) -> Iterator[Array]:
    if isinstance(value, Call):
        value = value.args, value.kwargs
    if isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif arrays.is_array(value):
        yield value  # type: ignore[misc]


def _cut(value: Value, sample: int, count: int) -> Value:
    if isinstance(value, Mapping):
        return {name: _cut(x, sample, count) for name, x in value.items()}
    if isinstance(value, tuple | list):
        items = [_cut(x, sample, count) for x in value]
        return getattr(value, "_make", type(value))(items)
    is_batched = arrays.is_array(value) and value.ndim and len(value) == count
    return value[sample : sample + 1] if is_batched else value


class Tokens:
    """Inputs by name, as samples of tokens. `is_decoder` if a position sees only earlier ones."""

    def __init__(self, named: Named, side: Side, is_decoder: bool) -> None:
        self._named, self._side = named, side
        self._has_encoder = f"decoder_{IDS}" in named
        self._is_decoder = is_decoder and not self._has_encoder
        given = (named.get(x) for x in (MASK, IDS, f"decoder_{IDS}"))
        first = next(filter(arrays.is_array, given), None)
        if first is None or first.ndim != 2:
            raise DoesNotApply(f"the inputs have no {MASK} or {IDS} with two axes")
        if any(decoders.is_cache(name) and x is not None for name, x in named.items()):
            raise DoesNotApply("the inputs hold a cache already")
        mask = arrays.to_numpy(first)
        self._mask: Array = mask != 0 if MASK in named else np.ones(mask.shape, bool)
        shaped = (name for name, x in named.items() if _first_sizes(x) == mask.shape)
        own = ("decoder_", "labels") if self._has_encoder else ()
        self._aligned = [name for name in shaped if not name.startswith(own)]
        # The most and the least padded are the most telling.
        order = [x for x in np.argsort(self._mask.sum(1), kind="stable") if self._mask[x].any()]
        self.count = len(order)
        self._samples = sorted({*map(int, order[: MOST_SAMPLES - 1]), *map(int, order[-1:])})
        if not order:
            raise DoesNotApply(f"the {MASK} hides every token")

    def padded(self) -> Iterator[Case]:
        if MASK not in self._named or self._aligned == [MASK]:
            raise DoesNotApply(f"the inputs have no {MASK} that is as long as another of them")
        for sample in self._samples:
            real = np.flatnonzero(self._mask[sample])
            alone, whole = self._sample(sample, real), self._sample(sample, slice(None))
            ways = [("padded on the right", self._pad(alone, 0, _PADDING), np.arange(len(real)))]
            if self._is_decoder:
                left = self._pad(alone, _PADDING, 0)
                ways.append(("padded on the left", left, np.arange(len(real)) + _PADDING))
            if len(real) < self._mask.shape[1]:
                ways.append(("with its own padding", whole, real))
            reference = self._call(alone)
            for how, named, kept in ways:
                rows = _real_rows(kept.tolist(), named[MASK].shape[1])
                yield Case(sample, how, reference, [Varied(self._call(named), rows)])

    def decoded(self, has_mask: bool) -> Iterator[Case]:
        """Never after padding on the right, which would sit in the cache."""
        cases = []
        for sample in self._samples:
            alone = self._sample(sample, np.flatnonzero(self._mask[sample]))
            alone = {name: x for name, x in alone.items() if has_mask or name != MASK}
            cases.append(self._decoded(sample, "decoded with the cache", alone, 0))
            if self._is_decoder and MASK in alone and sample == self._samples[0]:
                left = self._pad(alone, _PADDING, 0)
                how = "padded on the left and decoded with the cache"
                cases.append(self._decoded(sample, how, left, _PADDING))
        if not any(cases):
            raise DoesNotApply("no sample has two tokens to decode")
        yield from filter(None, cases)

    def _decoded(self, sample: int, how: str, named: Named, padding: int) -> Case | None:
        whole, prefix = self._call(named).kwargs, "decoder_" * self._has_encoder
        length = whole[prefix + IDS].shape[1] if prefix + IDS in whole else 0
        if length < padding + 2:
            return None
        ours = (x for x in whole if x.startswith(prefix) or x == "labels")
        stepped = [x for x in ours if _first_sizes(whole[x]) == (1, length)]
        on = {"use_cache": True} if "use_cache" in self._side.parameters.names else {}
        prefill = max(length - _MOST_STEPS, padding + (length - padding + 2) // 3)
        ends, calls = range(prefill, length + 1), []
        for start, end in zip([0, *ends], ends, strict=False):
            given = {x: whole[x][:, 0 if x == prefix + MASK else start : end] for x in stepped}
            rows = None if padding and not start else _step_rows(start, end, length)
            call = Call((), {**whole, **given, **on})
            calls.append(Varied(call, rows, max(start - padding, 0), end == length, end - start))
        return Case(sample, how, Call((), whole), calls)

    def _sample(self, sample: int, positions: Array | slice) -> dict[str, Value]:
        named = _cut(self._named, sample, len(self._mask))
        index = positions if isinstance(positions, slice) else positions.tolist()
        return {name: x[:, index] if name in self._aligned else x for name, x in named.items()}

    def _pad(self, named: Named, left: int, right: int) -> dict[str, Value]:
        def padded(name: str, value: Value) -> Value:
            filler = {IDS: self._pad_token(), "labels": _NO_LABEL}.get(name, 0)
            widths = [(0, 0), (left, right), *[(0, 0)] * (value.ndim - 2)]
            return arrays.like(
                np.pad(arrays.to_numpy(value), widths, constant_values=filler), value
            )

        return {name: padded(name, x) if name in self._aligned else x for name, x in named.items()}

    def _pad_token(self) -> int:
        if IDS not in self._aligned or self._mask.all():
            return self._side.pad_token
        return int(arrays.to_numpy(self._named[IDS])[~self._mask][0])

    def _call(self, named: Named) -> Call:
        """With the positions that `generate` would pass."""
        takes = self._is_decoder and POSITIONS in self._side.parameters.names
        if not takes or POSITIONS in named:
            return Call((), named)
        like = named.get(MASK, named.get(IDS))
        mask = arrays.to_numpy(like) if MASK in named else np.ones(np.shape(like))
        return Call((), {**named, POSITIONS: arrays.like(decoders.positions_for(mask), like)})


def _first_sizes(value: Value) -> Shape:
    return tuple(value.shape[:2]) if arrays.is_array(value) else ()


def _real_rows(real: Sequence[int], length: int) -> Rows:
    """A result may count other things than tokens, as frames of sound, or have more before them."""

    def rows(alone: int, padded: int) -> Sequence[int] | None:
        if (alone, padded) == (len(real), length):
            return real
        if alone > padded or real[-1] - real[0] >= len(real):
            return None
        return range(alone) if real[0] == 0 else None

    return rows


def _step_rows(start: int, end: int, length: int) -> Rows:
    def rows(whole: int, step: int) -> Sequence[int] | None:
        return range(end - step, end) if whole == length and step in (end - start, end) else None

    return rows
