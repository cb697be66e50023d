"""One call of a compiled function, with the backward pass that belongs to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensortap._core.observer import Observer, Together
from tensortap._core.outline import Moment
from tensortap._core.records import Phase, Value
from tensortap._report.report import Report
from tensortap._watch import alarm
from tensortap._watch.execution import Execution
from tensortap._watch.judging import JudgedKernels, Judging
from tensortap._watch.search import Search


class WatchedCall:
    """One call under a watch. It holds no value, since its backward pass may never run."""

    def __init__(
        self,
        moment: Moment,
        observers: Sequence[Observer],
        search: Search | None,
        judging: Judging | None,
    ) -> None:
        self.moment = moment
        self.steps = 0
        self.search = search
        self.judging = judging
        self.report: Report | None = None  # the last one that was published
        self.is_suspect = False  # a graph has given something non-finite
        self._observers = observers

    def run(self, execution: Execution, steps: JudgedKernels | None, may_overflow: bool) -> bool:
        """Run a graph, judging its kernels into `steps`, and say whether a result is suspect.

        With `may_overflow`, its numbers are scaled gradients that the program checks itself.
        """
        outline, first_step = execution.outline, self.steps
        self.steps += len(outline.graph.kernels)
        search, judging = None if may_overflow else self.search, self.judging
        live = search.tracer(outline, first_step) if search and not outline.repeatable else None
        auditor = judging.observer(execution, steps) if judging and steps else None
        observers = [*filter(None, [live, auditor]), *self._observers]
        is_forward = outline.graph.phase == "forward"
        if search:
            execution.keep_inputs()
        elif judging and steps and is_forward:
            with judging.guarded():
                execution.keep_inputs()
        results = execution.run(_as_one(observers))
        if judging and steps:
            steps.rerun = execution.rerun if is_forward else None
        is_suspect = search is not None and search.examine(execution, results, first_step, live)
        self.is_suspect |= is_suspect
        return is_suspect

    def continue_from(self, other: WatchedCall) -> None:
        """This call's backward pass gets its gradients from that of `other`."""
        if self.search and other.search:
            self.search.continue_from(other.search)

    def alarm_for(self, results: Mapping[str, Value], phase: Phase) -> Report | None:
        """The report on results of this call, if one of them is not finite and should be."""
        if self.search is None:
            return None
        changed = {name: value() for name, value in self.search.mutated.items()}
        found = self.search.first_alarm({**results, **changed}, phase)
        return alarm.report_on(*found) if found else None


def _as_one(observers: Sequence[Observer]) -> Observer | None:
    return Together(*observers) if len(observers) > 1 else next(iter(observers), None)
