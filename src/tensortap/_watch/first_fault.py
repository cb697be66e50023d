"""The first bad call of a watch, which is narrowed only when someone asks."""

from __future__ import annotations

import functools
from pathlib import Path

from tensortap._core import progress
from tensortap._core.errors import Error, first_line
from tensortap._core.progress import DEFAULT_BUDGET
from tensortap._diagnose.checker import Checker
from tensortap._report.content import evidence_of, with_evidence
from tensortap._report.report import Report
from tensortap._watch.execution import Execution, OpenSubject

_ADVICE = "`tensortap check SCRIPT` judges the call as the script makes it."
_ON_THE_GRAPH = "Everything was tried on the captured graph, with the inputs of the first bad call."


class FirstFault:
    """One call at most, since it holds a copy of the weights."""

    def __init__(self) -> None:
        self.is_taken = False
        self._open: OpenSubject | None = None
        self._why_not = ""

    def keep(self, execution: Execution) -> None:
        if not self.is_taken:
            self.is_taken = True
            try:
                self._open = execution.keep_call()
            except Exception as error:  # the program must go on, also without memory for a copy
                self._why_not = first_line(error)

    @functools.cached_property
    def report(self) -> Report:
        """With the line, the workaround and the reproducer that probing finds."""
        if self._open is None:
            raise Error(f"The bad call could not be kept, since {self._why_not}. {_ADVICE}")
        checker = Checker(DEFAULT_BUDGET)
        with progress.shown_on_terminal(), self._open() as subject:
            checker.judge(subject)
        report = checker.report()
        if report.verdict != "fault":
            found = f"Compiled again on its own, the bad graph shows no fault ({report.verdict})"
            raise Error(f"{found}. {_ADVICE}")
        return with_evidence(report, scope=(*evidence_of(report).scope, _ON_THE_GRAPH))

    def save_repro(self, path: Path) -> None:
        self.report.save_repro(path)
