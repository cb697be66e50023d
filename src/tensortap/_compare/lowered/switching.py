"""The mix of an ONNX model and its lowered copy, which runs in the runtime."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tensortap._compare.auditing import restricted
from tensortap._compare.culprits import divergence_at
from tensortap._compare.lowered.compared import Compared
from tensortap._compare.lowered.mixing import SWITCHES, Mixer, embedded, switches_of
from tensortap._compare.lowered.ranking import Mix, Place, Repair, listed
from tensortap._compare.lowered.segments import Segment, Segments
from tensortap._core import registry
from tensortap._core.findings import Divergence
from tensortap._core.model import Feed, Outputs
from tensortap._core.progress import announce
from tensortap._core.text import counted, listing
from tensortap._models.onnx import nodes, saving, traits
from tensortap._models.onnx.side import OnnxSide
from tensortap._numerics import measure
from tensortap._numerics.matching import Matched
from tensortap._report.content import evidence_of, saying, with_evidence
from tensortap._report.report import Report

_LARGEST_HALF = float(np.finfo(np.float16).max)


@contextlib.contextmanager
def mix_of(compared: Compared) -> Iterator[Mix | None]:
    """None for a model that is quantized inside a branch, where nodes cannot be mixed."""
    reference, other, walk = compared.reference, compared.other, compared.parts.walk
    assert isinstance(reference, OnnxSide)
    assert isinstance(other, OnnxSide)
    nested = (x for node in other.graph.nodes if node.op_type == "If" for x in nodes.walk([node]))
    if not (compared.kept and walk) or walk.failures or any(map(traits.is_quantized, nested)):
        yield None
        return
    reference = _in_opset_of(other, reference)
    theirs, own = restricted(
        compared.matched, *(x.dataflow_of(x.graph) for x in (reference, other))
    )
    segments = Segments(reference.graph, theirs, other.graph, own)
    options = compared.options if compared.backend in (None, "onnxruntime") else {}
    runner = registry.load(str(registry.COMPILERS["onnxruntime"].mixed))(options)
    with contextlib.closing(runner):
        yield SwitchedNodes(segments, compared, runner)


def _in_opset_of(other: OnnxSide, reference: OnnxSide) -> OnnxSide:
    """A quantizer may raise the opset, and one model can have only one."""
    own, theirs = (nodes.opsets(side.graph.proto).get("", 0) for side in (other, reference))
    if own <= theirs:
        return reference
    raised = onnx.version_converter.convert_version(reference.graph.standalone(), own)
    (side := OnnxSide(raised, reference.title)).turn_to(reference.call)
    return side


class SwitchedNodes(Mix):
    """The reference with a switch for each lowered node. `runner` is the compiler's."""

    noun = "node"

    def __init__(self, segments: Segments, compared: Compared, runner: Any) -> None:
        self._segments, self._compared, self._runner = segments, compared, runner
        self._mixer, self._sites = Mixer(segments), [x for x in segments.all if x.is_lowered]
        self.segment_of = {
            Place(segments.node_name(x), x.main.module, x.main): x for x in self._sites
        }
        rows = compared.parts.audit.rows
        own = {row.counterpart.name: row.error or 0.0 for row in reversed(rows) if row.counterpart}
        by_error = {k: own.get(x.cuts[0].name, 0.0) for k, x in self.segment_of.items()}
        self.places = sorted(by_error, key=by_error.__getitem__, reverse=True)
        self.errors = [matched.error for matched in compared.kept]
        self._switches = switches_of(self._sites)
        self._call = functools.lru_cache(1)(self._load)
        self._in_float = functools.lru_cache(1)(lambda at: self._run((), self._call(at)[1], 0))

    def _load(self, at: int) -> tuple[Matched, Feed]:
        self._compared.turn_to(at)
        return self._compared.kept[at], self._compared.reference.call.kwargs

    @functools.cached_property
    def _switchable(self) -> Any:
        announce("making a model with a switch for each lowered node")
        model = self._mixer.switchable(list(self._switches), self._runner.weight)
        return self._runner.in_stages(model)

    def _run(self, lowered: Collection[Place], given: Feed, start: int) -> Outputs:
        switches = np.array([place in lowered for place in self.segment_of])
        return dict(self._switchable.run({**given, SWITCHES: switches}, start))

    def error_with(self, lowered: Collection[Place], call: int) -> float:
        matched, feed = self._call(call)
        if len(lowered) != 1:
            return matched.error_of(self._run(lowered, feed, 0))
        [switch] = (self._switches[self.segment_of[place]] for place in lowered)
        start = self._switchable.stage_of.get(switch, 0)
        return matched.error_of(self._run(lowered, self._in_float(call), start))

    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        vars(self).pop("_switchable", None)
        lowered = {x for place, x in self.segment_of.items() if place not in kept}

        def save(path: Path) -> None:
            saving.save(self._mixer.mixed(lowered, embedded), path)

        names = [name for place in kept for name in self._names(self.segment_of[place])]
        keyword = "nodes_to_exclude" if self._compared.is_quantized else "node_block_list"
        text = f"{keyword}={listed(list(dict.fromkeys(names)))}"
        yield Repair(
            kept, self._error_in_a_session(lowered) if kept else max(self.errors), text, save
        )

    def _error_in_a_session(self, lowered: Collection[Segment]) -> float:
        session = self._runner.plain(self._mixer.mixed(lowered, self._runner.weight))
        calls = map(self._call, range(len(self.errors)))
        return max(matched.error_of(session(feed)) for matched, feed in calls)

    def _names(self, segment: Segment) -> list[str]:
        """With the names that the quantizer gives to nodes which it first rewrites, like a Gemm."""
        name = self._segments.node_name(segment)
        core = (x for x in self._segments.core(segment) if traits.is_quantized(x))
        rewritten = (x.name.removesuffix("_quant") for x in core if x.name.endswith("_quant"))
        return [name, *(x for x in rewritten if x.startswith(name))]

    def culprit_at(self, place: Place, sentences: Sequence[str]) -> Divergence:
        segments, segment = self._segments, self.segment_of[place]
        own = [op for op in reversed(segment.own) if op.outputs[0] in segments.own.variables]
        found = divergence_at((segments.own, own), (segments.theirs, [segment.main]), sentences)
        return dataclasses.replace(found, values=segment.main.outputs)  # as the user knows them

    def completed(self, report: Report) -> Report:
        if report.cause:
            what = "quantized" if self._compared.is_quantized else "in half precision"
            count = f"The other model has {counted(len(self.places), 'node')} {what}."
            report = saying(report, f"{count} None differs by more than that explains.")
        names = {cut.name: k.name for k, x in self.segment_of.items() for cut in x.cuts}
        rows = tuple(
            dataclasses.replace(row, node=names.pop(row.counterpart.name, None))
            for row in evidence_of(report).rows
            if row.counterpart
        )
        warnings = (*report.warnings, *self._warnings(report.keep or ()))
        return dataclasses.replace(with_evidence(report, rows=rows), warnings=warnings)

    def _warnings(self, kept: Sequence[str]) -> Iterator[str]:
        joint = [x for x in self._sites if sum(op.sums == "product" for op in x.reference) > 1]
        if names := listing(list(map(self._segments.node_name, joint)), most=4):
            yield (
                f"Each of {names} stands for several products, since the values between them "
                "have other names in the copy. Compare with the same file that was quantized."
            )
        if largest := self._beyond_half():
            yield (
                f"These values would overflow in true float16, which ends at {_LARGEST_HALF:,.0f}: "
                f"{listing([f'{name} ({size:.3g})' for name, size in largest.items()])}. "
                "A CPU may hide that by computing in float32."
            )
        if not {node.name for node in self._segments.reference.nodes}.issuperset(kept):
            yield (
                "The reference's nodes have no names, so they are named after their outputs. "
                "Give them those names before you quantize again."
            )

    def _beyond_half(self) -> dict[str, float]:
        segments, graph, found = self._segments, self._segments.reference, dict[str, float]()
        halves = [
            x for x, cut in segments.by_name.items() if segments.dtypes[cut.first] == "float16"
        ]
        for at in range(len(self.errors)) if halves else ():
            for name, value in graph.stream(halves, graph.with_defaults(self._call(at)[1])):
                found[name] = max(measure.magnitude(value, value.dtype)[1], found.get(name, 0.0))
        return {name: size for name, size in found.items() if size > _LARGEST_HALF}
