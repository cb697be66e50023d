"""Checking the compiled calls of each test in a pytest suite."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Generator
from typing import Any

import pytest

from tensortap._core.progress import DEFAULT_BUDGET
from tensortap._core.text import counted
from tensortap._diagnose.checker import Checker
from tensortap._watch import api

_PROPERTY = "tensortap"  # of a test's report, which is how it gets here from a worker of xdist


class SuiteCheck:
    """The hooks of `pytest --tensortap`. The calls of a test's fixtures count as its own."""

    def __init__(self) -> None:
        self._checker = Checker(DEFAULT_BUDGET)
        self._attached = contextlib.ExitStack()
        self._verdicts: collections.Counter[str] = collections.Counter()
        self._calls = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        self._checker = Checker(DEFAULT_BUDGET)
        with self._attached:
            self._attached.enter_context(api.checking_process(self._checker, lambda: None))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if outcome.when == "setup" and outcome.passed:
            return outcome
        self._attached.close()
        if outcome.when == "teardown" or not self._checker.seen:
            return outcome
        report = self._checker.report()
        outcome.user_properties.append((_PROPERTY, f"{report.verdict} {report.calls}"))
        # A test that passes although the compiler raised has expected that.
        if outcome.passed and report.verdict in ("fault", "inconclusive"):
            outcome.outcome, outcome.longrepr = "failed", str(report)
        elif outcome.failed:
            outcome.sections.append(("tensortap", str(report)))
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for verdict, calls in (str(x).split() for k, x in report.user_properties if k == _PROPERTY):
            self._verdicts[verdict] += 1
            self._calls += int(calls)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._verdicts:
            summary = "nothing was judged, since no test called a function under torch.compile."
        else:
            tally = ", ".join(f"{n:,} {verdict}" for verdict, n in self._verdicts.most_common())
            tests = counted(self._verdicts.total(), "test")
            summary = f"judged {counted(self._calls, 'call')} in {tests}: {tally}."
        terminalreporter.write_line(f"tensortap: {summary}")
