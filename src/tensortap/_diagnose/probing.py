"""The experiments that follow a fault: narrowing, a workaround and the pass, within a budget."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tensortap._core import devices, errors
from tensortap._core.crashes import Crash, native
from tensortap._core.errors import Error
from tensortap._core.experiments import Failure, Fragments, Scope, UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation
from tensortap._core.progress import Budget, OutOfBudget
from tensortap._core.records import Line
from tensortap._core.results import Results
from tensortap._core.subject import Subject
from tensortap._diagnose import passes
from tensortap._diagnose.narrow import Narrowing, likeliest_first, origin_first
from tensortap._report.content import Workaround

# Tells whether some results are right. It may check the subject that gave them, if there is one.
IsRight = Callable[[Results, Callable[[], Subject] | None], bool]

_MOST_TO_BLAME = 12  # a larger failing fragment says less than the step did
_MOST_CHANGES = 6


class _DeviceFailed(BaseException):
    """Not an Exception, so that it passes for no failed probe."""


class _Budget(Budget):
    def spend_on(self, activity: str) -> None:
        """On a device that a kernel has brought down, every probe would crash alike."""
        try:
            devices.synchronize()
        except RuntimeError as error:
            raise _DeviceFailed(errors.first_line(error)) from error
        super().spend_on(activity)


class Probing:
    """The experiments on one finding. What was learned stays when one fails or time runs out."""

    def __init__(self, subject: Subject, finding: Finding, is_right: IsRight) -> None:
        self.finding = finding
        self.failure: Failure | None = None
        self.workaround: Workaround | None = None
        self.warnings: list[str] = []
        self._subject = subject
        self._is_right = is_right
        self._whole = finding  # as it shows in the whole model
        self._last_failure = ""
        self._error: Error | None = None  # of the last fragment that could not be probed
        self._search: tuple[Narrowing, Finding] | None = None  # with the finding before it
        self._is_ranked = self._has_parts = False
        self._tried: set[str] = set()
        self._unlikely: list[UntriedWorkaround] = []  # they did not cure the fragment
        self._is_cured_at: Callable[[Sequence[Line]], bool] = lambda lines: False

    def experiments(self, seconds: float) -> Iterator[None]:
        """Pauses before each. The whole model is compiled as seldom as can be."""
        if seconds <= 0:
            self.warnings.append("With a budget of 0, the fault was not narrowed.")
            return
        budget = _Budget(seconds)
        for activity, experiment in [
            ("locating the fault", self._place),
            ("narrowing", self._narrow),
            ("looking for a workaround", self._work_around),
            ("narrowing", self._thin_out),
            ("ranking the lines", self._rank),
            ("naming the pass", self._blame),
            ("looking for a narrower workaround", self._turn_pass_off),
        ]:
            yield
            try:
                experiment(budget)
            except OutOfBudget:
                self.warnings.append(f"The budget of {seconds:g} s ran out while {activity}.")
                return
            except _DeviceFailed as failed:
                self.warnings.append(f"The device ran nothing more while {activity}: {failed}")
                return
            except Exception as error:
                self.warnings.append(f"A probe failed while {activity}: {errors.reason(error)}")
        if self.workaround is None:
            self.warnings.append(
                f"No workaround that was tried made the results right.{self._last_failure}"
            )

    def _change(self, **changes: Any) -> None:
        """The line whose edit has cured the fault stays the first, until the lines are ranked."""
        self.finding = found = dataclasses.replace(self.finding, **changes)
        if self._is_ranked:
            return
        suspects = sorted(found.suspects, key=lambda op: not self._is_cured_at(op.lines))
        found = dataclasses.replace(found, suspects=tuple(suspects))
        cured = [line for line in found.all_lines if self._is_cured_at([line])][:1]
        if cured and cured[0] != found.all_lines[0]:
            found = dataclasses.replace(found, lines=(*cured, *found.lines))
        self.finding = found

    def _place(self, budget: Budget) -> None:
        budget.spend_on("locating the fault")
        self.finding = self._whole = self._subject.attributed(self.finding)
        with contextlib.suppress(Crash):  # then it does not need the earlier calls
            if (alone := self._subject.without_earlier_calls()) is not None:
                self._change(needs_earlier_calls=self._is_right(alone, None))
        if not self.finding.needs_earlier_calls:
            self._subject.forget_earlier_calls()
        if crash := self.finding.crash:
            budget.spend_on("finding the stage that crashes")
            self._change(stage=self._subject.stage_of(crash))

    def _blame(self, budget: Budget) -> None:
        if self.finding.cause:  # a pass that leads to the faulty kernel is not at fault
            return
        budget.spend_on("naming the pass")
        whole = dataclasses.replace(self._whole, stage=self.finding.stage)
        blamed = passes.blame(whole, self._subject.passes(whole, self.failure), budget)
        self._change(stage=blamed.stage, pass_name=blamed.pass_name, passes=blamed.passes)

    def _narrow(self, budget: Budget) -> None:
        try:
            # A third of the time is held back for the workaround.
            self._search_among(self._subject.fragments(self.finding), _Budget(budget.left * 2 / 3))
        except OutOfBudget:
            self.warnings.append("Narrowing stopped early to keep to the budget.")
            return
        if self.failure is None and self._has_parts:
            reason = f" A probe failed: {errors.reason(self._error)}" if self._error else ""
            self.warnings.append(f"The fault did not show in any part of the model alone.{reason}")

    def _search_among(self, programs: Iterable[Fragments], budget: Budget) -> None:
        """Up to the first that fails. A crash is followed into what its operations call."""
        for fragments in programs:
            search, self._has_parts = Narrowing(fragments, budget), True
            try:
                search.run()
            finally:
                self._error = search.last_error or self._error
                if search.smallest:
                    self._search = search, self.finding
                    self._adopt(search.smallest)
            if search.smallest:
                if self.finding.crash:
                    self._search_among(fragments.inside(search.smallest.operations), budget)
                return

    def _thin_out(self, budget: Budget) -> None:
        if self._search is None:
            return
        (search, before), was = self._search, self.failure
        try:
            search.thin_out(budget)
        finally:
            self._change(suspects=before.suspects, mismatch=before.mismatch, lines=before.lines)
            assert search.smallest is not None
            self._adopt(search.smallest)
        if search.smallest is not was:  # other lines may now come first
            self._try_narrower(budget)

    def _rank(self, budget: Budget) -> None:
        """To take out any line of a pattern cures it, so the first is found by changing them."""
        failure, suspects = self.failure, self.finding.suspects
        if failure is None or self._whole.cause or len({op.lines[:1] or op for op in suspects}) < 2:
            return
        fragments, operations = failure.fragments, failure.operations

        def holds(experiment: Callable[[], bool]) -> bool:
            budget.spend_on("ranking the lines")
            with contextlib.suppress(Error):  # the fragment does not run that way
                return experiment()
            return False

        def is_bystander(op: Operation) -> bool:
            return op in operations and holds(lambda: fragments.fails_with_another(op, operations))

        changes = (x for x in fragments.changes(operations) if x.operation in suspects)
        tried = itertools.islice(changes, _MOST_CHANGES)
        if cure := next((change for change in tried if holds(change.cures)), None):
            self._put_first(cure.operation, cure.text, budget)
            return
        first = next(itertools.filterfalse(is_bystander, suspects[:_MOST_CHANGES]), suspects[0])
        if first is not suspects[0]:
            self._put_first(first, None, budget)

    def _put_first(self, first: Operation, gone_if: str | None, budget: Budget) -> None:
        self._is_ranked = True
        others = (op for op in self.finding.suspects if op is not first)
        lines = (*first.lines[:1], *self.finding.lines)
        self._change(suspects=(first, *others), lines=lines, gone_if=gone_if)
        is_edit = self.workaround and self.workaround.scope == "operation"
        if is_edit and not self._is_cured_at(first.lines):
            edits = (x for x in self._subject.workarounds(self.finding) if x.replaces(first.lines))
            self._try(itertools.islice(edits, 1), budget)

    def _adopt(self, failure: Failure) -> None:
        self.failure = failure
        if self._whole.cause:  # it has told more than the operations could
            return
        # A crash has no step to fall back on.
        is_placed = self.finding.suspects or self.finding.lines or not self.finding.crash
        if is_placed and len(failure.operations) > max(_MOST_TO_BLAME, len(self.finding.suspects)):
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
        if self.finding.crash:
            suspects, changes["lines"] = origin_first(failure.operations), ()
        self._change(suspects=suspects, mismatch=failure.wrong.mismatch, **changes)

    def _drop_cleared_lines(self, failure: Failure, blamed: Sequence[Line]) -> None:
        """The fault shows without them, so the lines that it needs take their place."""
        needless = (op for op in failure.fragments.operations if op not in failure.operations)
        cleared = {line for op in needless for line in op.lines}
        cleared -= {line for op in failure.operations for line in op.lines}
        lines = [line for line in self.finding.lines if line not in cleared]
        # The statements of a caller say less than the line that it leads to.
        if any(set(op.lines) & set(blamed[:1]) for op in failure.fragments.operations):
            unblamed = (op for op in failure.operations if not set(op.lines) & set(blamed))
            lines += reversed([line for op in unblamed for line in op.lines[:1]])
        self._change(lines=tuple(lines[: len(self.finding.lines) or 1]))

    def _work_around(self, budget: Budget) -> None:
        self._try(self._subject.workarounds(self.finding), budget)

    def _turn_pass_off(self, budget: Budget) -> None:
        if self.finding.passes != self._whole.passes:
            untried = self._subject.workarounds(self.finding)
            self._try(itertools.takewhile(lambda x: x.scope == "pass", untried), budget)

    def _try_narrower(self, budget: Budget) -> None:
        scopes = typing.get_args(Scope)
        narrower = scopes[: scopes.index(self.workaround.scope)] if self.workaround else scopes
        untried = self._subject.workarounds(self.finding)
        self._try(itertools.takewhile(lambda x: x.scope in narrower, untried), budget)

    def _try(self, workarounds: Iterable[UntriedWorkaround], budget: Budget) -> None:
        """The fragment is far cheaper to compile. What fails on it waits for the narrow others."""
        for untried in (x for x in workarounds if x.text not in self._tried):
            while untried.scope == "backend" and self._unlikely:
                if self._cures(self._unlikely.pop(0), budget):
                    return
            self._tried.add(untried.text)
            if not self._may_cure(untried, budget):
                self._unlikely.append(untried)
            elif self._cures(untried, budget):
                return

    def _may_cure(self, untried: UntriedWorkaround, budget: Budget) -> bool:
        budget.spend_on("trying a workaround on the smallest part")
        try:
            return self.failure is None or untried.may_cure(self.failure)
        except Exception as error:  # which says nothing of the whole model
            self._last_failure = f" One could not run: {errors.reason(error)}"
            return True

    def _cures(self, untried: UntriedWorkaround, budget: Budget) -> bool:
        budget.spend_on(f"trying a workaround that gives up one {untried.scope}")
        try:
            results = native.run(untried.run)
        except Exception as error:
            self._last_failure = f" One could not run: {errors.reason(error)}"
            return False
        if is_cured := self._is_right(results, untried.subject):
            self.workaround = Workaround(untried.scope, untried.text, verified=True)
            self._is_cured_at = untried.replaces
            self._change(**{"stage": "codegen", "cause": untried.cause} if untried.cause else {})
        return is_cured
