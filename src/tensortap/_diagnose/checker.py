"""Checking one call after another, and the one report on them all."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Iterable

from tensortap._core import progress
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.subject import Call, Subject
from tensortap._core.text import counted, listing
from tensortap._diagnose.check import CallCheck
from tensortap._report import text
from tensortap._report.about import About
from tensortap._report.content import BEST_FIRST, Evidence, evidence_of, with_evidence
from tensortap._report.report import Report

_MOST_REMARKS = 12
_CUT_SHORT = "The search was cut short. This is what it had found by then."
_NO_CALL = "Nothing was compared, since no function under torch.compile was called."

# Each gets the report so far while a fault is probed, in case the process does not survive that.
listeners: list[Callable[[Report], None]] = []


class Checker:
    """The calls that were judged so far. It keeps only the report on the worst."""

    def __init__(self, budget: float) -> None:
        self.calls = 0  # that were judged
        self.seen = 0
        self.crash: Crash | None = None
        self.about: About = {}  # of the next call
        self._functions: dict[str | None, None] = {}
        self._budget = checked_budget(budget)
        self._worst: Report | None = None
        self._worst_title = ""
        self._error: float | None = None
        self._warnings: dict[str, None] = {}
        self._left_out: collections.Counter[str] = collections.Counter()

    @property
    def has_culprit(self) -> bool:
        return self._worst is not None and self._worst.culprit is not None

    def judge_calls(self, subject: Subject, later: Iterable[Call]) -> None:
        """The subject's example and then the others, up to the first fault."""
        self.judge(subject)
        for call in later:
            if self.has_culprit:
                return
            progress.announce(f"judging call {self.seen}")
            with progress.hidden():
                subject.turn_to(call)
                self.judge(subject)

    def judge(self, subject: Subject, function: str | None = None) -> None:
        """Judge the subject's example as the next call."""
        title = f"call {self.seen}, of {function}" if function else f"call {self.seen}"
        check = CallCheck(subject)
        self._functions[function] = None
        report, self.crash = check.report(), check.crash
        self.seen, self.calls = self.seen + 1, self.calls + 1
        if report.error is not None:
            self._error = max(self._error or 0.0, report.error)
        if report.culprit is None:
            self._keep(report, title)
            return
        with contextlib.closing(check.probed(self._budget)) as reports:
            told: list[str] = []
            for report in reports:
                cut_short = (*report.warnings, _CUT_SHORT)
                self._blame(dataclasses.replace(report, warnings=cut_short), title)
                for news in (x for x in _news(report) if x not in told):
                    told.append(news)
                    progress.tell(news)
                for listener in listeners:
                    listener(self.report())
        self._blame(check.report(), title)

    def leave_out(self, reason: str) -> None:
        """Count a call that cannot be judged. `reason` completes "..., since"."""
        self.seen += 1
        if reason not in self._left_out and len(self._left_out) >= _MOST_REMARKS:
            reason = "there were other causes, too many to list"
        self._left_out[reason] += 1

    def _keep(self, report: Report, title: str) -> None:
        if len(self._warnings) < _MOST_REMARKS:
            self._warnings.update(dict.fromkeys(report.warnings))
        if self._worst is None or rank(report) > rank(self._worst):
            self._worst, self._worst_title = with_evidence(report, about=self.about), title

    def _blame(self, report: Report, title: str) -> None:
        assert report.culprit is not None
        culprit = dataclasses.replace(report.culprit, call=self.seen - 1)
        report = with_evidence(dataclasses.replace(report, culprit=culprit), about=self.about)
        self._worst, self._worst_title = report, title

    def report(self) -> Report:
        gaps = [
            f"Not compared: {counted(count, 'call')}, since {reason}."
            for reason, count in self._left_out.items()
        ]
        report, warnings = self._worst, list(self._warnings)
        if report is None:
            nothing = Evidence(findings=tuple(gaps) or (_NO_CALL,))
            return with_evidence(Report("inconclusive"), nothing)
        evidence = evidence_of(report)
        findings, scope = evidence.findings, evidence.scope
        if report.culprit:
            warnings = gaps
            scope = (f"In {self._worst_title}.",) * (self._worst_title != "call 0") + scope
        elif self.calls == 1:
            scope = (f"Judged {self._worst_title}.",) * (self._worst_title != "call 0") + scope
        else:
            worst = f"; the worst is {self._worst_title}" if report.verdict != "match" else ""
            scope = (f"Judged {counted(self.calls, 'call')}{worst}.", *scope)
        if gaps and not report.culprit:
            findings = (*gaps, f"Of the others: {' '.join(findings)}")
            report = dataclasses.replace(report, verdict="inconclusive", cause=None)
        caption = [f"The steps below are those of {self._worst_title}."] * (self.calls > 1)
        if len(self._functions) > 1:
            caption.append(f"Calls of these were judged: {listing([*map(str, self._functions)])}.")
        return dataclasses.replace(
            with_evidence(report, findings=findings, scope=scope, caption=tuple(caption)),
            warnings=tuple(dict.fromkeys([*report.warnings, *warnings])),
            calls=self.calls,
            error=self._error,
        )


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
