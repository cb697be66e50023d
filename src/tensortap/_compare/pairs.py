"""The other model's values, each replaced by the reference's as soon as it is paired."""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensortap._compare import layouts
from tensortap._compare.layouts import Fingerprint, Layout, is_numbers
from tensortap._compare.levels import Probe, if_within_levels
from tensortap._compare.parts import Part
from tensortap._compare.precision import Precisions, at_a_glance, if_rounding
from tensortap._compare.selections import Selection, Selector
from tensortap._compare.sites import Sites
from tensortap._compare.store import Store
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Dataflow, OperationFailed, in_float64, stream
from tensortap._core.findings import Picture
from tensortap._core.graph import Operation
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._numerics import measure, noise
from tensortap._numerics.allowance import Deviation
from tensortap._numerics.matching import conformed
from tensortap._numerics.thresholds import HALF_ROUNDOFF, most_rounding

# A relative error, or roundoffs of a half type, within which a pair is worth a run in float64.
NEAR, _NEAR_ROUNDINGS = 1e-3, 32
_MOST_PRODUCTS = 6  # as many as an attention has


@dataclass(frozen=True)
class Pair:
    """A value of the other model, and its counterpart in the reference."""

    name: str
    counterpart: str
    layout: Layout | Selection
    dtype: np.dtype[Any]
    deviation: Deviation = Deviation()  # noqa: RUF009
    picture: Picture | None = None
    is_finite: bool = False  # so it must not get the infinities of the reference's mask


class Pairs(Mapping[str, Value]):
    """The values at hand: the inputs, those that are paired, and those in `live`."""

    def __init__(self, flow: Dataflow, store: Store) -> None:
        self.flow, self.store = flow, store
        self.pairs: dict[str, Pair] = {}
        # The latest between two shapes, for a value that is too wrong to show its own.
        self._layouts: dict[tuple[tuple[int, ...], tuple[int, ...]], Layout | Selection] = {}
        self.live: dict[str, Value] = {}
        self.run = Precisions(flow.precision)
        # The largest roundoff in either model so far. It guides the search, and excuses nothing.
        self.coarsest = store.run.coarsest()
        self.paired = set(flow.inputs)
        self.counterparts = set(store.flow.inputs)  # by their origins
        self.passed: set[Operation] = set()  # the reference's, behind its paired values
        self.selector, self._sites = Selector(), Sites(store.flow)
        self._latest: str | None = None  # of the reference's values that are paired
        self._rests: dict[str, Value] = {}  # the values with rows of their own, as put away
        self.input_rows = dict(self._input_rows())
        for rows in self.input_rows.values():
            self.selector.note(rows)

    def _input_rows(self) -> Iterator[tuple[str, Selection]]:
        for name, value in self.flow.inputs.items():
            both: tuple[Value, Value] = self.store.flow.inputs.get(name), value
            if all(is_numbers(x) and arrays.is_inexact(x) for x in both):
                equal = (rows for error, rows in self.selector.nearest(*both) if not error)
                yield from ((name, rows) for rows in itertools.islice(equal, 1))

    def __getitem__(self, name: str) -> Value:
        if name in self.live:
            return self.live[name]
        return self.expected(self.pairs[name]) if name in self.pairs else self.flow.inputs[name]

    def __contains__(self, name: object) -> bool:
        return name in self.live or name in self.paired

    def __iter__(self) -> Iterator[str]:
        return iter(self.paired | self.live.keys())

    def __len__(self) -> int:
        return len(self.paired | self.live.keys())

    def value(self, name: str) -> Value:
        """Computed again if it is not at hand."""
        if name in self:
            return self[name]
        return dict(stream(self.flow.source, [name], self, self.run))[name]

    def expected(self, pair: Pair) -> Array:
        """What takes the place of the other model's value. It keeps the rows that only that has."""
        if not pair.layout.has_rest:
            return self.shared(pair)
        kept = self._rests.get(pair.name)
        own = self.value(pair.name) if kept is None else self.store.fetch(kept)
        return pair.layout.onto(own, self.shared(pair))

    def shared(self, pair: Pair) -> Array:
        """The reference's numbers, as the other model would hold them."""
        with np.errstate(all="ignore"):
            value = pair.layout.apply(self.store[pair.counterpart]).astype(pair.dtype, copy=False)
        if pair.is_finite and arrays.is_inexact(value) and np.isneginf(value.real).any():
            value = np.maximum(value, arrays.float_info(value.dtype).min)
        return value

    def add(self, pair: Pair) -> None:
        store, origin = self.store, self.store.origins[pair.counterpart]
        if pair.layout.has_rest:
            self._rests[pair.name] = store.put_away(self.value(pair.name))
        self.pairs[pair.name] = pair
        self.paired.add(pair.name)
        self.live.pop(pair.name, None)
        found = store.fingerprints[origin]
        equal = (x for x in store.alike(found, 1e-6) if store.fingerprints[x].is_twin(found))
        self.counterparts.update([origin, *equal])
        # A further result, like the variance of a norm, is often alike by chance.
        producer = store.flow.source.producers.get(origin)
        is_main = producer is None or producer.sums is None or origin == producer.outputs[0]
        pending = [origin] if is_main and is_telling(store[origin], found) else []
        if pending and not pair.deviation.is_wrong:
            self._layouts[store[pair.counterpart].shape, pair.layout.shape] = pair.layout
            if isinstance(pair.layout, Selection):
                self.selector.note(pair.layout)
        self._latest = origin if pending else self._latest
        while pending:
            if (op := store.flow.source.producers.get(pending.pop())) and op not in self.passed:
                self.passed.add(op)
                pending.extend(op.inputs)

    def is_usual(self, pair: Pair) -> bool:
        """Whether its layout is the one that last went between its two shapes."""
        shapes = self.store[pair.counterpart].shape, pair.layout.shape
        return self._layouts.get(shapes) == pair.layout

    def partners(self, op: Operation) -> list[Operation]:
        """The reference's operations that the same code has made, likeliest first."""
        return self._sites.partners(op, self._latest, self.selector.is_used)

    def is_on_levels(self, own: Part) -> bool:
        return any(op in self.flow.levels for op in own.operations)

    def judged(
        self, pair: Pair, value: Array, assumed: Pair | None = None, is_settled: bool = False
    ) -> Pair:
        """With its deviation. `value` was computed with the pair `assumed` in force.

        A pair that `is_settled` gets every test, and a proposed one only if it is near.
        """
        counterpart = self.store[pair.counterpart]
        expected, value = pair.layout.apply(counterpart), pair.layout.shared(value)
        found = at_a_glance(value, expected, min(self.coarsest, FLOAT32_ROUNDOFF))
        if not found.is_wrong:
            return replace(pair, deviation=found)
        own, reference = self.parts(pair, assumed)
        miscounts = self.run.miscounts if not self.store.run.miscounts else {}
        if any(op in miscounts for op in own.operations):
            return replace(pair, deviation=found)
        coarsest = max(self.run.coarsest(own.names), self.store.run.coarsest(reference.names))
        found = at_a_glance(value, expected, coarsest) if coarsest > HALF_ROUNDOFF else found
        value = conformed(value, expected)
        error = measure.relative_error(value, expected)
        is_alike = (value.shape, value.dtype) == (expected.shape, expected.dtype)
        if found.is_wrong and is_alike and self.is_on_levels(own):
            real = Probe(lambda run: pair.layout.shared(own.run(run=run)), expected)
            on_zeros = functools.cache(lambda: self.on_zeros(pair, assumed))
            if allowed := if_within_levels(real, on_zeros, self.flow.levels, coarsest):
                found = Deviation(error, max(error, allowed))
            return replace(pair, deviation=found)
        # In a search, a value from far ahead may be near by chance, and is dear to judge.
        is_short = sum(op.sums == "product" for op in reference.steps) <= _MOST_PRODUCTS
        is_near = error <= max(NEAR, _NEAR_ROUNDINGS * coarsest) and is_short
        if found.is_wrong and is_alike and reference.steps and (is_near or is_settled):
            # The other model's own way to compute may cost it a few digits, but not most of them.
            is_slight = error <= max(NEAR, most_rounding(coarsest))
            forms = value, _in_float64(own, pair, value) if is_slight else value
            actual, exact = (pair.layout.undo(x, counterpart) for x in forms)
            inputs = {name: self.store[name] for name in reference.reads}
            judged = reference.operations, inputs, pair.counterpart, actual
            found = if_rounding(*judged, coarsest, self.store.computes, exact) or found
        return replace(pair, deviation=found)

    def on_zeros(self, pair: Pair, assumed: Pair | None = None) -> Probe:
        """The two parts, with zeros for all floating values that they read."""
        own, reference = self.parts(pair, assumed)
        expected = pair.layout.apply(reference.on_zeros())
        return Probe(lambda run: pair.layout.shared(own.on_zeros(run)), expected)

    def parts(self, pair: Pair, assumed: Pair | None = None) -> tuple[Part, Part]:
        """What leads to a pair in the other model, and in the reference."""
        own, origins = self.own_part(pair.name, assumed), self.store.origins
        cut = [origins[assumed.counterpart]] if assumed else []
        known: Container[str] = self.counterparts
        if self.selector.is_used:  # an earlier call may have been paired with all of the reference
            reads = (origins[self.pairs[x].counterpart] for x in own.reads if x in self.pairs)
            positions = self._sites.positions
            last = max((positions.get(name, -1) for name in (*cut, *reads)), default=-1)
            known = UpTo(positions, last, self.counterparts)
        return own, Part.behind(self.store.flow, pair.counterpart, _Either(known, cut), self.store)

    def own_part(self, name: str, assumed: Pair | None = None) -> Part:
        given = {assumed.name: self.expected(assumed)} if assumed else {}
        values = ChainMap(given, self)  # type: ignore[arg-type]
        return Part.behind(self.flow, name, _Either(self.paired, given), values)

    def guesses(self, names: Iterable[str], origins: Sequence[str]) -> list[Pair]:
        """Pairs for values that may be wrong: those that resemble them, and then those by shape."""
        ranked = (entry for name in names for entry in self._guesses(name, origins))
        distinct: dict[tuple[str, float, bytes], Pair] = {}
        for rank, pair in sorted(ranked, key=lambda entry: entry[0]):
            expected = self.expected(pair)
            sample = expected.flat[:: expected.size // 256 | 1]
            distinct.setdefault((pair.name, rank, sample.tobytes()), pair)
        return list(distinct.values())

    def _guesses(self, name: str, origins: Sequence[str]) -> Iterator[tuple[float, Pair]]:
        value = self.value(name)
        twins = (twin for origin in origins for twin in self.store.twins[origin])
        for twin in twins if is_numbers(value) else ():
            other = self.store[twin]
            if arrays.is_inexact(other) != arrays.is_inexact(value):
                continue
            if other.size != value.size:
                found = self._guessed_rows(other, value)
                yield from ((rank, Pair(name, twin, rows, value.dtype)) for rank, rows in found)
                continue
            error, layout = layouts.nearest(other, value)
            plain = layouts.as_it_is(other, value.shape)
            if error < layouts.CORRELATED:
                yield round(error, 4), Pair(name, twin, layout, value.dtype)
            elif usual := self._layouts.get((other.shape, value.shape)):
                yield layouts.CORRELATED, Pair(name, twin, usual, value.dtype)
            if error >= layouts.CORRELATED or layout != plain:
                is_alike = other.squeeze().shape == value.squeeze().shape
                yield 2.0 - is_alike, Pair(name, twin, plain, value.dtype)

    def _guessed_rows(self, other: Array, value: Array) -> Iterator[tuple[float, Selection]]:
        if self.selector.is_used and arrays.is_inexact(value):
            for error, rows in self.selector.nearest(other, value):
                if error < layouts.CORRELATED:
                    yield round(error, 4), rows
            if usual := self.selector.usual(other.shape, value.shape):
                yield layouts.CORRELATED, usual

    def trial(
        self, operations: Sequence[Operation], assumed: Pair | None
    ) -> Iterator[tuple[str, Value]]:
        """What these operations yield with one more pair in force. It ends where one fails."""
        values = {assumed.name: self.expected(assumed)} if assumed else {}
        changed = set(values)
        for op in operations:
            is_unchanged = assumed and changed.isdisjoint(op.inputs)
            is_at_hand = not op.inputs or all(name in self for name in op.outputs)
            if assumed and ((is_unchanged and is_at_hand) or assumed.name in op.outputs):
                continue
            try:
                given = [values[x] if x in values else self.value(x) for x in op.inputs]
                outputs = dict(zip(op.outputs, self.run(op, given), strict=True))
            except OperationFailed:
                return
            values |= outputs
            if not is_unchanged:
                changed.update(outputs)
                yield from outputs.items()


@dataclass(frozen=True)
class _Either:
    first: Any
    second: Any

    def __contains__(self, name: object) -> bool:
        return name in self.first or name in self.second


@dataclass(frozen=True)
class UpTo:
    """The values, or those `among` some, up to and including a position."""

    positions: Mapping[str, int]
    last: int
    among: Container[object] | None = None

    def __contains__(self, name: object) -> bool:
        is_among = self.among is None or name in self.among
        return is_among and self.positions.get(str(name), -1) <= self.last


def _in_float64(own: Part, pair: Pair, value: Array) -> Array:
    """What a part yields in float64, or else the value that it yielded."""
    try:
        exact = pair.layout.shared(own.run(run=in_float64))
    except OperationFailed:
        return value
    return exact if np.shape(exact) == value.shape else value


def is_telling(value: Array, found: Fingerprint) -> bool:
    """Whether two models can hardly hold these numbers by chance, as they can a mask or a size."""
    is_uniform = value.size > 1 and math.isclose(found.rms, abs(found.mean), rel_tol=1e-6)
    return arrays.is_inexact(value) and not is_uniform and not noise.is_whole(value)
