"""How a part comes to depend on the way in which its model is called, found by experiment."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.pairs import is_telling
from tensortap._compare.parts import Part
from tensortap._compare.precision import is_cured
from tensortap._compare.selections import Selection, Selector, Shape
from tensortap._compare.walk import DifferingParts, Walk
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import OperationFailed, stream
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._core.text import counted
from tensortap._numerics import measure, noise
from tensortap._numerics.thresholds import EXPLAINED_SHARE

_MOST_COUNTED = 32  # rows that are changed one by one
_MOST_POSITIONS = 48  # values that are tried
_NEXT_PAIRS = 8
_TAKES = {"max": "maximum", "min": "minimum", "mean": "mean", "sum": "sum", "var": "variance"}


@dataclass(frozen=True)
class Dependence:
    """The other model's operations at fault, likeliest first, and a sentence if one was earned."""

    operations: Sequence[Operation]
    reason: str | None = None


class _Positions(NamedTuple):
    """A value of the other model that counts otherwise than the reference's."""

    name: str
    reader: Operation
    mended: Array
    numbers: str  # the first that differs, in either model


def dependence_of(place: DifferingParts, walk: Walk, kind: str | None) -> Dependence | None:
    """None unless the place's values pair by rows. `kind` is the variation, under `invariance`."""
    pairs = walk.pairs
    names = (x for x in place.own.reads if x in pairs.pairs)
    reads = {x: rows for x in names if isinstance(rows := pairs.pairs[x].layout, Selection)}
    if not (place.own.steps and (reads or isinstance(place.pair.layout, Selection))):
        return None
    experiments = _Experiments(place, walk, reads, kind)
    found = itertools.chain(
        experiments.positions(),
        experiments.other_rows(),
        experiments.later_rows(),
        experiments.other_order(),
    )
    return next(found, None) or Dependence([experiments.first_unpaired()])


class _Experiments:
    def __init__(
        self, place: DifferingParts, walk: Walk, reads: Mapping[str, Selection], kind: str | None
    ) -> None:
        pairs, self._origins = walk.pairs, walk.origins
        self._place, self._pairs, self._reads, self._kind = place, pairs, dict(reads), kind
        self._layout, self._store = place.pair.layout, pairs.store
        self._expected = self._layout.apply(pairs.store[place.pair.counterpart])
        self._actual = self._layout.shared(place.own.run())
        self._least = EXPLAINED_SHARE * measure.relative_error(self._actual, self._expected)
        for name in (x for x in place.own.reads if x in pairs.input_rows):
            self._reads[name] = pairs.input_rows[name]

    def first_unpaired(self) -> Operation:
        """Since both run the same code, a right value would have been paired."""
        for op, value in self._steps({}):
            is_new = self._origins.get(op.outputs[0], op.outputs[0]) == op.outputs[0]
            if is_new and self._pairs.partners(op) and is_telling(value, Fingerprint.of(value)):
                return op
        return self._place.own.steps[-1]

    def positions(self) -> Iterator[Dependence]:
        """Whole numbers that differ in the shared rows, and whose right values cure the part."""
        pairs, last = self._pairs, self._place.pair.name
        # A wrong position looks up a row that the reference has too, and that is paired.
        summed = set[str]()
        for op in pairs.flow.steps:
            summed.update(op.outputs if op.sums == "product" or summed & {*op.inputs} else ())
        whole = Part.behind(pairs.flow, last, (summed & pairs.paired) - {last}, pairs)
        wrong = list(itertools.islice(self._wrong_positions(whole), _MOST_POSITIONS))
        # The cache may hold what earlier calls have made of their own wrong positions.
        for tried in (*([x] for x in wrong), wrong):
            after = _run(whole, {x.name: x.mended for x in tried}) if tried else None
            if after is not None and is_cured(
                self._actual, self._layout.shared(after), self._expected
            ):
                _, reader, _, numbers = first = tried[0]
                maker = pairs.flow.source.producers.get(first.name)
                local = [maker] if maker and maker.lines and maker.module == reader.module else []
                yield Dependence([*local, reader], f"The position is {numbers} in the reference.")

    def _wrong_positions(self, whole: Part) -> Iterator[_Positions]:
        store, names = self._store, [name for op in whole.operations for name in op.inputs]
        values = stream(Source(whole.operations), names, {x: whole.values[x] for x in whole.reads})
        indices = {name: x for name, x in values if is_numbers(x) and _may_count(x)}
        for op in (x for x in whole.operations if indices.keys() & x.inputs):
            for partner in self._pairs.partners(op):
                for name, twin in zip(op.inputs, partner.inputs, strict=False):
                    if name not in indices:
                        continue
                    theirs = store[twin] if twin in store else store.flow.constant(twin)
                    rows = self._rows_at(op, np.shape(theirs), indices[name].shape)
                    if not (rows and _counts_up(theirs)):
                        continue
                    own, right = rows.shared(indices[name]), rows.apply(theirs)
                    for at in np.flatnonzero(own != right)[:1]:
                        numbers = f"{own.flat[at]:.0f}, and {right.flat[at]:.0f}"
                        yield _Positions(name, op, rows.onto(indices.pop(name), right), numbers)

    def _rows_at(self, op: Operation, source: Shape, shape: Shape) -> Selection | None:
        """Those of the call that an operation belongs to, as the next pairs have them."""
        operations, selector = self._pairs.flow.source.operations, Selector()
        made = (name for later in operations[operations.index(op) :] for name in later.outputs)
        layouts = (self._pairs.pairs[x].layout for x in made if x in self._pairs.pairs)
        found = itertools.islice((x for x in layouts if isinstance(x, Selection)), _NEXT_PAIRS)
        for rows in reversed(list(found)):
            selector.note(rows)
        return selector.usual(source, shape) or self._pairs.selector.usual(source, shape)

    def other_rows(self) -> Iterator[Dependence]:
        """Rows that only the other model has, and that move the shared ones."""
        spare = {
            (name, axis): sorted(set(range(rows.shape[axis])).difference(picks))
            for name, rows in self._reads.items()
            for axis, picks in rows.picks
            if rows.shape[axis] > len(picks)
        }

        def changed(at: slice) -> dict[str, Value]:
            return _changed(self._place.own.values, {key: x[at] for key, x in spare.items()})

        def moves(at: slice) -> bool:
            after = _run(self._place.own, changed(at))
            return after is not None and self._has_moved(self._layout.shared(after), self._actual)

        if not (spare and moves(slice(None))):
            return
        op = self._first_moved(changed(slice(None)))
        if self._kind == "batch":
            taken = next((noun for word, noun in _TAKES.items() if word in op.kind.lower()), None)
            what = f"takes a {taken} over the batch" if taken else "reads other samples"
        else:
            noun = "padded position" if self._kind == "padding" else "row"
            many = min(map(len, spare.values()))
            each = (moves(slice(at, at + 1)) for at in range(many * (many <= _MOST_COUNTED)))
            what = f"reads {counted(count, noun) if (count := sum(each)) else f'{noun}s'}"
            what += " that the reference does not have" * (noun == "row")
        yield Dependence([op], f"It {what}.")

    def later_rows(self) -> Iterator[Dependence]:
        """Rows of the reference that come after the shared ones, and that move those."""
        if not isinstance(own := self._layout, Selection):
            return
        ends = {own.source[axis]: max(picks) for axis, picks in own.picks}
        later = {
            (self._pairs.pairs[name].counterpart, axis): list(range(ends[size] + 1, size))
            for name, rows in self._reads.items()
            for axis, picks in rows.picks
            if name in self._pairs.pairs
            and (size := rows.source[axis]) > len(picks)
            and size in ends
        }
        after = _run(self._place.reference, _changed(self._store, later))
        if (
            later
            and after is not None
            and self._has_moved(self._layout.apply(after), self._expected)
        ):
            op = self.first_unpaired()
            yield Dependence([op], "In the reference, it reads later positions.")

    def other_order(self) -> Iterator[Dependence]:
        """The same numbers in other rows, as where a cache is appended to at the wrong end."""
        if self._actual.shape == self._expected.shape and self._actual.dtype.kind != "c":
            actual, expected = (
                np.sort(measure.as_real(x), None) for x in (self._actual, self._expected)
            )
            if not self._has_moved(actual, expected):
                yield Dependence(
                    [self._place.own.steps[-1]], "It has the right numbers in other rows."
                )

    def _has_moved(self, after: Array, before: Array) -> bool:
        return measure.relative_error(after, before) > self._least

    def _first_moved(self, changed: Mapping[str, Value]) -> Operation:
        for (op, before), (_, after) in zip(self._steps({}), self._steps(changed), strict=True):
            for partner in self._pairs.partners(op)[:1]:
                shape = getattr(self._store.get(partner.outputs[0]), "shape", ())
                if rows := self._rows_at(op, shape, before.shape):
                    before, after = rows.shared(before), rows.shared(after)
                if (rows or shape == before.shape) and self._has_moved(after, before):
                    return op
        return self._place.own.steps[-1]

    def _steps(self, changed: Mapping[str, Value]) -> Iterator[tuple[Operation, Array]]:
        """The part's operations, each with its first result."""
        own = self._place.own
        given = {**{name: own.values[name] for name in own.reads}, **changed}
        steps = {op.outputs[0]: op for op in own.steps}
        found = stream(Source(own.operations), steps, given)
        return ((steps[name], value) for name, value in found if is_numbers(value))


def _changed(
    values: Mapping[str, Value], rows: Mapping[tuple[str, int], list[int]]
) -> dict[str, Value]:
    """Floating values, with other numbers of their usual size in these rows of these axes."""
    found: dict[str, Value] = {}
    for (name, axis), positions in rows.items():
        if arrays.is_inexact(values[name]):
            value = found.setdefault(name, np.array(values[name]))
            index, size = (
                (*[slice(None)] * axis, positions),
                measure.magnitude(value, value.dtype)[0],
            )
            shift = np.random.default_rng(0).standard_normal(value[index].shape) * size
            value[index] = 1.5 * arrays.widen(value[index]) + shift
    return found


def _run(part: Part, replaced: Mapping[str, Value]) -> Value | None:
    try:
        return part.run(replaced)
    except OperationFailed:  # on numbers that the model never gives it
        return None


def _may_count(value: Array) -> bool:
    return value.dtype != bool and value.squeeze().ndim <= 2 and noise.is_whole(value)


def _counts_up(value: Array) -> bool:
    """Whether numbers rise by one along some axis, but for padding."""
    numbers = np.nan_to_num(measure.as_real(value), posinf=0, neginf=0)
    steps = (np.diff(numbers, axis=axis) for axis, size in enumerate(numbers.shape) if size > 1)
    return any(np.isin(x, (0, 1)).all() and x.any() and numbers.max() > 1 for x in steps)
