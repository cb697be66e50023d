"""Whether quantization explains how a part differs.

The yardstick is the part itself: how far its result moves when each of its quantized numbers
moves by one level. Rounding moves a number by half a level at most.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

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
from tensortap._numerics.allowance import Deviation
from tensortap._numerics.matching import conformed
from tensortap._numerics.thresholds import (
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


def if_within_levels(
    run: Callable[[Runner], Array],
    levels: Mapping[Operation, OnLevels],
    actual: Array,
    expected: Array,
    coarsest: float,
    level: float = 0.0,
) -> Deviation | None:
    """The deviation of `actual`, if levels explain it. `run` computes it again with a runner.

    `level` is the distance between two levels of the result itself, if it has any.
    """
    if actual.shape != expected.shape:
        return None
    size, error = measure.magnitude(expected, expected.dtype)[0], _distance(actual, expected)
    floor = part_rounding(max(coarsest, FLOAT32_ROUNDOFF)) * size + level
    scatter = 2 / math.sqrt(max(actual.shape, default=1))  # of a mean over few numbers
    moves: list[tuple[float, float]] = []  # of each trial: how far, and how much of it in scale

    def allowance(value: Array, distance: float) -> float:
        most, in_scale = max(x for x, _ in moves), max(x for _, x in moves)
        usual = (LEVEL_SHARE + scatter) * most
        if _gain(value, expected) < max(LEAST_GAIN, GAIN_SHARE * distance / (size or 1)):
            return floor + usual
        # Rounding has no direction, but that it shrinks a value by the square of its error.
        return floor + min(usual, GAIN_MARGIN * in_scale * size + (LEVEL_SHARE * most) ** 2 / size)

    def tests() -> Iterator[tuple[float, float]]:
        """An error and its allowance. Each takes one more run."""
        yield error, floor
        before = run(natively)
        for trial in range(_TRIALS):
            moved = run(_dithering(levels, Dither(trial)))
            moves.append((_distance(moved, before), _gain(moved, before)))
            yield error, allowance(actual, error)
        # What is clipped at the end of a range may be any number of levels off.
        with contextlib.suppress(OperationFailed):  # a kernel may take nothing but levels
            distance = _distance(unrounded := run(_unrounded(levels)), expected)
            yield distance, allowance(unrounded, distance)

    allowed = next((most for found, most in tests() if found <= most < math.inf), None)
    if allowed is None:
        return None
    return Deviation(error / (size or 1), max(allowed, error) / (size or 1))


def _dithering(levels: Mapping[Operation, OnLevels], dither: Dither) -> Runner:
    def run(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        inputs = [dither.flipped(x) if is_half(x) else x for x in inputs]
        if declared := levels.get(op):
            op = dataclasses.replace(op, evaluate=lambda x, _: declared.dithered(x, dither))
        return natively(op, inputs)

    return run


def _unrounded(levels: Mapping[Operation, OnLevels]) -> Runner:
    def run(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        if op in levels and (unrounded := levels[op].unrounded):
            op = dataclasses.replace(op, evaluate=lambda x, _: unrounded(x))
        return natively(op, inputs)

    return run


def _distance(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return measure.distance(conformed(actual, expected), expected, expected.dtype)[0]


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
