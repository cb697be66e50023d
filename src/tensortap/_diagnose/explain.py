"""Putting findings into words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensortap._core import lines
from tensortap._core.findings import Finding, Growth, Severity
from tensortap._core.graph import Operation
from tensortap._core.text import counted, listing
from tensortap._report.report import Coverage, Culprit

_AT_FAULT = {
    "dynamo": "As captured by Dynamo, {}",
    "autograd": "As traced by AOTAutograd, {}",
    "decomposition": "Once decomposed, {}",
    "conversion": "Once converted, {}",
    "graph-pass": "After a graph pass, {}",
    "codegen": "The compiled kernel for {}",
}
_GROWS_BECAUSE = {
    "rounding": "The difference grows most at {op}, {change}.",
    "tie": "At {op}, a rounding-sized change decides a near tie the other way, {change}.",
    "quantization": "At {op}, values between two levels round the other way, {change}.",
}
_UNDISTURBED = {
    True: "Observing changed no bit of the result.",
    False: "Observing changed the result.",
    None: "The program does not repeat bit for bit, even unobserved.",
}


def culprit(finding: Finding) -> Culprit:
    suspects = finding.suspects
    stacks = [(line,) for line in finding.lines] + [op.lines for op in suspects]
    in_order = _in_program_order(suspects)
    return Culprit(
        finding.stage,
        finding.pass_name,
        finding.phase,
        tuple(op.kind for op in in_order),
        tuple(name for op in in_order for name in op.outputs),
        lines.merge(stacks),
        next((op.module for op in suspects), None),
    )


def fault(finding: Finding) -> str:
    what = _kinds(finding.suspects) or "this step"
    if finding.phase == "backward":
        what = f"the gradient of {what}"
    subject = _AT_FAULT[finding.stage].format(what)
    if finding.pass_name:
        subject = f"After {finding.pass_name}, {what}"
    return f"{subject} is wrong {finding.mismatch.text}."


def stage(finding: Finding) -> str:
    where = f", step {finding.step.index}" if finding.step else ""
    return f"Stage: {finding.stage}{where}."


def growth(found: Growth) -> str:
    op = found.operation.kind if found.operation else "one step"
    if found.step:
        op += f" (step {found.step.index}, {found.step.name})"
    change = f"and the relative error goes from {found.before:.2g} to {found.after:.2g}"
    return _GROWS_BECAUSE[found.cause].format(op=op, change=change)


def coverage(found: Coverage) -> str:
    if found.checked < found.steps:
        return f"{found.checked:,} of {counted(found.steps, 'step')} checked."
    if found.steps == 0:
        return "The compiled program runs no step."
    return (
        "Its one step was checked." if found.steps == 1 else f"All {found.steps:,} steps checked."
    )


def undisturbed(value: bool | None) -> str:
    return _UNDISTURBED[value]


def other_findings(findings: Iterable[Finding], culprit_found: bool) -> list[str]:
    """Warnings for the steps that are off without being the culprit."""
    ending = "" if culprit_found else " The results do not show it."
    warnings = []
    for finding in findings:
        if finding.mismatch.severity > Severity.FAINT:
            blamed = culprit(finding)
            where = blamed.lines[0] if blamed.lines else listing(blamed.values, most=3)
            warnings.append(f"{where}: {fault(finding)}{ending}")
    return warnings


def _in_program_order(suspects: Sequence[Operation]) -> list[Operation]:
    """Suspects mostly come last first. Where they share a file, its lines say better."""
    ordered = list(reversed(suspects))
    if all(op.lines for op in ordered) and len({op.lines[0].file for op in ordered}) == 1:
        ordered.sort(key=lambda op: op.lines[0].line)
    return ordered


def _kinds(operations: Sequence[Operation]) -> str:
    kinds = list(dict.fromkeys(op.kind for op in _in_program_order(operations)))
    return " + ".join(kinds if len(kinds) <= 6 else [*kinds[:3], "...", *kinds[-2:]])
