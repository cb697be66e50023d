"""The precision of each part of a model, and whether it explains how two parts differ."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tensortap._compare.layouts import is_numbers
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import is_stored, natively
from tensortap._core.graph import Operation, Precision, full_precision
from tensortap._core.precision import ReducedPrecision
from tensortap._core.records import Value
from tensortap._numerics import measure, noise
from tensortap._numerics.allowance import Deviation, deviation
from tensortap._numerics.judge import judge
from tensortap._numerics.matching import conformed
from tensortap._numerics.thresholds import HALF_PART_ROUNDINGS, HALF_ROUNDOFF

# What an experiment may leave of a difference: if it tries the whole cause, or one of several.
CURED, SHRUNK = 0.05, 0.9


class Precisions:
    """A runner of one model's operations, which notes their dtypes and what those cannot hold."""

    def __init__(self, declared: Precision = full_precision) -> None:
        self._declared = declared
        self._roundoffs: dict[str, float] = {}
        self._reduced: dict[str, float] = {}
        # Each with a sentence. Unlike rounding, these are the user's to mend.
        self.overflows: dict[Operation, str] = {}
        self.miscounts: dict[Operation, str] = {}

    def __call__(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = natively(op, inputs)
        for name, value in zip((*op.inputs, *op.outputs), (*inputs, *outputs), strict=True):
            if is_numbers(value):
                self._roundoffs[name] = measure.roundoff(value.dtype)
        if reduced := self._declared(op, inputs):
            self._reduced.update(dict.fromkeys(op.outputs, reduced.operand_roundoff))
        if self.coarsest(op.outputs[:1]) > HALF_ROUNDOFF and not is_stored(op):
            self._note_losses(op, list(filter(is_numbers, inputs)), outputs[0])
        return outputs

    def coarsest(self, names: Iterable[str] | None = None) -> float:
        """The largest roundoff among these values, or among all so far."""
        names = self._roundoffs if names is None else names
        found = (self._reduced.get(x) or self._roundoffs.get(x, 0.0) for x in names)
        return max(found, default=0.0)

    def _note_losses(self, op: Operation, inputs: Sequence[Array], made: Array) -> None:
        if np.isinf(made).any() and all(np.isfinite(x).all() for x in inputs):
            largest = f"{float(arrays.float_info(made.dtype).max):,.6g}"
            self.overflows[op] = f"{op.kind} overflows {made.dtype.name}, which ends at {largest}."
        if self.coarsest(op.inputs) > HALF_ROUNDOFF or len(op.inputs) > 1 or made.size < 2:
            return
        exact = inputs[0] if inputs else natively(op, (), True)[0] if not op.inputs else made
        if exact.shape == made.shape and noise.is_whole(exact):
            wanted, got = measure.as_real(exact).ravel(), measure.as_real(made).ravel()
            have_merged = np.unique(got).size < np.unique(wanted).size
            if have_merged and np.array_equal(wanted, wanted.round()):
                at = (wanted != got).argmax()
                self.miscounts[op] = (
                    f"{op.kind} rounds whole numbers, such as positions, to {made.dtype.name}: "
                    f"{wanted[at]:.0f} becomes {got[at]:.0f}."
                )

    def lost_in(self, operations: Sequence[Operation]) -> tuple[Operation, str] | None:
        """The first of these that loses more than rounding, and a sentence on it."""
        losses = {**self.overflows, **self.miscounts}
        advice = "Compute it in float32."
        return next(((op, f"{losses[op]} {advice}") for op in operations if op in losses), None)


def is_cured(before: Array, after: Array, expected: Array, share: float = CURED) -> bool:
    """Whether an experiment leaves less than that share of a difference."""
    errors = (measure.relative_error(conformed(x, expected), expected) for x in (before, after))
    return share * next(errors) > next(errors)


def at_a_glance(actual: Array, expected: Array, coarsest: float) -> Deviation:
    """The first test of a part. `coarsest` is the largest roundoff in it, in either model."""
    actual = conformed(actual, expected)
    if coarsest <= HALF_ROUNDOFF:
        return deviation(actual, expected, reduced=coarsest)
    reduced = HALF_PART_ROUNDINGS * coarsest
    found = deviation(actual, expected, reduced=reduced)
    if found.wrong_elements and arrays.is_inexact(expected) and expected.dtype.kind != "c":
        least = np.fmax(_least(expected, coarsest) - reduced * np.abs(measure.as_real(expected)), 0)
        return deviation(actual, expected, spread=least, reduced=reduced)
    return found


def _least(value: Array, coarsest: float) -> float:
    """What any element may err by, since half types have few small numbers."""
    size = min(measure.magnitude(value, value.dtype)[0], 1.0)
    return coarsest * size if coarsest > HALF_ROUNDOFF else 0.0


def if_rounding(
    operations: Sequence[Operation],
    inputs: Mapping[str, Value],
    name: str,
    actual: Array,
    coarsest: float,
    rounds: Callable[[Operation], bool],
    exact: Array | None = None,
) -> Deviation | None:
    """The deviation of `actual` from what the reference's operations yield, if it is rounding.

    Those that `rounds` picks are granted the other model's precision, as a kernel is granted TF32.
    `exact` is what the other model's own operations yield in float64.
    """
    declared = ReducedPrecision(operand_roundoff=coarsest)
    exact = actual if exact is None else exact
    with np.errstate(all="ignore"):
        leeway = np.abs(measure.as_real(actual) - measure.as_real(exact))
    leeway = np.where(np.isfinite(leeway), leeway, 0.0) + _least(actual, coarsest)
    is_coarser = coarsest > measure.roundoff(actual.dtype) and coarsest > HALF_ROUNDOFF

    def precision(op: Operation, _: Sequence[Value]) -> ReducedPrecision | None:
        return declared if is_coarser and rounds(op) else None

    judgement = judge(operations, inputs, {name: actual}, precision, {name: leeway})
    found = judgement.deviations.get(name)
    return None if found is None or found.is_wrong else found
