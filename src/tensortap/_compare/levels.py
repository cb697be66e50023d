"""Whether quantization explains how a part differs.

The yardstick is the part itself: how far its result moves when each of its quantized numbers
moves by one level. Rounding moves a number by half a level at most.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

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
from tensortap._numerics.thresholds import LEVEL_SHARE, part_rounding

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

    def tests() -> Iterator[tuple[float, float]]:
        """An error and its allowance. Each takes one more run."""
        yield error, floor
        before, most = run(natively), 0.0
        for trial in range(_TRIALS):
            move = _distance(run(_dithering(levels, Dither(trial))), before)
            most = max(most, (LEVEL_SHARE + scatter) * move)
            yield error, floor + most
        # What is clipped at the end of a range may be any number of levels off.
        with contextlib.suppress(OperationFailed):  # a kernel may take nothing but levels
            yield _distance(run(_unrounded(levels)), expected), floor + most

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
