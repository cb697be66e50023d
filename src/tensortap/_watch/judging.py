"""Judging one call of a live run, graph by graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

from tensortap._core.errors import first_line
from tensortap._core.findings import Audit, Finding, Row
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.outline import Moment, Outline
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.text import listing
from tensortap._diagnose import verdict
from tensortap._diagnose.reporting import report_on
from tensortap._diagnose.verdict import Decision
from tensortap._nonfinite import shared
from tensortap._numerics.audit import Auditor
from tensortap._numerics.comparison import Comparison
from tensortap._report.content import BEST_FIRST, with_evidence
from tensortap._report.report import Report
from tensortap._watch.execution import Execution, NoReference
from tensortap._watch.first_fault import FirstFault

_AGAINST = "The kernels were compared with the captured graph, not with your Python code."
_LINES_IN_EXCERPT, _MOST_LINES = 3, 20


class _FailureGuard(Observer, Tap):
    """An observer that survives a failure to judge, as for lack of memory, in a long run."""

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
        with self.guard():
            self._tap.leave(outputs)
        self._tap = Tap()  # it holds values


class Judging:
    """The judgement of one call: of each step, and of each graph's results against eager."""

    def __init__(self, moment: Moment, first_fault: FirstFault) -> None:
        self._moment, self._first_fault = moment, first_fault
        self._auditor = Auditor()
        self._guard = _FailureGuard(self._auditor)
        self._audits: list[tuple[Outline, Audit]] = []
        self._decisions: list[Decision] = []
        self._warnings: list[str] = []
        self._errors: list[float] = []

    def observer(self) -> Observer:
        """For the next graph. One auditor serves them all, to number their steps as one."""
        self._auditor.audit = Audit()
        self._guard = _FailureGuard(self._auditor)
        return self._guard

    def conclude(self, execution: Execution, results: Results) -> None:
        audit, guard = self._auditor.audit, self._guard
        # A gradient also depends on what its forward graph saved.
        kernels = [*(x for outline, x in self._audits if outline is execution.forward), audit]
        self._audits.append((execution.outline, audit))
        with guard.guard():
            decision = self._decide(execution, results, kernels)
            if decision and (decision.finding or not guard.failure):
                self._decisions.append(decision)
            if decision and decision.finding:
                self._first_fault.keep(execution)
        if guard.failure:
            self.leave_out(f"judging failed ({guard.failure})")

    def _decide(
        self, execution: Execution, results: Results, kernels: Sequence[Audit]
    ) -> Decision | None:
        try:
            reference = execution.reference().allowing(kernels)
        except NoReference as reason:
            return verdict.not_compared(str(reason), kernels)
        titled = {execution.outline.title(name): value for name, value in results.items()}
        actual = {name: x for name, x in titled.items() if name in reference.results}
        comparison = Comparison({**actual, **execution.facts()}, reference)
        if comparison.is_empty:  # another graph of the call may have results
            return None
        stages = functools.partial(execution.earlier_stages, reference)
        decision = verdict.decide(comparison, kernels, stages)
        self._warnings += [*shared.warnings(comparison, execution.rerun), *comparison.warnings()]
        self._errors += [] if comparison.largest_error is None else [comparison.largest_error]
        return decision

    def excuse(self, outline: Outline, reason: str) -> None:
        """Conclude a graph whose numbers mean nothing."""
        rows = [Row(row.step, row.reads, unchecked=reason) for row in self._auditor.audit.rows]
        self._audits.append((outline, Audit(rows)))
        self.leave_out(reason)

    def leave_out(self, reason: str) -> None:
        sentence = f"Not everything was compared, since {reason}."
        self._decisions.append(Decision("inconclusive", [sentence]))

    def report(self) -> Report:
        nothing = Decision("inconclusive", ["It ran no compiled step that has a result."])
        decision = max(self._decisions, key=lambda x: BEST_FIRST.index(x.verdict), default=nothing)
        if decision.finding:
            decision = dataclasses.replace(decision, sentences=_other_lines(decision.finding))
        kernels = [audit for _, audit in self._audits]
        phases = " and ".join(dict.fromkeys(outline.graph.phase for outline, _ in self._audits))
        scope = f"Judged {self._moment}{f', {phases}' if phases else ''}."
        report = report_on(decision, kernels, [scope, _AGAINST], self._warnings)
        culprit = report.culprit and dataclasses.replace(report.culprit, call=self._moment.call)
        report = dataclasses.replace(report, culprit=culprit, error=max(self._errors, default=None))
        if decision.verdict == "fault":
            return with_evidence(report, save_repro=self._first_fault.save_repro)
        if decision.verdict == "inconclusive":
            return report
        # Reports pile up over a long run, and the table of a healthy call is never looked at.
        return with_evidence(report, rows=())


def _other_lines(finding: Finding) -> list[str]:
    """A live run compiles no probes, so any line of a fused kernel may be the wrong one."""
    own = dict.fromkeys(str(line) for op in finding.suspects for line in op.lines[:1])
    if len(own) <= _LINES_IN_EXCERPT:
        return []
    places = listing(list(own), most=_MOST_LINES)
    return [f"The suspects are {places}."]
