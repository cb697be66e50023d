"""Whether quantization explains how a part differs.

The part runs without rounding its activations, so that only its weights' levels are left. The
yardstick is how far its result moves when each of those moves by one level. Rounding moves a number
by half a level at most.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._compare.widening import is_half
from tensortap._core.arrays import Array
from tensortap._core.dataflow import OperationFailed, natively
from tensortap._core.graph import Operation
from tensortap._core.levels import Dither, OnLevels
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._core.replay import Runner
from tensortap._numerics import measure
from tensortap._numerics.matching import conformed
from tensortap._numerics.thresholds import (
    EXPLAINED_SHARE,
    GAIN_MARGIN,
    GAIN_SHARE,
    LEAST_GAIN,
    LEVEL_SHARE,
    part_rounding,
)

NOT_PRECISION = (
    "Lower precision does not explain that: a weight, a constant or an operation differs."
)
_TRIALS = 4
_UNROUNDED_DITHER = 2.0**-12  # of a level: float32 holds a zero point and a fraction that well


@dataclass(frozen=True)
class Probe:
    """A part on some inputs, and what the reference makes of them."""

    run: Callable[[Runner], Array]
    expected: Array


def unrounded(levels: Mapping[Operation, OnLevels]) -> Runner:
    """A runner that neither rounds nor clips an activation."""
    return _Way(levels)


def if_within_levels(
    real: Probe,
    on_zeros: Callable[[], Probe],
    levels: Mapping[Operation, OnLevels],
    coarsest: float,
) -> float | None:
    """The relative error that the levels explain, if they explain the part's own.

    `coarsest` is the largest roundoff in the part.
    """
    rounding = part_rounding(max(coarsest, FLOAT32_ROUNDOFF))
    for way, value in _runs(real, levels):
        with contextlib.suppress(OperationFailed):
            allowed = _allowance(real, way, value, rounding)
            is_allowed = allowed is not None and allowed < math.inf
            if is_allowed and not _has_offset(real, on_zeros, way, value, rounding):
                return allowed
    return None


@dataclass
class _Way:
    """A runner of a quantized part. It notes whether a fixed range would have clipped a value."""

    levels: Mapping[Operation, OnLevels]
    rounds: bool = False
    dither: Dither | None = None
    has_clipped: bool = False

    def __call__(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        declared, dither = self.levels.get(op), self.dither
        inputs = [dither.flipped(x) if dither and is_half(x) else x for x in inputs]

        def run(evaluate: Callable[[], Sequence[Value]]) -> Sequence[Value]:
            return natively(dataclasses.replace(op, evaluate=lambda *_: evaluate()), inputs)

        if declared and declared.unrounded and not self.rounds:
            [exact] = run(functools.partial(declared.unrounded, inputs))
            if dither:
                return [dither.moved(exact, _UNROUNDED_DITHER)]
            self.has_clipped |= _distance(natively(op, inputs)[0], exact)[1] > 1
            return [exact]
        if declared and dither:
            return run(functools.partial(declared.dithered, inputs, dither))
        return natively(op, inputs)


def _runs(probe: Probe, levels: Mapping[Operation, OnLevels]) -> Iterator[tuple[_Way, Array]]:
    """The part without rounding, and with it only if that is needed to judge a clipped value."""
    first, second = _Way(levels), _Way(levels, rounds=True)
    expected, unclipped = probe.expected, None
    with contextlib.suppress(OperationFailed):  # a kernel may take nothing but levels
        unclipped = conformed(probe.run(first), expected)
    if unclipped is not None:
        yield first, unclipped
    if unclipped is None or first.has_clipped:
        value = conformed(probe.run(second), expected)
        # A range may stand for a ReLU or a Clip of the reference, or be too narrow, or both.
        if unclipped is not None and value.shape == expected.shape:
            value = np.clip(expected, np.minimum(value, unclipped), np.maximum(value, unclipped))
        yield second, value


def _allowance(probe: Probe, way: _Way, value: Array, rounding: float) -> float | None:
    """The relative error that is allowed, from the fewest trials that cover that of `value`.

    It is infinite if every trial makes a NaN, as at the root of a variance of 0.
    """
    expected = probe.expected
    size, largest = measure.magnitude(expected, expected.dtype)
    error, worst = _distance(value, expected)
    if error <= rounding * size:
        return rounding
    scatter = 2 / math.sqrt(max(value.shape, default=1))  # of a mean over few numbers
    is_scaled = _gain(value, expected) >= max(LEAST_GAIN, GAIN_SHARE * error / (size or 1))
    most, has_moved, before = np.zeros(3), False, probe.run(way) if way.rounds else value
    for trial in range(_TRIALS):
        moved = probe.run(dataclasses.replace(way, dither=Dither(trial)))
        if math.isinf((distances := _distance(moved, before))[0]):
            continue
        most = np.maximum(most, [*distances, _gain(moved, before)])
        has_moved = True
        move, largest_move, in_scale = most.tolist()
        allowed = (LEVEL_SHARE + scatter) * move
        if is_scaled and size:
            # Rounding has no direction, but that it shrinks a value by the square of its error.
            allowed = min(allowed, GAIN_MARGIN * in_scale * size + (LEVEL_SHARE * move) ** 2 / size)
        allowed += rounding * size
        has_outlier = worst > (1 + scatter) * largest_move + rounding * largest
        if error <= allowed and not has_outlier:
            return allowed / (size or 1)
    return None if has_moved else math.inf


def _has_offset(
    real: Probe, on_zeros: Callable[[], Probe], way: _Way, value: Array, rounding: float
) -> bool:
    """On zeros, no weight has an effect, and a wrong bias cannot hide among their levels."""
    if not (error := _distance(value, real.expected)[0]):
        return False
    try:
        zeros = on_zeros()
        bias = conformed(zeros.run(way), zeros.expected)
    except OperationFailed:
        return False
    if not bias.shape == zeros.expected.shape == value.shape or value.dtype.kind == "b":
        return False
    with np.errstate(all="ignore"):
        left = _distance(value - (bias - zeros.expected), real.expected)[0]
    # One that a quantizer has put there to make up for its rounding does not add to the error.
    return left < (1 - EXPLAINED_SHARE) * error and _allowance(zeros, way, bias, rounding) is None


def _distance(actual: Array, expected: Array) -> tuple[float, float]:
    if actual.shape != expected.shape:
        return math.inf, math.inf
    return measure.distance(conformed(actual, expected), expected, expected.dtype)


def _gain(actual: Array, expected: Array) -> float:
    """How far from 1 the factor is by which `expected` comes nearest. 0 if there is none."""
    if actual.shape != expected.shape:
        return 0.0
    sums = np.zeros(2)
    with np.errstate(all="ignore"):
        for a, e in measure.chunks(conformed(actual, expected), expected):
            sums += np.vdot(a, e), np.vdot(e, e)
        gain = abs(float(sums[0] / sums[1]) - 1)
    return gain if math.isfinite(gain) else 0.0
