"""Telling by experiment whether the importer, a pass or a kernel is at fault."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tensortap._backends.tvm import meanings
from tensortap._backends.tvm.compiler import KERNEL_PASSES, Compiler
from tensortap._backends.tvm.machine import Machine
from tensortap._core.errors import Error
from tensortap._core.findings import Audit, Finding, Severity
from tensortap._core.graph import Kernel
from tensortap._core.progress import Budget
from tensortap._core.records import Stage, Value
from tensortap._numerics.audit import Auditor

# No module runs without these.
_ESSENTIAL = {
    *("_pipeline", "sequential", "LegalizeOps", "ToNonDataflow", "RemovePurityChecking"),
    *("CallTIRRewrite", "LowerAllocTensor", "LowerRuntimeBuiltin", "ComputePrimValue"),
    *("VMShapeLower", "AttachGlobalSymbol"),
}


def audit_import(machine: Machine, arguments: Sequence[Value]) -> Audit:
    """Judge the imported module, compiled without optimizations, against the source model.

    What is wrong there is the importer's fault, unless a kernel is seen to disobey its operator.
    """
    bare = Machine(machine.conversion, machine.compiler.unoptimized())
    auditor = Auditor("conversion")
    bare.observed(arguments, auditor)
    audit = auditor.audit
    if not audit.findings:
        return audit
    operators = Auditor()
    bare.observed(arguments, operators, meanings.origins)
    disobedient = [f.step.index for f in operators.audit.findings if f.step and _is_serious(f)]

    def stage(finding: Finding) -> Stage:
        assert finding.step is not None
        for index in disobedient:
            step = audit.rows[index].step
            is_part = step.name.rpartition(".")[0] in finding.step.values
            if index == finding.step.index or is_part:
                return "codegen"
        return "conversion"

    return replace(audit, findings=[replace(f, stage=stage(f)) for f in audit.findings])


def name_the_pass(
    finding: Finding, machine: Machine, arguments: Sequence[Value], budget: Budget
) -> Finding:
    if not isinstance(finding.detail, Kernel):  # it arose before TVM got the model
        return finding
    suspected = {name for op in finding.suspects for name in op.outputs}

    def is_cured(compiler: Compiler, activity: str) -> bool:
        budget.spend_on(f"compiling without {activity}")
        auditor = Auditor()
        try:
            Machine(machine.conversion, compiler).observed(arguments, auditor)
        except Error:  # the module needs that pass
            return False
        wrong = (
            f for f in auditor.audit.findings if f.mismatch.severity >= finding.mismatch.severity
        )
        return all(suspected.isdisjoint(op.outputs) for f in wrong for op in f.suspects)

    def first_cure(passes: Iterable[str]) -> str | None:
        return next((name for name in passes if is_cured(compiler.without([name]), name)), None)

    compiler = machine.compiler
    if finding.stage in (None, "codegen") and is_cured(compiler.unoptimized(), "optimizations"):
        # Turning off an earlier pass may merely deny the faulty one its pattern.
        latest_first = dict.fromkeys(reversed(machine.compiled.passes))
        name = first_cure(name for name in latest_first if name not in _ESSENTIAL)
        return replace(finding, stage="graph-pass", pass_name=name)
    if is_cured(compiler.without(KERNEL_PASSES), "kernel optimizations"):
        return replace(finding, stage="codegen", pass_name=first_cure(KERNEL_PASSES))
    return replace(finding, stage=finding.stage or "codegen")


def _is_serious(finding: Finding) -> bool:
    return finding.mismatch.severity in (Severity.MINOR, Severity.MAJOR)
