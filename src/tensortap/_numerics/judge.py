"""Judging values against their source operations, with no tolerance from the user."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Cause
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._core.replay import Replay, replay
from tensortap._numerics import measure, noise
from tensortap._numerics.allowance import Deviation, deviation

_TRIALS_AT_A_TIME = 4
_MOST_TRIALS = 48


@dataclass(frozen=True)
class Judgement:
    """How far each value of one step is from its reference."""

    native: Replay
    # For each observed value that the operations could compute, in their order.
    deviations: Mapping[str, Deviation]
    # The discrete operation that rounding-sized noise had to flip to explain the values.
    flipped: Operation | None = None


def judge(
    operations: Sequence[Operation],
    inputs: Mapping[str, Value],
    observed: Mapping[str, Value],
    stays_half: bool = False,
) -> Judgement:
    """Hold `observed` to what `operations` make of `inputs`.

    Each test is dearer than the last and is made only for values that failed it: the reference
    in their own dtype, then in float64, then in float64 with noise. `stays_half` is the graph's.
    """
    native = replay(operations, inputs, observed)
    made = [name for op in operations for name in op.outputs]
    names = [name for name in made if name in observed and native.computed(name)]
    if any(op.nature == "unwritten" for op in operations):
        observed = {**observed, **_as_written(operations, inputs, observed, native, names)}
    deviations = {name: deviation(observed[name], native.values[name]) for name in names}
    doubted = _still_wrong(deviations, names)
    if not doubted:
        return Judgement(native, deviations)

    exact = replay(operations, inputs, observed, noise.Precise(native.values))
    doubted = [name for name in doubted if exact.computed(name)]
    coarsest = _coarsest(native.values.get(name) for name in made)

    def rejudge(spreads: Mapping[str, Array]) -> list[str]:
        for name in doubted:
            references = native.values[name], exact.values[name]
            deviations[name] = deviation(observed[name], *references, spreads.get(name), coarsest)
        return _still_wrong(deviations, doubted)

    doubted = rejudge({})
    flipped = first_flip(operations, native.values, exact.values)
    rounding = noise.rounding_operations(operations, native.values, exact.values)
    spreads: dict[str, Array] = {}
    trials = 0
    while doubted and rounding and trials < _MOST_TRIALS:
        before = _wrong_elements(deviations)
        for trial in range(trials, trials + _TRIALS_AT_A_TIME):
            shaking = noise.Noisy(native.values, rounding, trial, stays_half)
            noisy = replay(operations, inputs, observed, shaking)
            flipped = flipped or first_flip(operations, noisy.values, exact.values)
            for name in filter(noisy.computed, doubted):
                moved = _movement(noisy.values[name], exact.values[name])
                spreads[name] = np.maximum(spreads.get(name, 0.0), moved)
        trials += _TRIALS_AT_A_TIME
        doubted = rejudge(spreads)
        # More trials help only while they find new flips, or explain more elements.
        patience = _MOST_TRIALS // 2 if flipped else 0
        if trials >= patience and _wrong_elements(deviations) > 0.9 * before:
            break
    for name in doubted:
        if reason := _out_of_range(Source(operations).behind([name]), inputs):
            native.gaps[name] = reason
            del deviations[name]
    return Judgement(native, deviations, flipped)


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
            arrays.like(np.ones_like(arrays.to_numpy(x)), x) if op.nature == "unwritten" else x
            for x in outputs
        ]

    other, found = replay(operations, inputs, observed, with_ones), {}
    for name in filter(other.computed, names):
        seen, zeros, ones = (
            arrays.to_numpy(x[name]) for x in (observed, native.values, other.values)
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
        a, b = arrays.to_numpy(one[name]), arrays.to_numpy(other[name])
        if a.shape != b.shape:
            return True
        if not (measure.is_numeric(a) and noise.is_whole(a) and noise.is_whole(b)):
            return False
        return bool((np.abs(measure.as_real(a) - measure.as_real(b)) >= 1).any())

    with np.errstate(all="ignore"):
        return next((op for op in operations if any(map(flips, op.outputs))), None)


def cause_of(flipped: Operation | None) -> Cause:
    if flipped is None:
        return "rounding"
    return "quantization" if flipped.nature == "quantizes" else "tie"


def _still_wrong(deviations: Mapping[str, Deviation], names: Sequence[str]) -> list[str]:
    """The values with wrong elements. No other test can excuse a wrong shape or dtype."""
    return [name for name in names if deviations[name].wrong_elements]


def _wrong_elements(deviations: Mapping[str, Deviation]) -> int:
    return sum(found.wrong_elements for found in deviations.values())


def _coarsest(values: Iterable[Value]) -> float:
    inexact = (arrays.to_numpy(value) for value in values if arrays.is_inexact(value))
    return max((measure.roundoff(array.dtype) for array in inexact), default=0.0)


def _movement(noisy: Value, exact: Value) -> Array:
    a, e = arrays.to_numpy(noisy), arrays.to_numpy(exact)
    if not measure.is_numeric(e):
        return np.zeros(e.shape)
    if a.shape != e.shape:
        return np.zeros(measure.as_real(e).shape)
    with np.errstate(all="ignore"):
        moved = np.abs(measure.as_real(a) - measure.as_real(e))
    return np.where(np.isfinite(moved), moved, 0.0)
