"""The audit of a lowered copy of an ONNX model, with the ranking and the repair."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from tensortap._compare.auditing import Parts, restricted, unpaired
from tensortap._compare.culprits import divergence_at
from tensortap._compare.layouts import is_numbers
from tensortap._compare.lowered.judging import LARGEST_HALF, Judge
from tensortap._compare.lowered.mixing import Mixer
from tensortap._compare.lowered.ranking import Ranking
from tensortap._compare.lowered.segments import Segment, Segments
from tensortap._compare.lowered.switching import SwitchedNodes
from tensortap._compare.rows import steps_to
from tensortap._core import registry
from tensortap._core.dataflow import OperationFailed
from tensortap._core.findings import Audit, Divergence, Drift, Row
from tensortap._core.graph import Source
from tensortap._core.model import Feed
from tensortap._core.precision import ON_LEVELS, ReducedPrecision
from tensortap._core.progress import announce
from tensortap._core.results import Results
from tensortap._core.text import counted, listing
from tensortap._diagnose import explain
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import results_of
from tensortap._models.onnx.side import OnnxSide
from tensortap._numerics import measure
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import Matched
from tensortap._numerics.thresholds import EXPLAINED_SHARE, most_rounding
from tensortap._report.content import Coverage, saying, with_evidence
from tensortap._report.report import Report


class Lowered(contextlib.ExitStack):
    """A float model and its lowered copy. Errors are measured in the runtime, as the ranking is."""

    def __init__(
        self,
        reference: OnnxSide,
        other: OnnxSide,
        options: Mapping[str, Any],
        max_error: float | None,
        budget: float,
    ) -> None:
        super().__init__()
        self._reference, self._other = reference, other
        self._max_error, self._budget = max_error, budget
        self._is_quantized = other.narrowness.quantized > reference.narrowness.quantized
        runner = registry.load(str(registry.COMPILERS["onnxruntime"].mixed))(options)
        self._runner = self.enter_context(contextlib.closing(runner))
        self._sessions = functools.cache(lambda side: runner.plain(side.graph, side is other))
        self._sites: list[Segment] = []
        self._effects: Mapping[Segment, float] = {}
        self._ranking: Ranking | None = None

    def results(self, side: OnnxSide) -> Results:
        return results_of(self._sessions(side)(side.feed))

    def parts(
        self, calls: Sequence[tuple[Matched, Feed]], worst: Matched, comparison: Comparison
    ) -> Parts:
        """Both models are turned to the `worst` call."""
        self._sessions.cache_clear()
        reference, other = _in_opset_of(self._other, self._reference), self._other
        if reference.draws() or other.draws():
            return unpaired("The models draw random numbers. Export them in eval mode.")
        theirs, own = restricted(worst, *(x.dataflow_of(x.graph) for x in (reference, other)))
        self._segments = segments = Segments(reference.graph, theirs, other.graph, own)
        announce("judging each node of the other model alone")
        try:
            outputs = results_of((judge := Judge(segments)).run())
        except OperationFailed as error:
            return unpaired(f"The nodes of the two models cannot be run alone: {error}")
        segments.share_out_grids()
        judge.note_other_grids()
        mixer = Mixer(segments, judge.dtypes, judge.reference_dtypes)
        keyword = "nodes_to_exclude" if self._is_quantized else "node_block_list"
        self._mix = mix = SwitchedNodes(segments, mixer, calls, self._runner, keyword)
        self._ranking = ranking = Ranking(mix, self._max_error, self._budget)
        self._sites = list(mix.segment_of.values())
        self._effects = {mix.segment_of[place]: x for place, x in ranking.effects.items()}
        as_written = Drift(
            None, worst.error_of({a: outputs[b] for a, b in worst.names.items() if b in outputs})
        )
        precision = ReducedPrecision(operand_roundoff=judge.coarsest)
        audit = Audit(list(self._rows()), drifts=[as_written])
        audit.reduced.append(ON_LEVELS if self._is_quantized else precision)
        audit.warnings += self._overflows((feed for _, feed in calls), judge.dtypes)
        said = [explain.result(comparison, x) for x in comparison.differences[:1]]
        # A runtime that computes in float32 hides an overflow, and the segment then only rounds.
        hidden = worst.error <= most_rounding(judge.coarsest)
        changed = [x for x in segments.all if x.reasons and not (x.overflows and hidden)]
        least = EXPLAINED_SHARE * min(worst.error, 1.0)
        culprits = [
            x for x in changed if said and (x.overflows or self._effects.get(x, 1.0) > least)
        ]
        audit.warnings += self._remarks([x for x in changed if x not in culprits])
        if culprits:
            later = listing(list(map(segments.node_name, culprits[1:])), most=32)
            also = [f"These differ too: {later}."] * bool(later)
            audit.divergence = self._at(culprits[0], [*culprits[0].reasons, *said, *also])
        elif bound := self._max_error:
            ranking.repair()
            for costliest in list(self._effects)[: worst.error > bound]:
                audit.divergence = self._at(costliest, [explain.beyond(bound), *said])
        scope = f"{counted(len(segments.all), 'part')} paired and judged alone."
        return Parts(audit, Coverage(len(segments.all), len(segments.all)), (scope,))

    def completed(self, report: Report) -> Report:
        """With the ranking and the repair."""
        if (ranking := self._ranking) is None:
            return report
        if report.cause and self._sites:
            lowered = counted(sum(x.is_lowered for x in self._sites), "node")
            what = "quantized" if self._is_quantized else "in half precision"
            explained = f"has {lowered} {what}. None differs by more than that explains."
            step = next((self._segments.all.index(x) for x in self._effects), None)
            report = with_evidence(saying(report, f"The other model {explained}"), step=step)
        effects = {k: x for k, x in ranking.effects.items() if self._mix.segment_of[k].is_lowered}
        report = ranking.completed(report, effects)
        named = {node.name for node in self._segments.reference.nodes}
        if named.issuperset(report.keep or ()):
            return report
        unnamed = (
            "The reference's nodes have no names, so they are named after their outputs. "
            "Give them those names before you quantize again."
        )
        return dataclasses.replace(report, warnings=(*report.warnings, unnamed))

    def _at(self, segment: Segment, sentences: Sequence[str]) -> Divergence:
        segments = self._segments
        own = [op for op in reversed(segment.own) if op.outputs[0] in segments.own.variables]
        theirs = list(dict.fromkeys([segment.main, *(x for x in segment.reference if x.inputs)]))
        suspects = (segments.own, [segment.suspect] if segment.suspect else own)
        found = divergence_at(suspects, (segments.theirs, theirs), sentences)
        return dataclasses.replace(found, row=segments.all.index(segment))

    def _rows(self) -> Iterator[Row]:
        segments = self._segments
        own = steps_to(Source(segments.own.steps), [x.cuts[0].first for x in segments.all])
        theirs = steps_to(Source(segments.theirs.steps), [x.cuts[0].name for x in segments.all])
        for segment, (kernel, step), (_, twin) in zip(segments.all, own, theirs, strict=True):
            wrong, node = bool(segment.reasons), segments.node_name(segment)
            yield Row(step, kernel.reads, segment.error, wrong=wrong, counterpart=twin, node=node)

    def _remarks(self, harmless: Sequence[Segment]) -> Iterator[str]:
        name = self._segments.node_name
        if harmless:
            listed = listing(list(map(name, harmless)), most=4)
            yield f"These differ by more than their precision, but not in the results: {listed}."
        joint = [x for x in self._sites if sum(op.sums == "product" for op in x.reference) > 1]
        if joint:
            listed = listing(list(map(name, joint)), most=4)
            yield (
                f"Each of {listed} stands for several products, since the values between them "
                "could not be paired by name. Compare with the same file that was quantized."
            )

    def _overflows(self, feeds: Iterable[Feed], dtypes: Mapping[str, Any]) -> Iterator[str]:
        segments, largest = self._segments, dict[str, float]()
        halves = [x for x, cut in segments.by_name.items() if dtypes[cut.first] == "float16"]
        for feed in feeds if halves else ():
            given = segments.reference.with_defaults(feed)
            for name, value in segments.reference.stream(halves, given):
                size = measure.magnitude(value, value.dtype)[1] if is_numbers(value) else 0.0
                if size > LARGEST_HALF:
                    largest[name] = max(size, largest.get(name, 0.0))
        if largest:
            listed = listing([f"{name} ({size:.3g})" for name, size in largest.items()])
            yield (
                f"These values would overflow in true float16, which ends at {LARGEST_HALF:,.0f}: "
                f"{listed}. A CPU may hide that by computing in float32."
            )


def _in_opset_of(other: OnnxSide, reference: OnnxSide) -> OnnxSide:
    """A quantizer may raise the opset, and one model can have only one."""
    own, theirs = (nodes.opsets(side.graph.proto).get("", 0) for side in (other, reference))
    if own <= theirs:
        return reference
    raised = onnx.version_converter.convert_version(reference.graph.standalone(), own)
    (side := OnnxSide(raised, reference.title)).turn_to(reference.call)
    return side
