"""Judging one call of a live run, graph by graph."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensortap._core import arrays
from tensortap._core.errors import first_line
from tensortap._core.findings import Audit, Finding, Row, Severity
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value
from tensortap._core.replay import RANDOM
from tensortap._core.subject import Results
from tensortap._core.text import listing
from tensortap._diagnose import explain
from tensortap._diagnose.verdict import Decision, decide
from tensortap._numerics import measure
from tensortap._numerics import results as comparing
from tensortap._numerics.audit import Auditor
from tensortap._report.report import Evidence, Report, coverage_of
from tensortap._watch.execution import Execution, Moment, NoReference, Outline

_WORST_FIRST = ("fault", "inconclusive", "benign", "match")
_GO_FURTHER = "`tensortap check` on these inputs also looks at the stages before the kernels."
_LINES_IN_EXCERPT, _MOST_LINES = 3, 20
_AS_CLOSE = 8.0  # times eager PyTorch's own distance from float64


@dataclass(frozen=True)
class _Outcome:
    decision: Decision
    sentence: str


class _Shield(Observer, Tap):
    """A failure to judge one graph, as for lack of memory, must not end a long run."""

    def __init__(self, observer: Observer) -> None:
        self.failure = ""
        self._observer = observer
        self._tap = Tap()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or first_line(error)
            self._tap = Tap()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        with self.guard():
            self._tap = self._observer.enter(graph, inputs)
        return self

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        with self.guard():
            self._tap.step(kernel, values, seconds)

    def leave(self, outputs: Mapping[str, Value]) -> None:
        self._tap = Tap()  # it holds values


class Judging:
    """Each step is held to its operations, and each graph's results to eager PyTorch."""

    def __init__(self, moment: Moment) -> None:
        self._moment = moment
        self._auditor = Auditor()
        self._shield = _Shield(self._auditor)
        self._audits: dict[Outline | None, list[Audit]] = {}
        self._rows: list[Row] = []
        self._findings: list[Finding] = []
        self._outcomes: list[_Outcome] = []

    def observer(self) -> Observer:
        """For the next graph. One auditor serves them all, to number their steps as one."""
        self._auditor.audit = Audit()
        self._shield = _Shield(self._auditor)
        return self._shield

    def conclude(self, execution: Execution, results: Results) -> None:
        audit, shield = self._auditor.audit, self._shield
        self._rows.extend(audit.rows)
        self._findings.extend(audit.findings)
        self._audits.setdefault(execution.outline, []).append(audit)
        # A gradient also depends on what its forward graph saved.
        audits = [*self._audits.get(execution.forward, ()), audit]
        with shield.guard():
            try:
                outcome = _compared(audits, execution, results)
            except NoReference as reason:
                outcome = _by_steps_alone(audit, execution.outline.graph, str(reason))
            if outcome.decision.finding or not shield.failure:
                self._outcomes.append(outcome)
        if shield.failure:
            self.leave_out(f"judging failed ({shield.failure})")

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
                findings=(worst.sentence, *_other_lines(finding)),
                scope=(explain.stage(finding), *evidence.scope),
                lines=culprit.lines,
                module=culprit.module,
                code=tuple(dict.fromkeys(op.code() for op in reversed(finding.suspects))),
                step=finding.step.index if finding.step else None,
            )
        return dataclasses.replace(report, _evidence=evidence)


def _other_lines(finding: Finding) -> list[str]:
    """A live run compiles no probes, so any line of a fused kernel may be the wrong one."""
    own = dict.fromkeys(str(line) for op in finding.suspects for line in op.lines[:1])
    if len(own) <= _LINES_IN_EXCERPT:
        return []
    places = listing(list(own), most=_MOST_LINES)
    return [f"The kernel covers {places}. `tensortap check` on these inputs narrows that down."]


def _compared(audits: Sequence[Audit], execution: Execution, results: Results) -> _Outcome:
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
    decision = decide(audits, comparing.excess(results, reference, exact), error)
    if decision.verdict == "inconclusive" and exact and _is_as_close(results, reference, exact):
        decision = Decision("benign", "rounding")
    differs = (
        f"{execution.outline.title(worst)} differs from eager PyTorch by a relative {error:.1g}"
    )
    if decision.finding:
        return _Outcome(decision, explain.fault(decision.finding))
    if decision.verdict == "inconclusive":
        return _Outcome(decision, f"No kernel explains why {differs}. {_GO_FURTHER}")
    growth = f" {explain.growth(decision.growth)}" if decision.growth else ""
    return _Outcome(decision, f"No step is at fault, though {differs}.{growth}")


def _is_as_close(results: Results, reference: Results, exact: Results) -> bool:
    """Real gradients cancel, as that of a bias before a norm does, and leave only rounding."""

    def distance(values: Results, name: str) -> float:
        found = arrays.to_numpy(values[name])
        return measure.distance(found, arrays.to_numpy(exact[name]), found.dtype)[0]

    return all(
        arrays.is_inexact(results[name])
        and results[name].shape == reference[name].shape == exact[name].shape
        and distance(results, name) <= _AS_CLOSE * distance(reference, name) < math.inf
        for name in comparing.differing(results, reference)
    )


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
