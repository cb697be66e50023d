"""The audit of a lowered copy of an ONNX model, with the ranking and the repair."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tensortap._compare.auditing import Parts, restricted, unpaired
from tensortap._compare.culprits import divergence_at
from tensortap._compare.layouts import is_numbers
from tensortap._compare.lowered.judging import LARGEST_HALF, Judge
from tensortap._compare.lowered.mixing import Mixer, embedded
from tensortap._compare.lowered.ranking import Ranker, Repair
from tensortap._compare.lowered.segments import Segment, Segments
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
from tensortap._models.onnx import nodes, saving, traits
from tensortap._models.onnx.graph import results_of
from tensortap._models.onnx.side import OnnxSide
from tensortap._numerics import measure
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import Matched
from tensortap._numerics.thresholds import EXPLAINED_SHARE, LARGE_ERROR, most_rounding
from tensortap._report.content import Coverage, Loss, Workaround, saying, with_evidence
from tensortap._report.report import Report

_WIDEST_LIST = 72
_NEXT_STEP = (
    "If that is too much for your task, give --max-error to find the few nodes to keep in float."
)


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
        self._repair: Repair | None = None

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
        theirs, own = restricted(worst, reference.dataflow(), other.dataflow())
        self._segments = segments = Segments(reference.graph, theirs, other.graph, own)
        announce("judging each node of the other model alone")
        try:
            outputs = results_of((judge := Judge(segments)).run())
        except OperationFailed as error:
            return unpaired(f"The nodes of the two models cannot be run alone: {error}")
        segments.share_out_grids()
        judge.note_other_grids()
        self._mixer = Mixer(segments, judge.dtypes, judge.reference_dtypes)
        self._sites = [x for x in segments.all if x.is_lowered or x.reasons]
        ranker = Ranker(self._mixer, self._sites, calls, self._runner, self._budget)
        self._effects = ranker.effects()
        as_written = Drift(None, Matched(worst.expected, outputs, worst.names).error)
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
        elif (bound := self._max_error) and worst.error <= bound:
            self._repair = Repair((), worst.error)
        elif bound:
            self._repair = ranker.repair(self._effects, bound)
            for costliest in list(self._effects)[:1]:
                audit.divergence = self._at(costliest, [explain.beyond(bound), *said])
        if ranker.is_out_of_time:
            done = f"{len(self._effects):,} of {counted(len(self._sites), 'node')} ranked"
            done += f" on {ranker.calls_ranked:,} of {len(calls):,} calls" * (
                ranker.calls_ranked > 0
            )
            late = f"The budget of {self._budget:g} s ran out, with {done}. Give a larger budget."
            audit.warnings.insert(0, late)
        scope = f"{counted(len(segments.all), 'part')} paired and judged alone."
        return Parts(audit, Coverage(len(segments.all), len(segments.all)), (scope,))

    def completed(self, report: Report) -> Report:
        """With the ranking and the repair."""
        effects = [(x, effect) for x, effect in self._effects.items() if x.is_lowered]
        losses = tuple(Loss(self._segments.node_name(x), x.main.module, y) for x, y in effects)
        report = dataclasses.replace(report, losses=losses)
        if report.cause and self._sites:
            lowered = counted(sum(x.is_lowered for x in self._sites), "node")
            what = "quantized" if self._is_quantized else "in half precision"
            explained = f"has {lowered} {what}. None differs by more than that explains."
            is_large = (report.error or 0) >= LARGE_ERROR and not self._max_error
            report = saying(report, f"The other model {explained}", *[_NEXT_STEP] * is_large)
            step = next((self._segments.all.index(x) for x in self._effects), None)
            report = with_evidence(report, step=step)
        return self._repaired(report, self._repair) if self._repair else report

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
            yield Row(
                step, kernel.reads, segment.error, wrong=bool(segment.reasons), counterpart=twin
            )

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

    def _repaired(self, report: Report, repair: Repair) -> Report:
        segments = self._segments
        keep = tuple(map(segments.node_name, repair.kept))
        is_met = repair.error <= (self._max_error or 0)
        lowered = set(self._sites).difference(repair.kept)

        def save(path: Path) -> None:
            saving.save(self._mixer.mixed(lowered, embedded), path)

        report = with_evidence(
            dataclasses.replace(report, keep=keep), save_repaired=save if is_met else None
        )
        if not repair.kept:
            return report
        kept = f"With {len(keep):,} of {counted(len(self._sites), 'node')} kept in float"
        said = f"{kept}, the error is {repair.error:.2g}."
        if not is_met:
            said = f"The bound was not met. {kept}, the error is lowest, at {repair.error:.2g}."
        warnings = report.warnings
        if any(not segments.reference.producers[x.main.outputs[0]].name for x in repair.kept):
            unnamed = "The reference's nodes have no names, so they are named after their outputs."
            warnings = (*warnings, f"{unnamed} Give them those names before you quantize again.")
        keyword = "nodes_to_exclude" if self._is_quantized else "node_block_list"
        names = self._to_exclude(repair.kept)
        listed = repr(names)
        if len(listed) > _WIDEST_LIST:
            listed = "\n".join(["[", *(f"    {name!r}," for name in names), "]"])
        workaround = Workaround("operation", f"{keyword}={listed}", is_met)
        report = dataclasses.replace(report, workaround=workaround, warnings=warnings)
        return saying(report, said)

    def _to_exclude(self, kept: Sequence[Segment]) -> list[str]:
        """With the names that the quantizer gives to nodes which it first rewrites, like a Gemm."""
        names = []
        for segment in kept:
            name = self._segments.node_name(segment)
            core = (x for x in self._segments.core(segment) if traits.is_quantized(x))
            rewritten = (x.name.removesuffix("_quant") for x in core if x.name.endswith("_quant"))
            names += [name, *(x for x in rewritten if x.startswith(name))]
        return list(dict.fromkeys(names))


def _in_opset_of(other: OnnxSide, reference: OnnxSide) -> OnnxSide:
    """A quantizer may raise the opset, and one model can have only one."""
    own, theirs = (nodes.opsets(side.graph.proto).get("", 0) for side in (other, reference))
    if own <= theirs:
        return reference
    raised = onnx.version_converter.convert_version(reference.graph.standalone(), own)
    (side := OnnxSide(raised, reference.title)).turn_to(reference.call)
    return side
