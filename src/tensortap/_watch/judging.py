"""Judging one call of a live run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensortap._core import errors
from tensortap._core.findings import Audit, Finding, Row
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer, Tap
from tensortap._core.outline import Moment, Outline
from tensortap._core.records import Value
from tensortap._core.text import listing
from tensortap._diagnose import explain, verdict
from tensortap._diagnose.reporting import report_on
from tensortap._diagnose.verdict import Decision
from tensortap._numerics.audit import Auditor
from tensortap._report.about import About
from tensortap._report.content import BEST_FIRST, Unchecked, with_evidence
from tensortap._report.report import Report
from tensortap._watch.execution import Execution
from tensortap._watch.first_fault import FirstFault, OpenSubject

_AGAINST_THE_GRAPHS = (
    "The kernels were compared with the captured graph, not with your Python code."
)
_LINES_IN_EXCERPT, _MOST_LINES = 3, 20


@dataclass
class JudgedKernels:
    """The judged kernels of one run of a captured graph, forward and then backward."""

    audits: list[Audit] = field(default_factory=list)
    rerun: Callable[[Observer], object] | None = None  # of the forward graph, on the same inputs
    are_alone: bool = False  # the graph has no reference, so a wrong one is narrowed by itself

    def excuse(self, reason: str) -> None:
        """The numbers of the last graph mean nothing."""
        for audit in self.audits[1:][-1:]:
            audit.rows = [Row(row.step, row.reads, unchecked=reason) for row in audit.rows]
            audit.findings.clear()


class Judging:
    """The judgement of one call: of each step, and of all results that were held to eager."""

    def __init__(self, moment: Moment, first_fault: FirstFault, is_alone: bool) -> None:
        """A report that `is_alone`, and not a part of a whole check's, says which call it is on."""
        self._is_alone = is_alone
        self.first_fault = first_fault
        self.about: About = {"Compiler": "inductor", "Options": "not recorded"}
        self.warnings: list[str] = []
        self.errors: list[float] = []
        self.unchecked: dict[str, str] = {}  # what is not a step, each with its reason
        self.undisturbed: list[bool | None] = []  # for each graph
        self.has_compared_python = False
        self.was_interrupted = False  # in our own code, and not in the program's
        self._moment = moment
        self._auditor = Auditor(follows=False)
        self._audits: list[tuple[Outline, Audit]] = []
        self._decisions: list[Decision] = []
        self._gaps: list[tuple[str, Sequence[Audit]]] = []
        self._by_steps: list[Sequence[Audit]] = []

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever fails in the block, as for lack of memory, the program goes on."""
        try:
            yield
        except Exception as error:
            self.leave_out(f"judging failed with {errors.described(error)}")
        except BaseException:
            self.was_interrupted = True
            raise

    def observer(self, execution: Execution, steps: JudgedKernels) -> Observer:
        """For the next graph. One auditor serves them all, to number their steps as one."""
        self._auditor.audit = audit = Audit()
        self._audits.append((execution.outline, audit))
        keep = functools.partial(self._keep, execution.kernel_as_model)
        self._auditor.on_fault = keep if steps.are_alone else None
        steps.audits.append(audit)
        return _Guarded(self._auditor, self)

    def _keep(self, as_model: Callable[..., OpenSubject], *kernel_and_inputs: object) -> None:
        self.first_fault.keep(None, lambda: as_model(*kernel_and_inputs))

    def largest_step_error(self) -> float:
        return max((audit.largest_error for _, audit in self._audits), default=0.0)

    def add(self, decision: Decision) -> None:
        self._decisions.append(decision)

    def leave_out(self, reason: str, kernels: Sequence[Audit] = ()) -> None:
        """Some results have no reference. Their `kernels`, also later ones, may still be wrong."""
        self._gaps.append((reason, kernels))

    def go_by_steps(self, kernels: Sequence[Audit]) -> None:
        """These, and later ones that are added to them, stand for the results of a graph."""
        self._by_steps.append(kernels)

    @property
    def is_empty(self) -> bool:
        return not (self._decisions or self._gaps or self._by_steps)

    def decision(self) -> Decision:
        decisions = [*self._decisions, *(verdict.not_compared(*gap) for gap in self._gaps)]
        decisions += (verdict.decide(None, kernels) for kernels in self._by_steps)
        nothing = Decision(["It ran no compiled step that has a result."])
        return max(decisions, key=lambda x: BEST_FIRST.index(x.verdict), default=nothing)

    def report(self) -> Report:
        decision, call, rank = self.decision(), self._moment.call, self._moment.rank
        if decision.finding and not decision.sentences:
            decision = dataclasses.replace(decision, sentences=_other_lines(decision.finding))
        phases = " and ".join(dict.fromkeys(outline.graph.phase for outline, _ in self._audits))
        scope = [f"Judged {self._moment}{f', {phases}' if phases else ''}."] * self._is_alone
        scope += [] if self.has_compared_python else [_AGAINST_THE_GRAPHS]
        undisturbed = min(self.undisturbed, key=[False, None, True].index, default=None)
        scope += [explain.undisturbed(undisturbed)] if undisturbed is not None else []
        report = report_on(decision, [audit for _, audit in self._audits], scope, self.warnings)
        report = dataclasses.replace(
            with_evidence(report, about={"Model": self._moment.function, **self.about}),
            undisturbed=undisturbed,
            unchecked=(*(Unchecked(*each) for each in self.unchecked.items()), *report.unchecked),
            culprit=report.culprit and dataclasses.replace(report.culprit, call=call, rank=rank),
            error=max(self.errors, default=None),
        )
        return with_evidence(report, save_repro=self.first_fault.save_repro)


class _Guarded(Observer, Tap):
    """An observer that stops at its first failure, and lets the graph run on."""

    def __init__(self, observer: Observer, judging: Judging) -> None:
        self._observer, self._judging = observer, judging
        self._tap = Tap()

    def _take(self) -> Tap:
        tap, self._tap = self._tap, Tap()
        return tap

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        with self._judging.guarded():
            self._tap = self._observer.enter(graph, inputs)
        return self

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        with self._judging.guarded():
            (tap := self._take()).step(kernel, values, seconds)
            self._tap = tap

    def leave(self, outputs: Mapping[str, Value]) -> None:
        with self._judging.guarded():
            self._take().leave(outputs)


def _other_lines(finding: Finding) -> list[str]:
    """A live run compiles no probes, so any line of a fused kernel may be the wrong one."""
    own = dict.fromkeys(str(line) for op in finding.suspects for line in op.lines[:1])
    if len(own) <= _LINES_IN_EXCERPT:
        return []
    places = listing(list(own), most=_MOST_LINES)
    return [f"The suspects are {places}."]
