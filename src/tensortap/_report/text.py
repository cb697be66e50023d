"""The report as text, to be read in five seconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from rich.text import Text

from tensortap._core.text import listing, printable
from tensortap._report.content import ReportContent, evidence_of

_COLOURS = {"match": "green", "benign": "green", "inconclusive": "yellow"}
_MOST_LINES = 3
_MOST_OPERATIONS = 6
_MOST_REMARKS = 5
_WIDEST_CODE = 110


def render(report: ReportContent) -> Text:
    """Styled text. Nothing that comes from the model is read as markup or as an escape code."""
    evidence = evidence_of(report)
    lines = [_headline(report), *excerpt(report)]
    lines.extend(Text(printable(sentence)) for sentence in evidence.findings)
    if evidence.scope:
        lines.append(Text(printable(" ".join(evidence.scope)), "dim"))
    if workaround := report.workaround:
        state = "verified" if workaround.verified else "not verified"
        lines.append(Text.assemble(("Workaround", "bold"), f" ({state}):"))
        lines.extend(Text(f"    {printable(line)}") for line in workaround.text.splitlines())
    lines.extend(_remarks("Unchecked", _unchecked(report)))
    lines.extend(_remarks("Warning", list(report.warnings)))
    return Text("\n").join(lines)


def place(report: ReportContent) -> str:
    """The line and module that a report is about, as in `model.py:37, in encoder.pool`."""
    evidence = evidence_of(report)
    parts = [str(line) for line in evidence.lines[:1]]
    if not parts and report.culprit:
        parts.append(listing(report.culprit.values))
    if evidence.module:
        parts.append(f"in {evidence.module}")
    return ", ".join(filter(None, parts))


def _headline(report: ReportContent) -> Text:
    word = evidence_of(report).headline or report.verdict.upper()
    where = place(report)
    if report.cause:
        at = "at " if evidence_of(report).lines else ""
        where = f"{report.cause}, {at}{where}" if where else report.cause
    style = f"bold {_COLOURS.get(report.verdict, 'red')}"
    return Text.assemble((word, style), f"  {printable(where)}" if where else "")


def excerpt(report: ReportContent) -> Iterator[Text]:
    evidence = evidence_of(report)
    readable = [line for line in evidence.lines[:_MOST_LINES] if evidence.source(line)]
    labels = [str(x.line) if x.file == evidence.lines[0].file else str(x) for x in readable]
    width = max(map(len, labels), default=0)
    for position, (label, line) in enumerate(zip(labels, readable, strict=True)):
        code = (_clipped(evidence.source(line)), "" if position else "bold")
        yield Text.assemble((f"    {printable(label):>{width}} |  ", "dim"), code)
    if not readable:
        yield from (Text(f"    {_clipped(code)}") for code in evidence.code[:_MOST_OPERATIONS])


def _clipped(code: str) -> str:
    return printable(code if len(code) <= _WIDEST_CODE else code[: _WIDEST_CODE - 3] + "...")


def _unchecked(report: ReportContent) -> list[str]:
    by_reason = defaultdict(list)
    for entry in report.unchecked:
        by_reason[entry.reason].append(entry.step)
    return [f"{listing(steps, most=3)}: {reason}." for reason, steps in by_reason.items()]


def _remarks(label: str, remarks: list[str]) -> Iterator[Text]:
    if len(remarks) > _MOST_REMARKS + 1:
        more = f"{len(remarks) - _MOST_REMARKS} more are in the JSON and HTML reports."
        remarks = [*remarks[:_MOST_REMARKS], more]
    for remark in remarks:
        yield Text.assemble((f"{label}: ", "yellow"), printable(remark))
