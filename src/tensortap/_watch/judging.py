"""Judging one call of a live run, graph by graph."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from tensortap._core.findings import Audit, Finding, Row, Severity
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer
from tensortap._core.replay import RANDOM
from tensortap._core.subject import Results
from tensortap._diagnose import explain
from tensortap._diagnose.verdict import Decision, decide
from tensortap._numerics import results as comparing
from tensortap._numerics.audit import Auditor
from tensortap._report.report import Evidence, Report, coverage_of
from tensortap._watch.execution import Execution, Moment, NoReference

_WORST_FIRST = ("fault", "inconclusive", "benign", "match")
_GO_FURTHER = "`tensortap check` on these inputs also looks at the stages before the kernels."


@dataclass(frozen=True)
class _Outcome:
    decision: Decision
    sentence: str


class Judging:
    """Each step is held to its operations, and each graph's results to eager PyTorch."""

    def __init__(self, moment: Moment) -> None:
        self._moment = moment
        self._auditor = Auditor()
        self._rows: list[Row] = []
        self._findings: list[Finding] = []
        self._outcomes: list[_Outcome] = []

    def observer(self) -> Observer:
        """For the next graph. One auditor serves them all, to number their steps as one."""
        self._auditor.audit = Audit()
        return self._auditor

    def conclude(self, execution: Execution, results: Results) -> None:
        audit = self._auditor.audit
        self._rows.extend(audit.rows)
        self._findings.extend(audit.findings)
        try:
            outcome = _compared(audit, execution, results)
        except NoReference as reason:
            outcome = _by_steps_alone(audit, execution.outline.graph, str(reason))
        self._outcomes.append(outcome)

    def excuse(self, reason: str) -> None:
        """Conclude a graph whose numbers mean nothing."""
        rows = self._auditor.audit.rows
        self._rows.extend(Row(row.step, row.reads, unchecked=reason) for row in rows)
        self.leave_out(reason)

    def leave_out(self, reason: str) -> None:
        sentence = f"Not everything was compared, since {reason}."
        self._outcomes.append(_Outcome(Decision("inconclusive"), sentence))

    def report(self) -> Report:
        nothing = _Outcome(Decision("inconclusive"), "It ran no compiled step, so none was judged.")
        outcomes = self._outcomes or [nothing]
        worst = min(outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.decision.verdict))
        decision, rows = worst.decision, tuple(self._rows)
        coverage, unchecked = coverage_of(rows)
        phases = " and ".join(dict.fromkeys(row.step.phase for row in rows))
        scope = f"Judged {self._moment}{f', {phases}' if phases else ''}."
        # Reports pile up over a long run, and the table of a healthy call is never looked at.
        is_healthy = decision.verdict in ("match", "benign")
        evidence = Evidence(
            findings=(worst.sentence,),
            scope=(scope, explain.coverage(coverage)),
            rows=() if is_healthy else rows,
        )
        others = [finding for finding in self._findings if finding is not decision.finding]
        warnings = tuple(explain.other_findings(others, not is_healthy))
        report = Report(decision.verdict, decision.cause, None, coverage, unchecked, warnings)
        if finding := decision.finding:
            culprit = explain.culprit(finding)
            report = dataclasses.replace(report, culprit=culprit)
            evidence = dataclasses.replace(
                evidence,
                scope=(explain.stage(finding, len(rows)), *evidence.scope),
                lines=culprit.lines,
                module=culprit.module,
                code=tuple(dict.fromkeys(op.code() for op in reversed(finding.suspects))),
                step=finding.step.index if finding.step else None,
            )
        return dataclasses.replace(report, _evidence=evidence)


def _compared(audit: Audit, execution: Execution, results: Results) -> _Outcome:
    reference = execution.reference()
    results = {name: results[name] for name in reference}
    worst, error = comparing.largest_error(results, reference)
    if not worst:
        return _Outcome(Decision("match"), "The compiled graphs agree with eager PyTorch.")
    exact: Results | None
    try:
        exact = execution.reference(precise=True)
    except NoReference:  # eager PyTorch then has to serve as the exact answer too
        exact = None
    decision = decide([audit], comparing.excess(results, reference, exact), error)
    differs = f"{worst} differs from eager PyTorch by a relative {error:.1g}"
    if decision.finding:
        return _Outcome(decision, explain.fault(decision.finding))
    if decision.verdict == "inconclusive":
        return _Outcome(decision, f"No kernel explains why {differs}. {_GO_FURTHER}")
    growth = f" {explain.growth(decision.growth)}" if decision.growth else ""
    return _Outcome(decision, f"{differs}, but no step is at fault.{growth}")


def _by_steps_alone(audit: Audit, graph: Graph, reason: str) -> _Outcome:
    """The model cannot be run beside the graph, so the graph's own operations are the reference."""
    for finding in audit.findings:
        if finding.mismatch.severity is Severity.MAJOR:
            return _Outcome(Decision("fault", finding=finding), explain.fault(finding))
    sentence = f"No checked step is wrong. The results were not compared, since {reason}."
    if any(map(_is_blind_spot, graph.kernels, audit.rows)):
        return _Outcome(Decision("inconclusive"), sentence)
    if audit.random or reason == NoReference.RANDOM:
        return _Outcome(Decision("benign", "randomness"), sentence)
    if any(finding.mismatch.severity > Severity.FAINT for finding in audit.findings):
        return _Outcome(Decision("inconclusive"), sentence)
    sentence = (
        "The kernels agree with their operations in eager PyTorch. The stages before them were "
        f"not checked, since {reason}."
    )
    if any((row.accumulated or 0.0) > (row.allowance or 0.0) for row in audit.rows):
        return _Outcome(Decision("benign", "rounding"), sentence)
    return _Outcome(Decision("match"), sentence)


def _is_blind_spot(kernel: Kernel, row: Row) -> bool:
    """A collective or another effect is none: it is no code of the compiler's."""
    if row.unchecked in (None, RANDOM) or not kernel.operations:
        return False
    held = (op for name, op in kernel.producers.items() if name in kernel.holds)
    return not any(op.nature == "opaque" for op in held)
