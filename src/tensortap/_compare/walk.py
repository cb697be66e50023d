"""Walking through the other model on the reference's values, to find every place that differs.

While the models agree, a value finds its counterpart by a proposer. After a difference none
does. An anchor is then tried on what the reference's anchors read, and one that yields the
reference's numbers again has proved the pair. No pair rests on a name.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tensortap._compare import layouts
from tensortap._compare.anchors import Anchor, Anchors, Spotter
from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.pairs import Pair, Pairs, UpTo, is_telling
from tensortap._compare.parts import Part
from tensortap._compare.precision import CURED, is_cured
from tensortap._compare.proposers import AS_NEAR, Proposers
from tensortap._compare.selections import Selection
from tensortap._compare.store import Store
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Dataflow, OperationFailed, in_float64, natively
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._core.replay import Runner
from tensortap._numerics.allowance import deviation
from tensortap._numerics.matching import conformed
from tensortap._numerics.picture import picture

_TAIL = 8  # operations after an anchor, within which its result should meet the reference's
_MOST_ASSUMED = 16  # pairs that are tried for one anchor
_GUESSES = 3  # for each value
_MOST_TRIALS = 64  # to narrow one difference
_LONGEST_NARROWED = 400  # operations


@dataclass(frozen=True)
class DifferingParts:
    """Two parts that start from the same values, and end differently."""

    pair: Pair
    own: Part  # the other model's
    reference: Part
    wrong: Array  # which of the elements that the two share

    def is_cured_by(
        self, replaced: Mapping[str, Value], run: Runner = natively, share: float = CURED
    ) -> bool:
        """Whether the other model's part comes right with other values for some that it reads."""
        expected = self.pair.layout.apply(self.reference.values[self.reference.output])
        try:
            before, after = map(
                self.pair.layout.shared, (self.own.run(), self.own.run(replaced, run))
            )
            return is_cured(before, after, expected, share)
        except OperationFailed:
            return False


class Result(NamedTuple):
    """A value that the other model returns, the reference's, and their rows if they differ."""

    name: str
    counterpart: str
    rows: Selection | None = None


class Walk:
    """A run of the other model, step by step, that pairs its values and lists the `places`."""

    def __init__(self, flow: Dataflow, store: Store, results: Sequence[Result]) -> None:
        self.pairs, self.places = Pairs(flow, store), list[DifferingParts]()
        self.failures: list[OperationFailed] = []  # it ends at the first
        self.steps_run = 0
        # The first of the values that each one only rearranges.
        self.origins = {name: name for name in flow.inputs}
        self._flow, self._store, self._spotter = flow, store, Spotter(flow)
        given = flow.inputs.items()
        self.fingerprints = {name: Fingerprint.of(x) for name, x in given if is_numbers(x)}
        self.positions = {name: at for at, op in enumerate(flow.steps) for name in op.outputs}
        self._readers: defaultdict[str, list[int]] = defaultdict(list)
        for position, op in enumerate(flow.steps):
            for name in op.inputs:
                self._readers[name].append(position)
        self._results = set(flow.results.values())
        self._proposers = Proposers(self.pairs, self._tail)
        self.result_rows = {x.name: x.rows for x in results if x.rows}
        for rows in self.result_rows.values():
            self.pairs.selector.note(rows)
        self._go(0)
        for result in results:
            while not self.failures and (back := self._judge_result(*result)) is not None:
                self._go(back)

    @functools.cached_property
    def _anchors(self) -> Anchors:
        return Anchors(self._store, self.pairs.passed)

    def _go(self, position: int) -> None:
        steps, pairs = self._flow.steps, self.pairs
        while position < len(steps) and not self.failures:
            op = steps[position]
            is_done = all(name in pairs.paired or not self._is_read(name) for name in op.outputs)
            back = None if is_done else self._step(op)
            for name in (*op.inputs, *op.outputs):
                if name not in self._results and max(self._readers[name], default=0) <= position:
                    pairs.live.pop(name, None)
            self.steps_run = max(self.steps_run, position + (not self.failures))
            position = position + 1 if back is None else back

    def _step(self, op: Operation) -> int | None:
        """Run an operation and pair its values. Returns where to go back to, after a difference."""
        pairs = self.pairs
        try:
            inputs = list(map(pairs.value, op.inputs))
            outputs = pairs.run(op, inputs)
        except OperationFailed as failure:
            self.failures.append(failure.with_traceback(None))
            return None
        anchor = self._spotter.anchor(op, inputs)
        if anchor and (back := self._resynchronize(anchor)) is not None:
            return back
        for name, value in zip(op.outputs, outputs, strict=True):
            if name not in pairs.paired and self._is_read(name):
                pair = self._take(op, name, value)
                if pair and pair.deviation.is_wrong:
                    return self._settle(pair)
                if pair:
                    self._add(replace(pair, picture=picture(pair.layout.shared(value))))
        return None

    def _unquantized(self, anchor: Anchor) -> str:
        """The floating value that an anchor reads as levels, before its module has scaled it."""
        name, module = anchor.reads, anchor.operation.module
        if self.fingerprints[name].is_inexact:
            return name
        while not self._is_right(name) and (op := self._flow.source.producers.get(name)):
            is_inside = (module and op.module == module) or not self.fingerprints[name].is_inexact
            reads = (x for x in op.inputs if x in self.fingerprints)
            read = next((x for x in reads if self.fingerprints[x].size == anchor.size), None)
            if op.sums or not (is_inside and read):
                break
            name = read
        return name

    def _take(self, op: Operation, name: str, value: Value) -> Pair | None:
        """Note a value, and propose its pair."""
        self.pairs.live[name], self.origins[name] = value, name
        if not is_numbers(value):
            return None
        self.fingerprints[name] = found = Fingerprint.of(value)
        reads = (x for x in op.inputs if x in self.fingerprints)
        twin = next((x for x in reads if self.fingerprints[x].is_twin(found)), name)
        self.origins[name] = twin if twin in self.pairs.paired else self.origins[twin]
        return None if self._is_right(name) else self._proposers.pair_for(name, value, found)

    def _is_right(self, name: str) -> bool:
        return name in self.pairs.paired or self.origins.get(name) in self.pairs.paired

    def _add(self, pair: Pair) -> None:
        self.pairs.add(pair)
        stored = self._store[pair.counterpart]
        is_as_stored = stored.dtype == pair.dtype and not isinstance(pair.layout, Selection)
        self.fingerprints[pair.name] = (
            self._store.fingerprints[pair.counterpart]
            if is_as_stored
            else Fingerprint.of(self.pairs[pair.name])
        )

    def _resynchronize(self, anchor: Anchor) -> int | None:
        """Pair what an anchor reads, if that has no partner yet."""
        reads = self._unquantized(anchor) if self._flow.levels else anchor.reads
        if self._is_right(reads):
            return None
        pairs, tail, source = self.pairs, self._tail(anchor.operation), self._flow.source
        origin, ends = self.origins.get(reads, reads), [anchor.operation, *tail]
        # If it goes on to a pair, what it reads has no partner, but is right. Levels may hide more.
        right = self._first_pair_after(ends, ends, None)
        if right and not pairs.is_on_levels(pairs.own_part(right.name)):
            return None
        known = UpTo(self.positions, self.positions.get(origin, -1))
        views = () if reads in known else source.behind([reads], known)
        behind = source.behind([op.outputs[0] for op in ends], known)
        way = [op for op in behind if op.outputs[0] in self.positions]
        names, landed = dict.fromkeys([origin, *(op.outputs[0] for op in views)]), []
        for guess in pairs.guesses(names, self._candidates(anchor))[:_MOST_ASSUMED]:
            landing = self._first_pair_after(way, ends, guess)
            if landing and not (
                right and landing.deviation.error > AS_NEAR * right.deviation.error
            ):
                # An operation on rows also takes them in a wrong order, and then yields them in it.
                if pairs.is_usual(landing):
                    return self._settle(guess)
                landed.append(guess)
        return self._settle(landed[0]) if landed else None

    def _candidates(self, anchor: Anchor) -> list[str]:
        """The values that its counterpart may read, likeliest first."""
        partners = self.pairs.partners(anchor.operation) if self.pairs.selector.is_used else []
        reads = (x for op in partners[:_GUESSES] for x in op.inputs if x in self._store)
        found = [*map(self._store.origins.__getitem__, reads), *self._anchors.candidates(anchor)]
        return list(dict.fromkeys(found))

    def _tail(self, op: Operation) -> list[Operation]:
        """The next operations that need nothing else which is yet to be computed."""
        start, made, tail = self.positions[op.outputs[0]], set(op.outputs), list[Operation]()
        pending = sorted({at for name in op.outputs for at in self._readers[name]})
        while pending and len(tail) < _TAIL:
            reader = self._flow.steps[heapq.heappop(pending)]
            is_ready = all(x in made or self._is_at_hand(x, start) for x in reader.inputs)
            if is_ready and reader not in tail and reader.sums != "product":
                tail.append(reader)
                made.update(reader.outputs)
                for position in (at for name in reader.outputs for at in self._readers[name]):
                    heapq.heappush(pending, position)
        return tail

    def _is_at_hand(self, name: str, position: int) -> bool:
        """A quantized model may work out the scale of a product only after it."""
        if self.positions.get(name, 0) <= position:
            return True
        reads = self._flow.source.producers[name].inputs
        is_next = all(self.positions.get(x, 0) <= position for x in reads)
        sizes = (self.fingerprints[x].size for x in reads if x in self.fingerprints)
        return bool(self._flow.levels) and is_next and max(sizes, default=1) == 1

    def _first_pair_after(
        self, way: Sequence[Operation], ends: list[Operation], assumed: Pair | None
    ) -> Pair | None:
        """The first value of `ends` that the reference has too, other than the assumed one."""
        names, origins = {name for op in ends for name in op.outputs}, self._store.origins
        start = origins[assumed.counterpart] if assumed else None
        for name, value in self.pairs.trial(way, assumed):
            if name in names and self._is_read(name) and is_numbers(value):
                found = Fingerprint.of(value)
                pair = is_telling(value, found) and self._proposers.pair_for(
                    name, value, found, assumed
                )
                if pair and not pair.deviation.is_wrong and origins[pair.counterpart] != start:
                    return pair
        return None

    def _is_read(self, name: str) -> bool:
        return bool(self._readers[name]) or name in self._results

    def _judge_result(self, name: str, counterpart: str, rows: Selection | None) -> int | None:
        pairs = self.pairs
        value, expected = pairs.value(name), self._store.get(counterpart)
        if not (name in self._flow.variables and is_numbers(value) and is_numbers(expected)):
            return None
        assert expected is not None
        layout = rows or layouts.as_it_is(expected, expected.shape)
        plain = Pair(name, counterpart, layout, value.dtype)
        if value.shape != layout.shape:
            self._note(replace(plain, deviation=deviation(value, expected)), value)
        elif name not in pairs.paired:
            return self._settle(plain)
        elif (judged := pairs.judged(plain, value, is_settled=True)).deviation.is_wrong:
            self._note(judged, value)
        return None

    def _settle(self, pair: Pair) -> int:
        """Note the difference behind a pair, and put the earliest pair in force that mends it."""
        pairs = self.pairs
        pair = pairs.judged(pair, pairs.value(pair.name), is_settled=True)
        mending = itertools.chain(self._earlier(pair) if pair.deviation.is_wrong else (), [pair])
        first = next(mending)
        if pair.deviation.is_wrong:
            self._note(first, pairs.value(first.name))
        # One that is in force already is right for its other readers.
        pair = next(x for x in itertools.chain([first], mending) if x.name not in pairs.paired)
        value, expected = pair.layout.shared(pairs.value(pair.name)), pairs.shared(pair)
        self._add(replace(pair, picture=picture(value, expected)))
        position = self.positions[pair.name]
        for name in [x for x in pairs.live if self.positions[x] > position]:
            del pairs.live[name]
        return position + 1

    def _earlier(self, pair: Pair) -> Iterator[Pair]:
        """The pairs before a wrong one that make it right, in order."""
        pairs, origins, trials = self.pairs, self._store.origins, 0
        own, reference = pairs.parts(pair)
        whole = DifferingParts(pair, own, reference, np.ones((), bool))
        is_lost = pairs.run.lost_in(own.operations) and whole.is_cured_by({}, in_float64)
        if is_lost or len(own.steps) > _LONGEST_NARROWED:
            return
        theirs = (*(name for op in reference.steps for name in op.outputs), *reference.reads)
        pool = list(dict.fromkeys(origins[name] for name in theirs if name in origins))
        pool.sort(key=pairs.counterparts.__contains__)
        for name in (*own.reads, *(name for op in own.steps for name in op.outputs)):
            found = self.fingerprints.get(name)
            if name == pair.name or found is None or found.is_bookkeeping:
                continue
            # Its counterpart is then among the values that are paired already.
            is_rearranged = self._is_right(name) and name not in pairs.paired
            value, guesses = (
                pairs.value(name),
                pairs.guesses([name], pool[:: -1 if is_rearranged else 1]),
            )
            # Other rows of a right value may mend a shift, and be no partner for all that.
            guesses = [
                x for x in guesses if not (self._is_right(name) and isinstance(x.layout, Selection))
            ]
            changing = (x for x in guesses if not arrays.same_bits(pairs.expected(x), value))
            for guess in itertools.islice(changing, _GUESSES):
                if (trials := trials + 1) > _MOST_TRIALS:
                    return
                if self._mends(guess, pair, own):
                    guess = self._with_its_bias(guess, pair, own)
                    yield pairs.judged(guess, pairs.value(guess.name))
                    break

    def _with_its_bias(self, guess: Pair, pair: Pair, own: Part) -> Pair:
        """A bias that has no effect, like that of a key, lets the value before it pass as well."""
        for op in own.steps:
            is_next = self._flow.variables.intersection(op.inputs) == {guess.name}
            later = replace(guess, name=op.outputs[0])
            if is_next and len(op.inputs) == 2 and not op.sums and not self._is_right(guess.name):
                is_alike = np.shape(self.pairs.value(later.name)) == guess.layout.shape
                return later if is_alike and self._mends(later, pair, own) else guess
        return guess

    def _mends(self, guess: Pair, pair: Pair, own: Part) -> bool:
        for name, value in self.pairs.trial(own.steps, guess):
            if name == pair.name and value.shape == pair.layout.shape:
                return not self.pairs.judged(pair, value, guess).deviation.is_wrong
        return False

    def _note(self, pair: Pair, value: Value) -> None:
        if all(
            (x.pair.name, x.pair.counterpart) != (pair.name, pair.counterpart) for x in self.places
        ):
            expected = pair.layout.apply(self._store[pair.counterpart])
            value = pair.layout.shared(value)
            drawn, wrong = picture(value, expected), _wrong_elements(value, expected, pair)
            self.places.append(
                DifferingParts(replace(pair, picture=drawn), *self.pairs.parts(pair), wrong)
            )


def _wrong_elements(value: Array, expected: Array, pair: Pair) -> Array:
    if value.shape != expected.shape or not pair.deviation.mismatch:
        return np.ones(value.shape, bool)
    with np.errstate(all="ignore"):
        error = np.abs(arrays.widen(conformed(value, expected)) * 1.0 - arrays.widen(expected))
    return np.asarray(~(error <= pair.deviation.mismatch.allowed) & (value != expected))
