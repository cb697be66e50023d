"""A part of one model, from values that are paired to one more, and judging two such parts."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensortap._compare.layouts import Layout
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Dataflow, in_float64, stream
from tensortap._core.graph import Operation, Source, outside_inputs
from tensortap._core.records import Value
from tensortap._core.replay import natively
from tensortap._numerics import measure
from tensortap._numerics.allowance import Deviation, deviation

_HALF_ROUNDINGS = 4  # of the inputs, the weights and the result, on either side


@dataclass(frozen=True, eq=False)
class Part:
    """The operations behind `output`. It has none if that was paired already."""

    flow: Dataflow
    output: str
    operations: tuple[Operation, ...]
    values: Mapping[str, Value]  # where it finds what it reads

    @staticmethod
    def behind(
        flow: Dataflow, output: str, paired: Container[str], values: Mapping[str, Value]
    ) -> Part:
        operations = () if output in paired else flow.source.behind([output], paired)
        return Part(flow, output, operations, values)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return outside_inputs(self.operations) if self.operations else (self.output,)

    @cached_property
    def steps(self) -> list[Operation]:
        """Without the weights, and what is computed from them alone."""
        return [op for op in self.operations if op.outputs[0] in self.flow.variables]

    def run(self, precise: bool = False, on_zeros: bool = False) -> Value:
        given = {name: self.values[name] for name in self.reads}
        if on_zeros:
            given = {k: np.zeros_like(x) if arrays.is_inexact(x) else x for k, x in given.items()}
        run = in_float64 if precise else natively
        return dict(stream(Source(self.operations), [self.output], given, run))[self.output]


def quick_deviation(actual: Array, expected: Array, coarsest: float) -> Deviation:
    """`coarsest` is the largest roundoff in either model."""
    return deviation(*_in_one_dtype(actual, expected), reduced=_reduced(coarsest))


def precise_deviation(
    actual: Array, own: Part, reference: Part, layout: Layout, coarsest: float
) -> Deviation:
    """Allow for what each part loses to rounding, as a run of it in float64 shows."""
    expected = layout.apply(reference.values[reference.output])
    try:
        exact, own_exact = layout.apply(reference.run(precise=True)), own.run(precise=True)
        with np.errstate(all="ignore"):
            spread = np.abs(measure.as_real(actual) - measure.as_real(own_exact))
    except Exception:  # without float64, nothing more is excused
        return quick_deviation(actual, expected, coarsest)
    spread = np.where(np.isfinite(spread), spread, 0.0)
    if _reduced(coarsest):  # half types have few small numbers, which converters round up to
        spread += coarsest * min(measure.magnitude(expected, expected.dtype)[0], 1.0)
    pair = _in_one_dtype(actual, expected)
    return deviation(*pair, exact, spread, reduced=_reduced(coarsest))


def _reduced(coarsest: float) -> float:
    return _HALF_ROUNDINGS * coarsest if coarsest > measure.FLOAT32_ROUNDOFF else 0.0


def _in_one_dtype(actual: Array, expected: Array) -> tuple[Array, Array]:
    """A width alone is not a difference."""
    kinds = {"f" if arrays.is_inexact(x) else x.dtype.kind for x in (actual, expected)}
    if actual.dtype == expected.dtype or "c" in (actual.dtype.kind, expected.dtype.kind):
        return actual, expected
    common = np.float32 if kinds == {"f"} else np.int64 if kinds <= {"i", "u"} else None
    with np.errstate(all="ignore"):
        return (actual.astype(common), expected.astype(common)) if common else (actual, expected)
