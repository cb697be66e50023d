"""A PyTorch model for any compiler that accepts ONNX."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnxscript

from tensortap._convert.from_torch import FromTorch
from tensortap._convert.to_onnx import workarounds
from tensortap._convert.to_onnx.export import OnnxExport
from tensortap._core import arrays, lines
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, UntriedWorkaround
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.model import Cutter, Executable, Feed, Outputs
from tensortap._core.progress import announce
from tensortap._core.subject import Call
from tensortap._models.exported.export import ALL_DYNAMIC
from tensortap._models.exported.program import Exported
from tensortap._models.onnx.draws import OnnxDraws
from tensortap._models.onnx.model import OnnxModel
from tensortap._models.pytorch.draws import Draw, RandomCall

_OPTIMIZER = "onnxscript.optimizer"
_IN_TORCH = {"Dropout": "dropout", "RandomNormal": "randn", "RandomUniform": "rand"}


class TorchAsOnnx(FromTorch):
    """A PyTorch model as `torch.onnx.export` translates it."""

    format = "ONNX"
    options = ("opset_version", "dynamic_shapes")

    def __init__(self, model: object, call: Call, **options: Any) -> None:
        super().__init__(model, call, **options)
        if type(version := self._options.get("opset_version", 0)) is not int:
            raise Error(f"opset_version must be a whole number, such as 18, not {version!r}.")

    @functools.cached_property
    def _export(self) -> OnnxExport:
        announce("exporting to ONNX")
        return OnnxExport(self.original, self._options)

    @functools.cached_property
    def _unoptimized(self) -> OnnxExport:
        announce("exporting to ONNX without the optimizer")
        return OnnxExport(self.original, {**self._options, "optimize": False})

    @property
    def exported(self) -> Exported:
        return self._export.exported

    @property
    def converted(self) -> OnnxModel:
        return self._export.onnx

    @property
    def notes(self) -> Sequence[str]:
        return [*super().notes, *self.converted.notes]

    def turn_to(self, call: Call) -> bool:
        if fits := super().turn_to(call):
            for export in filter(None, map(vars(self).get, ("_export", "_unoptimized"))):
                export.turn_to(self.original)
        return fits

    def feed_of(self, call: Call) -> Feed:
        return self.converted.feed_of(self._export.onnx_call(call))

    def returned(self, outputs: Outputs) -> object:
        return self._export.returned(outputs)

    def shared_draws(self, keeps_draws: bool) -> Sequence[Draw]:
        onnx = self.converted
        return [] if onnx.why_unshared(keeps_draws) else list(_for_eager(onnx.draws))

    def audits(self) -> Iterator[Audit]:
        yield from super().audits()
        audit = self._export.audit()
        if any(finding.mismatch.severity > Severity.FAINT for finding in audit.findings):
            translated = self._unoptimized.audit().findings
            audit.findings = [_with_its_stage(finding, translated) for finding in audit.findings]
        yield audit

    def form_of(self, finding: Finding) -> Exported:
        unoptimized = vars(self).get("_unoptimized")
        if unoptimized and finding.source is unoptimized.exported.source:
            return self._unoptimized.exported
        return super().form_of(finding)

    def cutters(self, finding: Finding) -> Iterator[Cutter]:
        is_earlier = finding.source or self.crash
        return super().cutters(finding) if is_earlier else self.converted.cutters(finding)

    def workarounds(self, finding: Finding, executable: Executable) -> Iterator[UntriedWorkaround]:
        if self.crash:
            yield from self._ways_to_export(finding, executable)
            return
        if not finding.source:
            yield from (x.then(self.results) for x in self.converted.edits(finding, executable))
            return
        if finding.pass_name == _OPTIMIZER:
            yield self._without_optimizer(executable)
        yield from workarounds.for_operators(
            self.form_of(finding), finding, executable, self._options
        )

    def _without_optimizer(self, executable: Executable) -> UntriedWorkaround:
        return UntriedWorkaround(
            "pass",
            "torch.onnx.export(..., optimize=False)",
            lambda: workarounds.results_of(self._unoptimized, executable),
        )

    def _ways_to_export(
        self, finding: Finding, executable: Executable
    ) -> Iterator[UntriedWorkaround]:
        if self.captured:
            yield self._without_optimizer(executable)
        yield from super().workarounds(finding, executable)
        if self.captured:
            yield from workarounds.for_operators(self.captured, finding, executable, self._options)
        yield from workarounds.in_pieces(self.original, finding, executable)

    def code(self, compiling: Code) -> Code:
        keywords = ["dynamo=True", "verbose=False"]
        if version := self._options.get("opset_version"):
            keywords.append(f"opset_version={version}")
        if self._options.get("dynamic_shapes"):
            keywords.append(f"dynamic_shapes={ALL_DYNAMIC}")
        exporting = [
            f"model = torch.onnx.export(module, inputs, {', '.join(keywords)}).model_proto",
            "feed = {value.name: x.cpu().numpy() for value, x in zip(model.graph.input, inputs)}",
        ]
        before = Code(exporting, versions=[f"onnxscript {onnxscript.__version__}"])
        return before + compiling + Code(["outputs = [torch.tensor(x) for x in outputs]"])

    def close(self) -> None:
        for export in filter(None, [vars(self).pop(x, None) for x in ("_export", "_unoptimized")]):
            export.close()


def _with_its_stage(finding: Finding, translated: Sequence[Finding]) -> Finding:
    """Only what comes out right with the exporter's optimizer off is the optimizer's doing."""
    names = {name for op in finding.suspects for name in op.outputs}
    for earlier in translated:
        as_bad = earlier.mismatch.severity >= finding.mismatch.severity
        if as_bad and not names.isdisjoint(earlier.suspects[0].outputs):
            return earlier
    return dataclasses.replace(finding, stage="graph-pass", pass_name=_OPTIMIZER)


@dataclass(eq=False)
class _RuntimeDraw(Draw):
    kind: str  # as in `_IN_TORCH`
    numbers: Array

    def serve(self, call: RandomCall) -> bool:
        is_dropout = call.dropout_rate is not None
        if self.kind != ("dropout" if is_dropout else call.kind.removesuffix("_like")):
            return False
        numbers = arrays.like(self.numbers, call.outputs[0]).view(call.outputs[0].shape)
        (call.drop if is_dropout else call.adopt)(numbers)
        return True


def _for_eager(draws: OnnxDraws) -> Iterator[Draw]:
    for op in draws.operations:
        kind, numbers = _IN_TORCH.get(op.kind.removesuffix("Like")), draws.drawn_by(op)
        if kind and numbers is not None:
            own = frozenset(line for line in op.lines if not lines.is_plumbing(line.file))
            yield _RuntimeDraw(own, numbers.size, kind, numbers)
