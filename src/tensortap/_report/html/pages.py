"""What each kind of page says."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tensortap._core.text import listing, printable
from tensortap._report import advice, text
from tensortap._report.about import About, libraries, versions
from tensortap._report.content import Loss, ReportContent, Workaround, evidence_of
from tensortap._report.html.distances import Chart, chart_of
from tensortap._report.html.excerpts import SourceExcerpt, listings
from tensortap._report.html.rows import Encoder, made_by
from tensortap._report.summary import Period, Summary
from tensortap._report.trace import TraceRow, TraceTable, sentences

_Tone: TypeAlias = Literal["good", "bad", "unsure", "plain"]
_TONES: dict[str, _Tone] = {"match": "good", "benign": "good", "inconclusive": "unsure"}


@dataclass(frozen=True)
class Page:
    word: str
    tone: _Tone
    place: str
    findings: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    listings: tuple[tuple[SourceExcerpt, ...], ...] = ()  # side by side
    losses: tuple[Loss, ...] = ()
    workaround: Workaround | None = None
    remarks: dict[str, list[str]] = field(default_factory=dict)  # under their headings
    about: About = field(default_factory=dict)
    caption: tuple[str, ...] = ()
    distances: Chart | None = None
    next_step: str | None = None
    data: dict[str, Any] = field(default_factory=dict)  # for the script


def of_report(report: ReportContent) -> Page:
    evidence = evidence_of(report)
    encoder, effects = Encoder(evidence.source), {x.node: x.effect for x in report.losses}
    for position, row in enumerate(evidence.rows):
        is_blamed = position == evidence.step and not (evidence.is_diff or row.counterpart)
        encoder.add_judged(row, report.culprit if is_blamed else None, effects)
    is_paired = any(row.counterpart for row in evidence.rows)
    kind = "diff" if evidence.is_diff else "compare" if is_paired else "check"
    not_kept = ("The table of the steps was not kept.",) * bool(report.coverage.checked)
    more = {
        "place": "".join(map(str, evidence.lines[:1])),
        "costliest": "".join(printable(x.node) for x in report.losses[:1]),
        "other": "other model" if evidence.models else "varied call",
    }
    return dataclasses.replace(
        _verdict(report),
        about=evidence.about if evidence.is_diff else _run_here(evidence.about),
        caption=evidence.caption if evidence.rows else not_kept,
        distances=chart_of(evidence.distances, getattr(report.culprit, "iteration", None)),
        data=encoder.data(kind, evidence.step) | more,
    )


def of_trace(trace: TraceTable, about: About) -> Page:
    encoder = Encoder(trace.source)
    for row in trace.rows:
        encoder.add_traced(row)
    return Page(
        "TRACE",
        "plain",
        trace.title,
        tuple(sentences(trace.rows)),
        remarks={"Notes": list(trace.notes)},
        about=_run_here(about),
        data=encoder.data("trace", None),
    )


def of_summary(summary: Summary) -> Page:
    trace, alarms = summary.trace, summary.alarms
    rows = list(zip(trace.rows, summary.histories, strict=True))
    page, focus = Page("RECORDING", "plain", trace.title, summary.facts), None
    blamed: Sequence[str] = ()
    if alarms:
        report = alarms[0].report
        page = _verdict(report)
        moment = f"This is the earliest finding: {alarms[0].moment}."
        page = dataclasses.replace(page, scope=(moment, *page.scope), caption=summary.facts)
        focus = _place_culprit(report, rows)
        blamed = report.culprit.values if report.culprit else ()
    encoder = Encoder(trace.source)
    for at, (row, history) in enumerate(rows):
        over_calls = history if len(summary.first_calls) > 1 else None
        encoder.add_traced(row, over_calls, blamed if at == focus else ())
    remarks = {
        "Damage": list(summary.damage),
        "Later findings": [str(alarm) for alarm in alarms[1:]],
        **page.remarks,
        "Notes": [*summary.cleared, *trace.notes],
    }
    about = {"Recording": trace.title, "Of": summary.title, "Versions": summary.versions}
    data = encoder.data("recording", focus) | {"calls": summary.first_calls}
    return dataclasses.replace(page, remarks=remarks, about=about, data=data)


def _run_here(about: About) -> About:
    return {**about, "Versions": versions(libraries())}


def _place_culprit(
    report: ReportContent, rows: list[tuple[TraceRow, dict[int, Period]]]
) -> int | None:
    """The position of the culprit's row. One that was fused away is given a row of its own."""
    culprit = report.culprit
    wanted = (evidence_of(report).step, culprit.phase if culprit else "forward")
    own = {
        at: row for at, (row, _) in enumerate(rows) if (row.step.index, row.step.phase) == wanted
    }
    for at, row in own.items():  # several functions may have a step of that number
        if culprit and (names := made_by(row.step, culprit.values)):
            if recorded := [
                at for at, x in own.items() if (x.step, x.name) == (row.step, names[0])
            ]:
                return recorded[0]
            rows.insert(at, (TraceRow(row.step, names[0], culprit.lines, culprit.module), {}))
            return at
    return next(iter(own), None)


def _verdict(report: ReportContent) -> Page:
    evidence = evidence_of(report)
    reasons: dict[str, list[str]] = {}
    for entry in report.unchecked:
        reasons.setdefault(entry.reason, []).append(entry.step)
    unchecked = [f"{listing(steps, len(steps))}: {why}." for why, steps in reasons.items()]
    return Page(
        evidence.headline or report.verdict.upper(),
        "unsure" if advice.is_large(report) else _TONES.get(report.verdict, "bad"),
        text.cause_and_place(report),
        evidence.findings,
        evidence.scope,
        listings(evidence),
        report.losses,
        report.workaround and advice.as_pasted(report.workaround, evidence),
        {"Warnings": list(report.warnings), "Unchecked": unchecked},
        next_step=advice.next_step(report),
    )
