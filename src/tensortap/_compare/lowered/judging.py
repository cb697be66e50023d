"""Whether its lower precision explains all that a segment does differently."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensortap._compare.layouts import is_numbers
from tensortap._compare.levels import NOT_PRECISION, if_within_levels
from tensortap._compare.lowered.segments import Cut, Segment, Segments
from tensortap._compare.precision import Precisions, at_a_glance, if_rounding, is_cured
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Dataflow, in_float64, stream
from tensortap._core.graph import Operation, Source, outside_inputs
from tensortap._core.model import Outputs
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._core.replay import Runner
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.operators import quantized
from tensortap._numerics import measure
from tensortap._numerics.matching import conformed
from tensortap._numerics.thresholds import most_rounding

LARGEST_HALF = float(np.finfo(np.float16).max)


class Judge:
    """A run of the other model by the specification, with each segment held to its twin."""

    def __init__(self, segments: Segments) -> None:
        self._segments, self._values = segments, dict(segments.own.inputs)
        self._run = Precisions()
        # The reference's segment gets the rounded values too, so those need not move.
        self._levels = {op: x for op, x in segments.own.levels.items() if not x.unrounded}
        # That of each value's first form, and that which it has in the reference.
        self.dtypes = {name: _dtype(x) for name, x in segments.own.inputs.items()}
        self.reference_dtypes = {name: _dtype(x) for name, x in segments.theirs.inputs.items()}

    def run(self) -> Outputs:
        """Fill in the segments, and return the model's outputs."""
        segments, results = self._segments, self._segments.own.results.values()
        last = {
            cut.first: segment
            for segment in segments.all
            for cut in (*segments.reads(segment), *self._read_by_reference(segment).values())
        }
        kept = {segments.cuts[name].first for name in results if name in segments.cuts}
        for segment in segments.all:
            self._judge(segment)
            for name in [x for x in self._values if last.get(x) is segment and x not in kept]:
                del self._values[name]
        return dict(stream(segments.own.source, results, self._values))

    @property
    def coarsest(self) -> float:
        return self._run.coarsest()

    def _read_by_reference(self, segment: Segment) -> dict[str, Cut]:
        cuts = self._segments.by_name
        return {name: cuts[name] for name in outside_inputs(segment.reference) if name in cuts}

    def _judge(self, segment: Segment) -> None:
        segments = self._segments
        given = dict(stream(segments.own.source, outside_inputs(segment.own), self._values))
        values = given | self._outputs(segment, given, self._run)
        for cut in segment.cuts:
            self._values[cut.first] = _in_range(values[cut.first])
            self.dtypes[cut.first] = self.reference_dtypes[cut.name] = _dtype(values[cut.first])
        floats = {name for name, x in values.items() if is_numbers(x) and arrays.is_inexact(x)}
        has_half = any(_is_half(_dtype(x)) for x in values.values())
        segment.is_lowered = segment.is_quantized = segments.is_quantized(segment, floats)
        if not (segment.is_lowered or has_half) and self._is_copy(segment):
            return
        seen = dict(segments.theirs.inputs)
        for name, cut in self._read_by_reference(segment).items():
            form = next((x for x in reversed(cut.forms) if x in values), cut.first)
            seen[name] = self._as_float(form, values.get(form, self._values[cut.first]))
        names = [cut.name for cut in segment.cuts]
        expected = dict(stream(Source(segment.reference), names, seen))
        for cut in segment.cuts:
            self.reference_dtypes[cut.name] = _dtype(expected[cut.name])
            if is_numbers(expected[cut.name]):
                segment.is_lowered |= has_half and arrays.is_inexact(expected[cut.name])
                self._judge_cut(segment, cut, values, expected[cut.name], given, seen)

    def _judge_cut(
        self,
        segment: Segment,
        cut: Cut,
        values: Mapping[str, Value],
        expected: Array,
        given: Mapping[str, Value],
        seen: Mapping[str, Value],
    ) -> None:
        """`given` is what the other's operations read, and `seen` the same for the reference's."""
        actual = self._rounded(cut, self._as_float(cut.first, values[cut.first]))
        actual = conformed(actual, expected)
        segment.error = max(segment.error, measure.relative_error(actual, expected))
        expected = self._rounded(cut, expected)
        coarsest = self._run.coarsest(values)

        def again(run: Runner) -> Value:
            return self._as_float(cut.first, self._outputs(segment, given, run)[cut.first])

        on_levels = again, self._levels, actual, expected, coarsest
        if segment.is_quantized and if_within_levels(*on_levels, self._level(cut)):
            return
        if lost := self._run.lost_in(segment.own):  # a mask may overflow, and do no harm
            exact = self._outputs(segment, given, in_float64)[cut.first]
            lost = lost if is_cured(actual, exact, expected) else None
        found = at_a_glance(actual, expected, 0.0 if lost else coarsest)
        if not (found.is_wrong and found.mismatch):
            return
        is_alike = (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        judged = segment.reference, seen, cut.name, actual, coarsest, self._is_a_step
        if is_alike and not (lost or segment.is_quantized) and if_rounding(*judged):
            return
        segment.suspect, why = lost or (None, NOT_PRECISION)
        segment.overflows = segment.suspect in self._run.overflows
        segment.reasons = [f"From the same inputs, {cut.name} differs {found.mismatch.text}.", why]

    def _is_a_step(self, op: Operation) -> bool:
        return op.outputs[0] in self._segments.theirs.variables

    def _outputs(
        self, segment: Segment, given: Mapping[str, Value], run: Runner
    ) -> dict[str, Value]:
        names = [x for op in segment.own for x in op.outputs if x in self._segments.own.variables]
        return dict(stream(Source(segment.own), names, given, run))

    def note_other_grids(self) -> None:
        """Levels must be read with the scale and the zero point that they were made with."""
        segments, producers = self._segments, self._segments.own.source.producers
        for form, cut in segments.cuts.items():
            made = segments.other.producers.get(form)
            written = list(filter(None, made.input[1:])) if made else []
            is_static = written and segments.own.variables.isdisjoint(written)
            if not (made and made.op_type == "QuantizeLinear" and is_static):
                continue
            for reader, read in segments.grids_read(form):
                if how := self._unlike(read, written):
                    own = (x for x in segments.all if producers.get(reader.output[0]) in x.own)
                    for segment in [*own, *cut.rounded_for, *segments.all][:1]:
                        segment.suspect = producers[reader.output[0]]
                        segment.reasons = [f"{reader.op_type} reads {form} with {how}."]

    def _unlike(self, read: Sequence[str], written: Sequence[str]) -> str | None:
        grids = ([*self._grid_of(names), np.zeros(1)] for names in (read, written))
        for word, ours, theirs in zip(("scale", "zero point"), *grids, strict=False):
            a, b = (np.unique(measure.as_real(x)) for x in (ours, theirs))
            if a.shape != b.shape or not np.allclose(a, b, most_rounding(FLOAT32_ROUNDOFF), 0):
                return f"the {word} {a[0]:.6g}, but it was quantized with {b[0]:.6g}"
        return None

    def _is_copy(self, segment: Segment) -> bool:
        segments, core = self._segments, self._segments.core(segment)
        ops = [op for op in segment.reference if op.inputs]
        if len(core) != 1 or len(ops) != 1:
            return False
        own, theirs = core[0], segments.reference.producers[ops[0].outputs[0]]
        is_alike = (own.op_type, len(own.input)) == (theirs.op_type, len(theirs.input))
        if not is_alike or own.attribute != theirs.attribute or any(nodes.subgraphs(own)):
            return False
        return all(map(self._is_same_input, own.input, theirs.input))

    def _is_same_input(self, own: str, theirs: str) -> bool:
        segments = self._segments
        if own in segments.cuts or not own or theirs in segments.theirs.variables or not theirs:
            return theirs == (segments.cuts[own].name if own in segments.cuts else own and None)
        return arrays.same_bits(
            _constant(segments.other, segments.own, own),
            _constant(segments.reference, segments.theirs, theirs),
        )

    def _grid_of(self, names: Sequence[str]) -> list[Array]:
        return list(map(self._segments.own.constant, names))

    def _as_float(self, form: str, value: Value) -> Value:
        if parameters := self._segments.parameters(form):
            value = quantized.dequantize_linear(value, *self._grid_of(parameters))
        dtype = self.reference_dtypes[self._segments.cuts[form].name]
        return (
            value.astype(dtype, copy=False)
            if is_numbers(value) and arrays.is_inexact(value)
            else value
        )

    def _parameters(self, cut: Cut) -> Sequence[str]:
        return (
            list(filter(None, cut.grid[0].input[1:]))
            if cut.grid
            else self._segments.parameters(cut.first)
        )

    def _rounded(self, cut: Cut, value: Array) -> Array:
        if not (grid := self._grid_of(self._parameters(cut))):
            return value
        settings = {
            k: x for node in cut.grid[:1] for k, x in nodes.attributes(node).items() if k == "axis"
        }
        levels = quantized.quantize_linear(value, *grid, **settings)
        return np.asarray(quantized.dequantize_linear(levels, *grid, **settings), value.dtype)

    def _level(self, cut: Cut) -> float:
        return max(
            (float(scale.max()) for scale in self._grid_of(self._parameters(cut)[:1])), default=0.0
        )


def _is_half(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and dtype.name in ("float16", "bfloat16")


def _constant(graph: OnnxGraph, flow: Dataflow, name: str) -> Value:
    return flow.constant(name) if name in graph.producers else graph.weight(name, aligned=False)


def _dtype(value: Value) -> Any:
    return getattr(value, "dtype", None)


def _in_range(value: Value) -> Value:
    """After an overflow, the later segments are still to be judged on numbers."""
    return np.nan_to_num(value) if _dtype(value) == "float16" else value


def _distance(actual: Array, expected: Array) -> float:
    return measure.distance(actual, expected, expected.dtype)[0]
