"""The experiments that follow a fault: blame, narrowing and a workaround, within a budget."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from tensortap._core.errors import first_line
from tensortap._core.findings import Finding
from tensortap._core.progress import Budget, OutOfBudget
from tensortap._core.records import Line
from tensortap._core.results import Results
from tensortap._core.subject import Subject
from tensortap._diagnose import passes
from tensortap._diagnose.narrow import Failure, Narrowing, likeliest_first
from tensortap._report.content import Workaround

_MOST_TO_BLAME = 12  # a larger failing fragment says less than the step did


class Probing:
    """The experiments on one finding. What was learned stays when one fails or time runs out."""

    def __init__(
        self, subject: Subject, finding: Finding, is_right: Callable[[Results], bool]
    ) -> None:
        self.finding = finding
        self.failure: Failure | None = None
        self.workaround: Workaround | None = None
        self.warnings: list[str] = []
        self._subject = subject
        self._is_right = is_right

    def run(self, seconds: float) -> None:
        if seconds <= 0:
            self.warnings.append("With a budget of 0, the fault was not narrowed.")
            return
        budget = Budget(seconds)
        for activity, experiment in [
            ("naming the pass", self._blame),
            ("narrowing", self._narrow),
            ("looking for a workaround", self._work_around),
        ]:
            try:
                experiment(budget)
            except OutOfBudget:
                self.warnings.append(f"The budget of {seconds:g} s ran out while {activity}.")
                return
            except Exception as error:
                self.warnings.append(f"A probe failed while {activity}: {first_line(error)}")

    def _blame(self, budget: Budget) -> None:
        budget.spend_on("naming the pass")
        self.finding = self._subject.attributed(self.finding)
        self.finding = passes.blame(self.finding, self._subject.passes(self.finding), budget)

    def _narrow(self, budget: Budget) -> None:
        reason = ""
        for fragments in self._subject.fragments(self.finding):
            # A third of the time is held back for the workaround.
            search = Narrowing(fragments, Budget(budget.left * 2 / 3))
            try:
                search.run()
            except OutOfBudget:
                self.warnings.append("Narrowing stopped early to keep to the budget.")
                return
            finally:
                self._adopt(search.smallest)
            if self.failure:
                return
            if search.last_error:
                reason = f" A probe failed: {first_line(search.last_error)}"
        self.warnings.append(f"The fault did not show in any part of the model alone.{reason}")

    def _adopt(self, failure: Failure | None) -> None:
        self.failure = failure
        if failure is None or len(failure.operations) > max(
            _MOST_TO_BLAME, len(self.finding.suspects)
        ):
            return
        changes: dict[str, Any] = {}
        if all(op.internal for op in failure.operations):
            # These, like whole statements, say less than the finding, unless it lies elsewhere.
            found = {line for op in failure.operations for line in op.lines}
            blamed = [*self.finding.lines, *(x for op in self.finding.suspects for x in op.lines)]
            if not found or found.intersection(blamed):
                self._drop_cleared_lines(failure, blamed)
                return
            changes["lines"] = ()
        suspects = likeliest_first(failure.operations, failure.fragments.suspects)
        self.finding = dataclasses.replace(
            self.finding, suspects=suspects, mismatch=failure.wrong.mismatch, **changes
        )

    def _drop_cleared_lines(self, failure: Failure, blamed: Collection[Line]) -> None:
        """The fault shows without them, so the lines that it needs take their place."""
        needless = (op for op in failure.fragments.operations if op not in failure.operations)
        cleared = {line for op in needless for line in op.lines}
        cleared -= {line for op in failure.operations for line in op.lines}
        kept = [line for line in self.finding.lines if line not in cleared]
        needed = (line for op in reversed(failure.operations) for line in op.lines[:1])
        lines = [*kept, *(line for line in needed if line not in blamed)]
        self.finding = dataclasses.replace(
            self.finding, lines=tuple(lines[: len(self.finding.lines)])
        )

    def _work_around(self, budget: Budget) -> None:
        reason = ""
        for untried in self._subject.workarounds(self.finding):
            budget.spend_on(f"trying a workaround that gives up one {untried.scope}")
            try:
                results = untried.run()
            except Exception as error:
                reason = f" One could not run: {first_line(error)}"
                continue
            if self._is_right(results):
                self.workaround = Workaround(untried.scope, untried.text, verified=True)
                return
        self.warnings.append(f"No workaround that was tried made the results right.{reason}")
