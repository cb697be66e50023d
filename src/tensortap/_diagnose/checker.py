"""Checking one call after another, and the one report on them all."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Sequence

from tensortap._core import progress
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, Unrepeatable
from tensortap._core.subject import Call, Subject
from tensortap._core.text import counted, listing
from tensortap._diagnose.check import CallCheck
from tensortap._diagnose.reporting import report_on
from tensortap._diagnose.verdict import Decision
from tensortap._report import text
from tensortap._report.about import About
from tensortap._report.content import BEST_FIRST, Unchecked, evidence_of, with_evidence
from tensortap._report.report import Report

_MOST_REMARKS = 12
_CUT_SHORT = "The search was cut short. This is what it had found by then."
_NO_CALL = "Nothing was compared, since no function under torch.compile was called."

# Each gets the report so far while a fault is probed, in case the process does not survive that.
listeners: list[Callable[[Report], None]] = []


class Checker:
    """The calls that were judged so far. It keeps only the report on the worst."""

    def __init__(self, budget: float) -> None:
        self.calls = 0
        self.crash: Crash | None = None
        self.about: About = {}  # of the next call
        self._functions: dict[str | None, None] = {}
        self._budget = checked_budget(budget)
        self._worst: Report | None = None
        self._worst_title = ""
        self._is_over = False  # the model cannot be run
        self._error: float | None = None
        self._warnings: dict[str, None] = {}
        # What went unchecked and is not a step, with the number of such calls and the last.
        self._unchecked: dict[Unchecked, tuple[int, int]] = {}

    @property
    def is_empty(self) -> bool:
        return self._worst is None

    @property
    def has_culprit(self) -> bool:
        return self._worst is not None and self._worst.culprit is not None

    def judge_calls(self, subject: Subject, calls: Sequence[Call]) -> None:
        """Judge up to the first fault. The first of `calls` is the subject's example."""
        self.judge(subject)
        # None is read after a fault, since a damaged one would cost the report.
        for at in range(1, len(calls)):
            if self.has_culprit or self._is_over:
                return
            progress.announce(f"judging call {self.calls}")
            with progress.hidden():
                subject.turn_to(calls[at])
                self.judge(subject)

    def judge(self, subject: Subject) -> None:
        """Judge the subject's example as the next call."""
        try:
            check, call = CallCheck(subject), self.calls
        except Unrepeatable as error:
            self.take(report_on(Decision([str(error)])), self.calls, None)
            self._is_over = True
            return
        self.crash = check.crash
        self.take(check.report(), call, None)
        if self.has_culprit:
            self.blame(self._probed(check, call, None), call, None)

    def take(self, report: Report, call: int, function: str | None, is_new: bool = True) -> None:
        """The report on a call. Unless it `is_new`, it adds the backward pass to an earlier one."""
        self.calls += is_new
        self._functions[function] = None
        if report.error is not None:
            self._error = max(self._error or 0.0, report.error)
        if self.has_culprit:
            return
        steps = report.coverage.steps - report.coverage.checked
        for entry in report.unchecked[: len(report.unchecked) - steps]:
            count, last = self._unchecked.get(entry, (0, -1))
            self._unchecked[entry] = count + (call != last), call
        self.about = evidence_of(report).about or self.about
        if report.culprit:
            self.blame(report, call, function)
            return
        for warning in report.warnings:
            self.warn(warning)
        title = _title(call, function)
        is_worse = self._worst is None or rank(report) > rank(self._worst)
        if is_worse or (title == self._worst_title and not is_new):
            self._worst, self._worst_title = with_evidence(report, about=self.about), title

    def warn(self, text: str) -> None:
        if len(self._warnings) < _MOST_REMARKS:
            self._warnings[text] = None

    def narrow(self, subject: Subject, call: int, function: str | None) -> Report:
        """The report on a subject that stands for a call which was found wrong as it ran."""
        report = (check := CallCheck(subject)).report()
        return self._probed(check, call, function) if report.culprit else report

    def _probed(self, check: CallCheck, call: int, function: str | None) -> Report:
        with contextlib.closing(check.probed(self._budget)) as reports:
            told: list[str] = []
            for report in reports:
                cut_short = (*report.warnings, _CUT_SHORT)
                self.blame(dataclasses.replace(report, warnings=cut_short), call, function)
                for news in (x for x in _news(report) if x not in told):
                    told.append(news)
                    progress.tell(news)
                for listener in listeners:
                    listener(self.report())
        return check.report()

    def blame(self, report: Report, call: int, function: str | None) -> None:
        assert report.culprit is not None
        culprit = dataclasses.replace(report.culprit, call=call)
        report = with_evidence(dataclasses.replace(report, culprit=culprit), about=self.about)
        self._worst, self._worst_title = report, _title(call, function)

    def report(self) -> Report:
        report, warnings = self._worst, list(self._warnings)
        if report is None:
            return dataclasses.replace(report_on(Decision([_NO_CALL]), warnings=warnings), calls=0)
        scope, unchecked = evidence_of(report).scope, report.unchecked
        if report.culprit:
            warnings = []
            scope = (f"In {self._worst_title}.",) * (self._worst_title != "call 0") + scope
        elif self.calls == 1:
            scope = (f"Judged {self._worst_title}.",) * (self._worst_title != "call 0") + scope
        else:
            worst = f"; the worst is {self._worst_title}" if report.verdict != "match" else ""
            scope = (f"Judged {counted(self.calls, 'call')}{worst}.", *scope)
            counts = ((x, count) for x, (count, _) in self._unchecked.items())
            told = (Unchecked(f"{x.step}, in {counted(n, 'call')}", x.reason) for x, n in counts)
            unchecked = (*told, *(x for x in unchecked if x not in self._unchecked))
        caption = [f"The steps below are those of {self._worst_title}."] * (self.calls > 1)
        if len(self._functions) > 1:
            caption.append(f"Calls of these were judged: {listing([*map(str, self._functions)])}.")
        return dataclasses.replace(
            with_evidence(report, scope=scope, caption=tuple(caption)),
            unchecked=unchecked,
            warnings=tuple(dict.fromkeys([*report.warnings, *warnings])),
            calls=self.calls,
            error=self._error,
        )


def _title(call: int, function: str | None) -> str:
    return f"call {call}, of {function}" if function else f"call {call}"


def checked_budget(budget: object) -> float:
    if not isinstance(budget, numbers.Real) or not float(budget) >= 0:
        raise Error(f"budget must be a number of seconds, 0 or more, not {budget!r}.")
    return float(budget)


def rank(report: Report) -> tuple[int, float]:
    return BEST_FIRST.index(report.verdict), report.error or 0.0


def _news(report: Report) -> list[str]:
    """What a user can act on while the search goes on."""
    headline = f"so far: {report.verdict} {text.place(report)}".rstrip()
    news = ["\n".join([headline, *map(str, text.excerpt(report))])]
    if report.workaround:
        lines = report.workaround.text.splitlines()
        shown = lines if len(lines) <= 5 else ["(it is long, and comes with the report)"]
        news.append("\n    ".join(["so far: a verified workaround", *shown]))
    return news
