"""Checking the compiled calls of each test in a pytest suite."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from tensortap._core.progress import DEFAULT_BUDGET
from tensortap._core.text import counted
from tensortap._diagnose.checker import Checker
from tensortap._report.content import BEST_FIRST, Verdict, evidence_of
from tensortap._report.report import Report
from tensortap._watch import api
from tensortap._watch.live_check import LiveCheck

# Of a test's report, which is how it gets here from a worker of xdist.
_ATTRIBUTE = "tensortap_verdict"


class SuiteCheck:
    """The hooks of `pytest --tensortap`. A call counts for the phase or subtest that made it."""

    def __init__(self) -> None:
        self._live: LiveCheck | None = None
        self._verdicts: dict[str, Verdict] = {}  # the worst of each test
        self._calls = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        with api.checking_process(Checker(DEFAULT_BUDGET), expects_errors=True) as self._live:
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if self._live is None or (checker := self._live.turn_to(Checker(DEFAULT_BUDGET))).is_empty:
            return outcome
        report = checker.report()
        setattr(outcome, _ATTRIBUTE, [report.verdict, report.calls])
        if outcome.failed:
            outcome.sections.append(("tensortap", str(report)))
        elif report.culprit or (report.verdict == "inconclusive" and _is_promoted(report)):
            outcome.outcome, outcome.longrepr = "failed", str(report)
            vars(outcome).pop("wasxfail", None)  # with which pytest would exit with 0
        return outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if judged := getattr(report, _ATTRIBUTE, None):
            verdicts = judged[0], self._verdicts.get(report.nodeid, judged[0])
            self._verdicts[report.nodeid] = max(verdicts, key=BEST_FIRST.index)
            self._calls += judged[1]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._verdicts:
            summary = "nothing was judged, since no test called a function under torch.compile."
        else:
            counts = collections.Counter(self._verdicts.values()).most_common()
            tally = ", ".join(f"{count:,} {verdict}" for verdict, count in counts)
            tests = counted(len(self._verdicts), "test")
            summary = f"judged {counted(self._calls, 'call')} in {tests}: {tally}."
        terminalreporter.write_line(f"tensortap: {summary}")


def _is_promoted(report: Report) -> bool:
    """Warn of an inconclusive report, and say whether a filter has made that an error."""
    text = " ".join(["tensortap is inconclusive.", *evidence_of(report).findings])
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:
        return True
    return False
