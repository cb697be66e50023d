"""The first bad call of a watch, which is narrowed only when someone asks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

from tensortap._core import errors, progress
from tensortap._core.errors import Error
from tensortap._core.subject import Subject
from tensortap._diagnose.checker import Checker
from tensortap._report.content import evidence_of, with_evidence
from tensortap._report.report import Report

OpenSubject: TypeAlias = Callable[[], AbstractContextManager[Subject]]

_ADVICE = "`tensortap check SCRIPT` judges the call as the script makes it."
_ON_THE_GRAPH = "Everything was tried on the captured graph, with the inputs of the first bad call."


class FirstFault:
    """One call at most, since it holds a copy of the weights."""

    def __init__(self) -> None:
        self.is_taken = False
        self.why_not = "it does not show in a model of its own"
        self._python: OpenSubject | None = None
        self._graph: OpenSubject | None = None

    def keep(self, python: OpenSubject | None, graph: Callable[[], OpenSubject] | None) -> None:
        """The call as a model, which is good until the program goes on, and its bad graph."""
        if not self.is_taken:
            self.is_taken, self._python = True, python
            try:
                self._graph = graph() if graph else None
            except Exception as error:  # the program must go on, also without memory for a copy
                self.why_not = f"keeping it failed with {errors.described(error)}"

    def narrowed(self, checker: Checker, call: int, function: str | None) -> Report | None:
        """What probing finds in the first of the two that shows a fault when compiled again."""
        python, graph, self._python, self._graph = self._python, self._graph, None, None
        for opened in filter(None, [python, graph]):
            try:
                with opened() as subject:
                    report = checker.narrow(subject, call, function)
            except Exception as error:
                self.why_not = f"compiling it again failed with {errors.described(error)}"
                continue
            if report.culprit:
                scope = (*evidence_of(report).scope, *[_ON_THE_GRAPH] * (opened is graph))
                return with_evidence(report, scope=scope)
            self.why_not = f"it shows no fault when it is compiled again ({report.verdict})"
        return None

    @functools.cached_property
    def _outcome(self) -> Report | None:
        with progress.shown_on_terminal():
            return self.narrowed(Checker(progress.DEFAULT_BUDGET), 0, None)

    @property
    def report(self) -> Report:
        """With the line, the workaround and the reproducer that probing finds."""
        if self._outcome is None:
            raise Error(f"The bad call was not narrowed, since {self.why_not}. {_ADVICE}")
        return self._outcome

    def save_repro(self, path: Path) -> None:
        self.report.save_repro(path)
