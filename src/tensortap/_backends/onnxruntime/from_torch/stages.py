"""The exporter's translation and its optimizer, judged against the exported program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import torch

from tensortap._backends.exported.stage import audit_export
from tensortap._backends.onnxruntime.from_torch.conversion import Conversion
from tensortap._backends.onnxruntime.stages import audit_values
from tensortap._core.findings import Audit, Finding, Severity

OPTIMIZER = "onnxscript.optimizer"


def audit_conversion(
    conversion: Conversion, unoptimized: Callable[[], Conversion]
) -> Iterator[Audit]:
    """The `detail` of each finding is the `Exported` that its suspects belong to."""
    yield audit_export(conversion.exported)
    audit = _against_program(conversion)
    if any(finding.mismatch.severity > Severity.FAINT for finding in audit.findings):
        # Only what comes out right with the optimizer off is the optimizer's doing.
        translated = _against_program(unoptimized()).findings
        audit.findings = [_with_its_stage(finding, translated) for finding in audit.findings]
    yield audit


def _with_its_stage(finding: Finding, translated: list[Finding]) -> Finding:
    names = {name for op in finding.suspects for name in op.outputs}
    for earlier in translated:
        as_bad = earlier.mismatch.severity >= finding.mismatch.severity
        if as_bad and not names.isdisjoint(earlier.suspects[0].outputs):
            return earlier
    return dataclasses.replace(finding, stage="graph-pass", pass_name=OPTIMIZER)


def _against_program(conversion: Conversion) -> Audit:
    """Evaluate the ONNX model by the specification. Its values are named after the FX nodes."""
    exported, model = conversion.exported, conversion.onnx
    same = {name: name for name in model.source.producers}
    same.update((other, name) for name, other in conversion.output_pairs)
    counterparts: dict[str, str] = {}
    for other in model.source.producers:
        example = conversion.examples.get(name := same[other])
        is_real = isinstance(example, torch.Tensor) and not example.is_complex()
        if is_real and name in exported.source.producers:
            counterparts.setdefault(name, other)
    values = model.stream(counterparts.values(), model.with_defaults(conversion.runtime.feed))
    inputs = {**exported.weights, **exported.inputs()}
    audit = audit_values(
        "conversion", exported.source, inputs, list(counterparts), (value for _, value in values)
    )
    audit.findings = [dataclasses.replace(finding, detail=exported) for finding in audit.findings]
    return audit
