"""The verdict on a lowered copy, with the ranking and the repair."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tensortap._compare.culprits import beyond, blaming, saying
from tensortap._compare.layouts import is_numbers
from tensortap._compare.lowered.judging import LARGEST_HALF, Judge
from tensortap._compare.lowered.mixing import Mixer, embedded
from tensortap._compare.lowered.ranking import Ranker, Repair
from tensortap._compare.lowered.segments import Segment, Segments
from tensortap._compare.outcome import Outcome
from tensortap._compare.rows import steps_to
from tensortap._compare.sides.onnx import OnnxSide
from tensortap._compilers.onnxruntime.options import Options
from tensortap._core.errors import first_line, is_out_of_memory
from tensortap._core.findings import Row
from tensortap._core.graph import Source
from tensortap._core.model import Feed
from tensortap._core.progress import announce
from tensortap._core.text import counted, listing
from tensortap._models.onnx import nodes, saving, traits
from tensortap._models.onnx.graph import results_of
from tensortap._numerics import measure
from tensortap._report.content import (
    Coverage,
    Evidence,
    Loss,
    Workaround,
    evidence_of,
    with_evidence,
)
from tensortap._report.report import Report

_WIDEST_LIST = 72
_MATTERS = 0.02  # the share of the error from which a changed segment is the culprit


def report_on(
    reference: OnnxSide,
    other: OnnxSide,
    calls: Sequence[tuple[Outcome, Feed]],
    options: Mapping[str, Any],
    max_error: float | None,
    budget: float,
) -> tuple[Report, float]:
    """With the error that the other model has as written. Both are turned to the worst call."""
    study = _Study(_in_opset_of(other, reference), other, calls)
    if doubt := _doubt(study, reference.draws() or other.draws()):
        return saying(Report("inconclusive"), study.worst.sentence(), doubt), study.worst.error
    with Ranker(study.mixer, study.sites, calls, Options.of(options), budget) as ranker:
        report = study.report(ranker.effects())
        if max_error is not None and report.culprit is None:
            is_within = study.worst.error <= max_error
            repair = (
                Repair((), study.worst.error)
                if is_within
                else ranker.repair(study.effects, max_error)
            )
            report = study.repaired(report, repair, max_error)
            if study.effects and not is_within:
                report = saying(study.blaming(report, next(iter(study.effects))), beyond(max_error))
    if ranker.is_out_of_time:
        done = f"{len(study.effects):,} of {counted(len(study.sites), 'node')} ranked"
        done += f" on {ranker.calls_ranked:,} of {len(calls):,} calls" * (ranker.calls_ranked > 0)
        late = f"The budget of {budget:g} s ran out, with {done}. Give a larger budget."
        report = dataclasses.replace(report, warnings=(late, *report.warnings))
    return report, study.as_written


def _doubt(study: _Study, draws: bool) -> str | None:
    """Judge the segments, or say why that cannot be done."""
    if draws:
        return "The models draw random numbers. Export them in eval mode."
    try:
        study.judge()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"The nodes of the two models cannot be run alone: {first_line(error)}"
    return None


def _in_opset_of(other: OnnxSide, reference: OnnxSide) -> OnnxSide:
    """A quantizer may raise the opset, and one model can have only one."""
    own, theirs = (nodes.opsets(side.graph.proto).get("", 0) for side in (other, reference))
    if own <= theirs:
        return reference
    raised = OnnxSide(onnx.version_converter.convert_version(reference.graph.standalone(), own))
    raised.turn_to(reference.call)
    return raised


class _Study:
    def __init__(
        self, reference: OnnxSide, other: OnnxSide, calls: Sequence[tuple[Outcome, Feed]]
    ) -> None:
        self._calls, self._is_quantized = (
            calls,
            other.narrowness.quantized > reference.narrowness.quantized,
        )
        self.worst = max((outcome for outcome, _ in calls), key=lambda x: x.error)
        theirs, own = self.worst.restricted(reference.dataflow(), other.dataflow())
        self._segments = Segments(reference.graph, theirs, other.graph, own)
        self.effects: Mapping[Segment, float] = {}

    def judge(self) -> None:
        segments = self._segments
        announce("judging each node of the other model alone")
        judge = Judge(segments)
        outputs = results_of(judge.run())
        self.as_written = dataclasses.replace(self.worst, actual=outputs).error
        segments.share_out_grids()
        self._dtypes = judge.dtypes
        self.mixer = Mixer(segments, judge.dtypes, judge.reference_dtypes)
        self.sites = [x for x in segments.all if x.is_lowered or x.mismatch]

    def report(self, effects: Mapping[Segment, float]) -> Report:
        self.effects, segments = effects, self._segments
        name = segments.node_name
        losses = tuple(
            Loss(name(x), x.main.module, effect) for x, effect in effects.items() if x.is_lowered
        )
        coverage = Coverage(len(segments.all), len(segments.all))
        changed = [x for x in segments.all if x.mismatch]
        culprits = [x for x in changed if effects.get(x, 1.0) > _MATTERS * self.worst.error]
        warnings = (*self._overflows(), *self._remarks([x for x in changed if x not in culprits]))
        scope = f"{counted(coverage.steps, 'part')} paired and judged alone."
        report = Report("benign", coverage=coverage, warnings=warnings, losses=losses)
        first = next(iter(culprits or effects), None)
        step = segments.all.index(first) if first else None
        report = with_evidence(
            report, Evidence(scope=(scope,), rows=tuple(self._rows()), step=step)
        )
        if not self.worst.differing:
            return saying(dataclasses.replace(report, verdict="match"), self.worst.sentence())
        if culprits:
            return self._diverged(report, culprits)
        lowered = counted(sum(x.is_lowered for x in self.sites), "node")
        what = "quantized" if self._is_quantized else "in half precision"
        explained = (
            f"The other model has {lowered} {what}. None differs by more than that explains."
        )
        report = dataclasses.replace(
            report, cause="quantization" if self._is_quantized else "rounding"
        )
        return saying(report, self.worst.sentence(), explained)

    def _diverged(self, report: Report, culprits: Sequence[Segment]) -> Report:
        first, name = culprits[0], self._segments.node_name
        sentences = [
            f"From the same inputs, {first.cuts[0].name} differs {first.mismatch}.",
            "Lower precision does not explain that: a weight, a constant or an operation differs.",
            self.worst.sentence(),
        ]
        if later := [name(x) for x in culprits[1:]]:
            sentences.append(f"These differ too: {listing(later, most=32)}.")
        return saying(self.blaming(report, first), *sentences)

    def blaming(self, report: Report, segment: Segment) -> Report:
        own = [op for op in reversed(segment.own) if op.outputs[0] in self._segments.own.variables]
        theirs = list(dict.fromkeys([segment.main, *(x for x in segment.reference if x.inputs)]))
        suspects = (self._segments.own, own), (self._segments.theirs, theirs)
        return blaming(report, *suspects, segment.main.module)

    def _rows(self) -> Iterator[Row]:
        segments = self._segments
        own = steps_to(Source(segments.own.steps), [x.cuts[0].first for x in segments.all])
        theirs = steps_to(Source(segments.theirs.steps), [x.cuts[0].name for x in segments.all])
        for segment, (kernel, step), (_, twin) in zip(segments.all, own, theirs, strict=True):
            yield Row(
                step, kernel.reads, segment.error, wrong=bool(segment.mismatch), counterpart=twin
            )

    def _remarks(self, harmless: Sequence[Segment]) -> Iterator[str]:
        name = self._segments.node_name
        if harmless:
            listed = listing(list(map(name, harmless)), most=4)
            yield f"These differ by more than their precision, but not in the results: {listed}."
        joint = [x for x in self.sites if sum(op.sums == "product" for op in x.reference) > 1]
        if joint:
            listed = listing(list(map(name, joint)), most=4)
            yield (
                f"Each of {listed} stands for several products, since the values between them "
                "could not be paired by name. Compare with the same file that was quantized."
            )

    def _overflows(self) -> Iterator[str]:
        segments, largest = self._segments, dict[str, float]()
        halves = [x for x, cut in segments.by_name.items() if self._dtypes[cut.first] == "float16"]
        for _, feed in self._calls if halves else ():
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

    def repaired(self, report: Report, repair: Repair | None, bound: float) -> Report:
        segments = self._segments
        if repair is None:
            return report
        keep = tuple(map(segments.node_name, repair.kept))
        is_met = repair.error <= bound
        lowered = set(self.sites).difference(repair.kept)

        def save(path: Path) -> None:
            saving.save(self.mixer.mixed(lowered, embedded), path)

        report = with_evidence(
            dataclasses.replace(report, keep=keep), save_repaired=save if is_met else None
        )
        if not repair.kept:
            return report
        kept = f"With {len(keep):,} of {counted(len(self.sites), 'node')} kept in float"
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
        return with_evidence(report, findings=(*evidence_of(report).findings, said))

    def _to_exclude(self, kept: Sequence[Segment]) -> list[str]:
        """With the names that the quantizer gives to nodes which it first rewrites, like a Gemm."""
        names = []
        for segment in kept:
            name = self._segments.node_name(segment)
            core = (x for x in self._segments.core(segment) if traits.is_quantized(x))
            rewritten = (x.name.removesuffix("_quant") for x in core if x.name.endswith("_quant"))
            names += [name, *(x for x in rewritten if x.startswith(name))]
        return list(dict.fromkeys(names))
