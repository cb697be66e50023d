"""The report on a NaN or an infinity that reached a result."""

from __future__ import annotations

from collections.abc import Iterator

from tensortap._core import lines
from tensortap._core.errors import Error
from tensortap._core.findings import Finding, Mismatch
from tensortap._core.records import Value
from tensortap._diagnose import verdict
from tensortap._nonfinite import kinds
from tensortap._nonfinite.kinds import Kind
from tensortap._nonfinite.trail import Birth, Origin, Trail
from tensortap._report.content import Culprit, Evidence, with_evidence
from tensortap._report.report import Report

_MOST_OPERANDS = 4
_BORN = {
    Origin.OPERATION: "{op} gives {word} in {subject}.",
    Origin.KERNEL: "the compiled kernel for {op} gives {word} in {subject}.",
    Origin.OPAQUE: "the step with {op} gives {word}. It was not replayed: {subject}.",
    Origin.RECEIVED: "the {word} arrives from another rank, through {op}. See that rank's report.",
    Origin.UNINITIALIZED: "memory from {op} is read before it is written, and holds {word}.",
    Origin.ARGUMENT: "the {word} came in with the inputs: {subject} is {operand}.",
    Origin.GRADIENT: (
        "the {word} came in with the inputs, as the gradient of an output: {operand}. No watched "
        "operation made it."
    ),
    Origin.SAVED: (
        "{op} reads a value that the forward pass saved: {operand}. The forward pass hid it "
        "from its results, as `where` does, but the gradient does not."
    ),
    Origin.ELSEWHERE: (
        "no observed step made the {word}. It comes from code that we do not see, such as "
        "NumPy's, another back end's or an extension's."
    ),
}
_CAME_IN = (Origin.ARGUMENT, Origin.GRADIENT, Origin.SAVED)


class NonFiniteError(Error):
    """A NaN or an infinity reached a result. `report` says where it was born."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def report_on(result: str, value: Value, trail: Trail) -> Report:
    """`result` names the value, as in "the gradient of fc.weight"."""
    birth = trail.birth
    suspects = birth.suspects
    is_compilers = birth.origin is Origin.KERNEL and birth.finite_in_eager is not False
    culprit = Culprit(
        "codegen" if is_compilers else None,
        None,
        birth.phase,
        tuple(op.kind for op in suspects),
        tuple(name for op in suspects for name in op.outputs),
        lines.merge([birth.lines, *(op.lines for op in suspects)]),
        next((op.module for op in suspects), None),
    )
    reached = f"It reaches {result}: {kinds.summary(value)}."
    evidence = Evidence(
        findings=(*_birth(birth), *_since(trail), reached, *_in_eager(birth)),
        scope=("Iterations are counted from 0.",),
        lines=culprit.lines,
        module=culprit.module,
        code=tuple(dict.fromkeys(op.code() for op in suspects)),
        step=birth.step,
        headline="NaN" if kinds.kind_of(value) is Kind.NAN else "INFINITY",
    )
    decision = verdict.on_finding(Finding(culprit.stage, Mismatch(reached), tuple(suspects)))
    return with_evidence(Report(decision.verdict, culprit=culprit), evidence)


def _birth(birth: Birth) -> Iterator[str]:
    op = birth.suspects[0].kind if birth.suspects else "one kernel"
    if birth.phase == "backward" and birth.suspects:
        op = f"the gradient's {op}"
    what = _BORN[birth.origin].format(
        op=op, word=birth.kind.word, subject=birth.subject, operand="".join(birth.operands[:1])
    )
    during = "optimizer's step" if birth.is_optimizers else f"{birth.phase} pass"
    yield f"In the {during} of {birth.moment}, {what}"
    if birth.origin not in _CAME_IN:
        yield from (f"    {operand}" for operand in birth.operands[:_MOST_OPERANDS])


def _since(trail: Trail) -> Iterator[str]:
    if op := trail.turned_nan_at:
        yield f"It becomes NaN in {op.kind}{''.join(f', at {line}' for line in op.lines[:1])}."
    if trail.is_guess:
        yield "From there it passes through code that we do not see, which may add its own."


def _in_eager(birth: Birth) -> Iterator[str]:
    if birth.is_eager:
        return
    if birth.finite_in_eager is False:
        yield "Eager PyTorch does the same, so the compiler is not the cause."
    elif birth.finite_in_eager:
        yield "Eager PyTorch stays finite on the same inputs, so compiling is the cause."
    elif birth.origin is Origin.OPERATION:
        yield "Eager PyTorch does the same with these operands."
    elif birth.origin is Origin.KERNEL:
        yield "Eager PyTorch stays finite with these operands, so the kernel is the cause."
    elif birth.origin in (Origin.ARGUMENT, Origin.GRADIENT):
        yield "Eager PyTorch would be given the same inputs."
    elif birth.origin is Origin.OPAQUE:
        yield "Whether eager PyTorch would do the same is not known."
