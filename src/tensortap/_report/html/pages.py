"""What each kind of page says."""

from __future__ import annotations

import dataclasses
import linecache
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tensortap._core.lines import Listing
from tensortap._core.records import Line
from tensortap._core.text import listing
from tensortap._report import text
from tensortap._report.content import (
    Evidence,
    Loss,
    ReportContent,
    Workaround,
    evidence_of,
)
from tensortap._report.html.rows import Encoder
from tensortap._report.summary import Summary
from tensortap._report.trace import TraceTable, sentences

_Tone: TypeAlias = Literal["good", "bad", "unsure", "plain"]
_TONES: dict[str, _Tone] = {"match": "good", "benign": "good", "inconclusive": "unsure"}
_CONTEXT = 3  # lines on each side
_MOST_PLACES = 3
_MOST_OPERATIONS = 8


@dataclass(frozen=True)
class SourceLine:
    number: int | None
    code: str
    mark: Literal["", "culprit", "related"] = ""


@dataclass(frozen=True)
class Excerpt:
    heading: str
    lines: tuple[SourceLine, ...]


@dataclass(frozen=True)
class Page:
    word: str
    tone: _Tone
    place: str
    findings: tuple[str, ...] = ()
    scope: tuple[str, ...] = ()
    listings: tuple[tuple[Excerpt, ...], ...] = ()  # side by side
    losses: tuple[Loss, ...] = ()
    workaround: Workaround | None = None
    remarks: dict[str, list[str]] = field(default_factory=dict)  # under their headings
    data: dict[str, Any] = field(default_factory=dict)  # for the script


def of_report(report: ReportContent) -> Page:
    evidence = evidence_of(report)
    encoder = Encoder(evidence.source)
    for position, row in enumerate(evidence.rows):
        is_blamed = position == evidence.step and not (evidence.recordings or row.counterpart)
        encoder.add_judged(row, report.culprit if is_blamed else None)
    is_paired = any(row.counterpart for row in evidence.rows)
    kind = "diff" if evidence.recordings else "compare" if is_paired else "check"
    return dataclasses.replace(_verdict(report), data=_data(kind, encoder, evidence.step))


def of_trace(trace: TraceTable) -> Page:
    encoder = Encoder(trace.source)
    for row in trace.rows:
        encoder.add_traced(row)
    return Page(
        "TRACE",
        "plain",
        trace.title,
        tuple(sentences(trace.rows)),
        remarks={"Notes": list(trace.notes)},
        data=_data("trace", encoder, None),
    )


def of_summary(summary: Summary) -> Page:
    trace, alarms = summary.trace, summary.alarms
    encoder = Encoder(trace.source)
    several_calls = len(summary.first_calls) > 1
    for row, history in zip(trace.rows, summary.histories, strict=True):
        encoder.add_traced(row, history if several_calls else None)
    page = Page("RECORDING", "plain", trace.title, summary.facts[:-1], summary.facts[-1:])
    focus = None
    if alarms:
        page = _verdict(alarms[0].report)
        moment = f"This is the earliest finding in {trace.title}: {alarms[0].moment}."
        page = dataclasses.replace(page, findings=(*page.findings, moment), scope=summary.facts)
        focus = _row_of(alarms[0].report, trace)
    remarks = {
        "Damage": list(summary.damage),
        "Later findings": [str(alarm) for alarm in alarms[1:]],
        **page.remarks,
        "Notes": [*summary.cleared, *trace.notes],
    }
    data = _data("trace", encoder, focus) | {"calls": summary.first_calls}
    return dataclasses.replace(page, remarks=remarks, data=data)


def _data(kind: str, encoder: Encoder, focus: int | None) -> dict[str, Any]:
    return {"kind": kind, "rows": encoder.rows, "lines": encoder.lines, "focus": focus}


def _row_of(report: ReportContent, trace: TraceTable) -> int | None:
    phase = report.culprit.phase if report.culprit else "forward"
    steps = ((at, row.step) for at, row in enumerate(trace.rows))
    wanted = (evidence_of(report).step, phase)
    return next((at for at, step in steps if (step.index, step.phase) == wanted), None)


def _verdict(report: ReportContent) -> Page:
    evidence = evidence_of(report)
    recordings = [f"{x} is {path}." for x, path in zip("AB", evidence.recordings, strict=False)]
    if evidence.models:
        recordings = ["The reference is {}, and the other model is {}.".format(*evidence.models)]
    reasons: dict[str, list[str]] = {}
    for entry in report.unchecked:
        reasons.setdefault(entry.reason, []).append(entry.step)
    unchecked = [f"{listing(steps)}: {why}." for why, steps in reasons.items()]
    return Page(
        evidence.headline or report.verdict.upper(),
        _TONES.get(report.verdict, "bad"),
        text.cause_and_place(report),
        evidence.findings,
        (*recordings, *evidence.scope),
        tuple(filter(None, _listings(evidence))),
        report.losses,
        report.workaround,
        {"Warnings": list(report.warnings), "Unchecked": unchecked},
    )


def _listings(evidence: Evidence) -> Iterator[tuple[Excerpt, ...]]:
    if evidence.counterpart is None:
        yield tuple(_excerpts(evidence))
        return
    for title, side in text.sides(evidence):
        first, *rest = _excerpts(side)
        yield (dataclasses.replace(first, heading=title), *rest)


def _excerpts(evidence: Evidence) -> Iterator[Excerpt]:
    """The first line with its neighbours, and the other suspects on their own."""
    places = [line for line in evidence.lines[:_MOST_PLACES] if evidence.source(line)]
    if not places:
        operations = tuple(SourceLine(None, code, "culprit") for code in evidence.code)
        if operations:
            yield Excerpt("Operations", operations[:_MOST_OPERATIONS])
        return
    first = places[0]
    numbers = range(max(first.line - _CONTEXT, 1), first.line + _CONTEXT + 1)
    near = [Line(first.file, number) for number in numbers]
    yield Excerpt(str(first), tuple(_marked(near, evidence)))
    for line in places[1:]:
        if line not in near:
            yield Excerpt(str(line), (SourceLine(line.line, evidence.source(line), "related"),))


def _marked(lines: list[Line], evidence: Evidence) -> Iterator[SourceLine]:
    if isinstance(evidence.source, Listing):  # it may have only the lines that ran
        texts = {x: evidence.source.lines[x] for x in lines if x in evidence.source.lines}
    else:
        texts = {x: linecache.getline(x.file, x.line) for x in lines}
    block = "\n".join(text.rstrip().replace("\n", " ").expandtabs(4) for text in texts.values())
    codes = list(zip(texts, textwrap.dedent(block).split("\n"), strict=True))
    first = next(line for line in evidence.lines if line in lines)
    filled = [position for position, (line, code) in enumerate(codes) if code or line == first]
    for line, code in codes[filled[0] : filled[-1] + 1]:
        if line == first:
            yield SourceLine(line.line, code, "culprit")
        else:
            yield SourceLine(line.line, code, "related" if line in evidence.lines else "")
