"""Judging values against their source operations, with no tolerance from the user."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Cause
from tensortap._core.graph import Operation, Precision, Source, full_precision
from tensortap._core.precision import ReducedPrecision, operand_roundoff
from tensortap._core.records import Value
from tensortap._core.replay import OUT_OF_MEMORY, Replay, replay
from tensortap._numerics import measure, noise
from tensortap._numerics.allowance import Deviation, Doubts, deviation
from tensortap._numerics.parts import part_of
from tensortap._numerics.thresholds import margin_for

_TRIALS_AT_A_TIME = 4
_MOST_TRIALS = 48
_HALF_INFINITY = 0x7C00  # its bits, which NumPy compares far faster than its value
_WORTH_CUTTING = 1 << 16  # elements in the largest value of a step that can be cut


@dataclass(frozen=True)
class Judgement:
    """How far each value of one step is from its reference."""

    native: Replay  # without the values between the inputs and the observed ones
    observed: Mapping[str, Value]  # with the replay's elements where they have no right value
    # For each observed value that the operations could compute, in their order.
    deviations: Mapping[str, Deviation]
    reduced: Sequence[ReducedPrecision]  # what was declared, and may have mattered
    # The discrete operation that rounding-sized noise had to flip to explain the values.
    flipped: Operation | None = None
    overflow: Operation | None = None  # the first whose result is too large for float16


def judge(
    operations: Sequence[Operation],
    inputs: Mapping[str, Value],
    observed: Mapping[str, Value],
    precision: Precision = full_precision,
    leeway: Mapping[str, Array] | None = None,
) -> Judgement:
    """Hold `observed` to what `operations` make of `inputs`.

    Each test is dearer than the last and is made only for values that failed it: the reference
    in their own dtype, then in float64, then in float64 with noise. Where few elements of a large
    step fail the first, the other two are tried on just those. `leeway` has how far rounding is
    known to move some of the values, beyond what noise in these operations shows.
    """
    return _Tests(operations, inputs, observed, precision).run(dict(leeway or {}))


class _Tests:
    def __init__(
        self,
        operations: Sequence[Operation],
        inputs: Mapping[str, Value],
        observed: Mapping[str, Value],
        precision: Precision,
    ) -> None:
        self._operations, self._inputs = operations, inputs
        self._declared: dict[Operation, ReducedPrecision] = {}
        self._overflow: Operation | None = None
        self._coarsest, self._largest = 0.0, 0
        self._native = native = self._natively(observed, precision)
        self._replay = functools.partial(replay, inputs=inputs, observed=observed)
        made = (name for op in operations for name in op.outputs)
        names = [name for name in made if name in observed and native.computed(name)]
        if any(op.unwritten for op in operations):
            observed = {**observed, **_as_written(operations, inputs, observed, native, names)}
        self._observed = observed
        self._deviations = {name: deviation(observed[name], native.values[name]) for name in names}
        self._flipped: Operation | None = None
        self._trials = 0

    def _natively(self, observed: Mapping[str, Value], precision: Precision) -> Replay:
        """A fused kernel has many values that it never stores. Each goes after its last use."""
        last_use = {name: op for op in self._operations for name in (*op.outputs, *op.inputs)}
        native = Replay(dict(self._inputs))
        for op in self._operations:
            native.advance(op, observed)
            self._note(op, native.values, precision)
            for name in (*op.inputs, *op.outputs):
                if last_use[name] is op and name not in observed and name not in self._inputs:
                    native.values.pop(name, None)
        return native

    def _note(self, op: Operation, values: Mapping[str, Value], precision: Precision) -> None:
        inputs, outputs = list(map(values.get, op.inputs)), list(map(values.get, op.outputs))
        if reduced := precision(op, inputs):
            self._declared[op] = reduced
        self._coarsest = max([self._coarsest, *map(_roundoff, filter(arrays.is_inexact, outputs))])
        if op.free_axes:
            shaped = [values[x] for x in op.inputs if arrays.is_inexact(values.get(x))]
            self._largest = max([self._largest, *(math.prod(x.shape) for x in shaped)])
        may_overflow = inputs and not (self._overflow or op.moves)
        if may_overflow and any(map(_is_too_large, outputs)):
            self._overflow = None if any(map(_is_too_large, inputs)) else op

    def run(self, spreads: dict[str, Array]) -> Judgement:
        if self._largest >= _WORTH_CUTTING and not self._declared:
            for name in self._doubted():
                self._deviations[name] = self._in_part(name) or self._deviations[name]
        if self._doubted():
            self._in_float64(spreads)
        if self._doubted():
            self._leave_out_unsound()
        reduced = (x for x in self._declared.values() if x.operand_roundoff or self._trials)
        named = list(dict.fromkeys(x for x in reduced if x.setting))
        found = self._native, self._observed, self._deviations
        return Judgement(*found, named, self._flipped, self._overflow)

    def _in_part(self, name: str) -> Deviation | None:
        doubts, native = self._deviations[name].doubts, self._native
        # Behind a half type, float64 holds the other elements to a narrower margin too.
        if not doubts or margin_for(self._coarsest) < margin_for(_roundoff(native.values[name])):
            return None
        behind = Source(self._operations).behind([name], native.gaps)
        return _settled(behind, native.values, name, doubts) if behind[-1].free_axes else None

    def _doubted(self, precise: Replay | None = None) -> list[str]:
        """The values with wrong elements. No other test can excuse a wrong shape or dtype."""
        wrong = [name for name, found in self._deviations.items() if found.wrong_elements]
        return wrong if precise is None else list(filter(precise.computed, wrong))

    def _wrong_elements(self) -> int:
        return sum(found.wrong_elements for found in self._deviations.values())

    def _leave_out(self, name: str, reason: str) -> None:
        self._native.gaps[name] = reason
        del self._deviations[name]

    def _behind_doubted(self) -> tuple[Operation, ...]:
        return Source(self._operations).behind(self._doubted())

    def _precisely(self, run: noise.Precise) -> Replay:
        found = self._replay(self._behind_doubted(), run=run)
        for name in self._doubted():
            if found.gaps.get(name) == OUT_OF_MEMORY:
                self._leave_out(name, f"{OUT_OF_MEMORY} in float64")
        return found

    def _in_float64(self, spreads: dict[str, Array]) -> None:
        operations = self._behind_doubted()
        native = self._native.in_full(operations)
        exact = self._precisely(noise.Precise(native))
        coarsest = self._coarsest

        def rejudge() -> None:
            for name in self._doubted(exact):
                behind = Source(operations).behind([name]) if self._declared else ()
                reduced = operand_roundoff(map(self._declared.get, behind))
                values = self._observed[name], native[name], exact.values[name]
                self._deviations[name] = deviation(*values, spreads.get(name), coarsest, reduced)

        rejudge()
        self._flipped = first_flip(operations, native, exact.values)
        if not self._doubted(exact):
            return
        rounding = noise.rounding_operations(operations, native, exact.values)
        rounding |= noise.cutting_operations(self._declared, native)
        while self._doubted(exact) and rounding and self._trials < _MOST_TRIALS:
            before = self._wrong_elements()
            for trial in range(self._trials, self._trials + _TRIALS_AT_A_TIME):
                noisy = self._precisely(noise.Noisy(native, rounding, trial, self._declared))
                self._flipped = self._flipped or first_flip(operations, noisy.values, exact.values)
                for name in filter(noisy.computed, self._doubted(exact)):
                    moved = _movement(noisy.values[name], exact.values[name])
                    spreads[name] = np.maximum(spreads.get(name, 0.0), moved)
            self._trials += _TRIALS_AT_A_TIME
            rejudge()
            # More trials help only while they find new flips, or explain more elements.
            patience = _MOST_TRIALS // 2 if self._flipped else 0
            if self._trials >= patience and self._wrong_elements() > 0.9 * before:
                break

    def _leave_out_unsound(self) -> None:
        """A GPU settles writes to one place in any order, so a reference may not repeat."""
        again = self._replay(self._behind_doubted())
        for name in self._doubted(again):
            if deviation(again.values[name], self._native.values[name]).is_wrong:
                self._leave_out(name, "its reference gives different numbers each time")
            elif reason := _out_of_range(Source(self._operations).behind([name]), self._inputs):
                self._leave_out(name, reason)


def _settled(
    behind: Sequence[Operation], values: Mapping[str, Value], name: str, doubts: Doubts
) -> Deviation | None:
    """None leaves the matter to the whole value: a part can clear elements, but blames none."""
    spread = np.zeros(len(doubts.positions))
    if not (runs := _at(behind, values, name, doubts.positions, 0)):
        return None
    again, exact = runs
    left, found = doubts.rejudged(again, exact, spread)
    if left.any() and (
        runs := _at(behind, values, name, doubts.positions[left], _TRIALS_AT_A_TIME)
    ):
        spread[left] = np.abs(np.array(runs[2:]) - runs[1]).max(axis=0)
        left, found = doubts.rejudged(again, exact, spread)
    return None if left.any() else found


def _at(
    behind: Sequence[Operation], values: Mapping[str, Value], name: str, where: Array, trials: int
) -> list[Array] | None:
    """Some elements of a value in its own dtype, in float64, and in each trial with noise.

    None if a run has no finite answer, or flips something: only the whole can tell of that.
    """
    part = part_of(behind, values, name, where)
    run = functools.partial(replay, part.operations, part.inputs, {})
    native = run()
    exact, found = run(noise.Precise(native.values)), []

    def runs() -> Iterator[Replay]:
        yield from (native, exact)
        if trials:
            rounding = noise.rounding_operations(part.operations, native.values, exact.values)
            yield from (run(noise.Noisy(native.values, rounding, x, {})) for x in range(trials))

    for one in runs():
        if not one.computed(name) or tuple(one.values[name].shape) != part.shape:
            return None
        if first_flip(part.operations, one.values, exact.values):
            return None
        found.append(measure.as_real(arrays.to_numpy(one.values[name][part.index])))
    return found if np.isfinite(found).all() else None


def _as_written(
    operations: Sequence[Operation],
    inputs: Mapping[str, Value],
    observed: Mapping[str, Value],
    native: Replay,
    names: Sequence[str],
) -> dict[str, Value]:
    """Observed values, with the replay's elements wherever those come from fresh memory."""

    def with_ones(op: Operation, given: Sequence[Value]) -> Sequence[Value]:
        outputs = op.evaluate(given, False)
        return [
            arrays.like(np.ones_like(arrays.on_device(x)), x) if position in op.unwritten else x
            for position, x in enumerate(outputs)
        ]

    other, found = replay(operations, inputs, observed, with_ones), {}
    for name in filter(other.computed, names):
        seen, zeros, ones = (
            arrays.on_device(x[name]) for x in (observed, native.values, other.values)
        )
        if seen.shape == zeros.shape == ones.shape and seen.dtype == zeros.dtype:
            is_fresh = (zeros != ones) & (zeros == zeros)
            found[name] = arrays.like(np.where(is_fresh, zeros, seen), observed[name])
    return found


def _out_of_range(operations: Sequence[Operation], inputs: Mapping[str, Value]) -> str | None:
    """An infinity in an input that is shown in a narrower dtype may be finite to the kernel."""
    shown = (name for op in operations if op.nature == "unrounded" for name in op.inputs)
    for name in shown:
        if arrays.is_inexact(inputs.get(name)) and np.isposinf(inputs[name]).any():
            return f"{name} overflows {arrays.dtype_name(inputs[name])}, but is read as float32"
    return None


def first_flip(
    operations: Sequence[Operation], one: Mapping[str, Value], other: Mapping[str, Value]
) -> Operation | None:
    """The first operation that turns nearly equal inputs into different discrete results."""

    def flips(name: str) -> bool:
        if not (arrays.is_array(one.get(name)) and arrays.is_array(other.get(name))):
            return False
        a, b = arrays.on_device(one[name]), arrays.on_device(other[name])
        if a.shape != b.shape:
            return True
        if not (measure.is_numeric(a) and noise.is_whole(a) and noise.is_whole(b)):
            return False
        if arrays.same_bits(a, b):
            return False
        x, y = measure.as_real(a), measure.as_real(b)
        is_discrete = measure.could_have_fraction(np.minimum(np.abs(x), np.abs(y)), a.dtype)
        return bool((is_discrete & (np.abs(x - y) >= 1)).any())

    with np.errstate(all="ignore"):
        return next((op for op in operations if any(map(flips, op.outputs))), None)


def cause_of(flipped: Operation | None) -> Cause:
    if flipped is None:
        return "rounding"
    return "quantization" if flipped.nature == "quantizes" else "tie"


def _roundoff(value: Value) -> float:
    """By name, so as not to convert the value. A packed type that NumPy lacks has none."""
    known = np.sctypeDict.get(arrays.dtype_name(value))
    return measure.roundoff(np.dtype(known)) if known else 0.0


def _is_too_large(value: Value) -> bool:
    if not (arrays.is_array(value) and arrays.dtype_name(value) == "float16"):
        return False
    halves = arrays.on_device(value).astype(np.float16, copy=False)
    return bool((halves.view(np.int16) == _HALF_INFINITY).any())


def _movement(noisy: Value, exact: Value) -> Array:
    a, e = arrays.on_device(noisy), arrays.on_device(exact)
    if not measure.is_numeric(e):
        return np.zeros(e.shape)
    if a.shape != e.shape:
        return np.zeros(measure.as_real(e).shape)
    with np.errstate(all="ignore"):
        moved = np.abs(measure.as_real(a) - measure.as_real(e))
    return np.where(np.isfinite(moved), moved, 0.0)
