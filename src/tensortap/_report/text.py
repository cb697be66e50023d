"""The report as text, to be read in five seconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from tensortap._core.text import listing, printable, printable_code
from tensortap._report import advice
from tensortap._report.content import Evidence, Loss, ReportContent, evidence_of

_COLOURS = {"match": "green", "benign": "green", "inconclusive": "yellow"}
_MOST_OPERATIONS = 6
_MOST_REMARKS = 5
_MOST_LOSSES = 6
_WIDEST_CODE = 110


def render(report: ReportContent) -> Text:
    """Styled text. Nothing that comes from the model is read as markup or as an escape code."""
    evidence = evidence_of(report)
    lines = [_headline(report), *excerpt(report)]
    lines.extend(Text(printable(sentence)) for sentence in evidence.findings)
    lines.extend(_losses(report.losses))
    if evidence.scope:
        lines.append(Text(printable(" ".join(evidence.scope)), "dim"))
    if workaround := report.workaround:
        state = "verified" if workaround.verified else "not verified"
        lines.append(Text.assemble(("Workaround", "bold"), f" ({state}):"))
        pasted = advice.as_pasted(workaround, evidence).text
        lines.extend(Text(printable_code(line), "cyan") for line in pasted.splitlines())
    lines.extend(_remarks("Unchecked", _unchecked(report)))
    lines.extend(_remarks("Warning", list(report.warnings)))
    if step := advice.next_step(report):
        lines.append(Text.assemble(("Next: ", "bold"), step))
    return Text("\n").join(lines)


def place(report: ReportContent) -> str:
    """The line and module that a report is about, as in `model.py:37, in encoder.pool`."""
    evidence = evidence_of(report)
    lines = evidence.lines or (evidence.counterpart.lines if evidence.counterpart else ())
    parts = [str(line) for line in lines[:1]]
    if not parts and report.culprit:
        # After the result of a part come the values inside it, which a converter has named.
        parts.append(listing(report.culprit.values[: 1 if evidence.models else None], most=8))
    if evidence.module:
        # The layers of a `Sequential` are numbered, and "in 1" would read as a count.
        parts.append(f"in {'module ' * evidence.module[0].isdigit()}{evidence.module}")
    return ", ".join(filter(None, parts))


def cause_and_place(report: ReportContent) -> str:
    at = "at " if report.cause and evidence_of(report).lines else ""
    large = f"with a large error of {report.error:.0%}" if advice.is_large(report) else ""
    return ", ".join(filter(None, [report.cause, large, at + place(report)]))


def _headline(report: ReportContent) -> Text:
    word, where = evidence_of(report).headline or report.verdict.upper(), cause_and_place(report)
    style = f"bold {'yellow' if advice.is_large(report) else _COLOURS.get(report.verdict, 'red')}"
    return Text.assemble((word, style), f"  {printable(where)}" if where else "")


def excerpt(report: ReportContent) -> Iterator[Text]:
    evidence = evidence_of(report)
    if evidence.counterpart is None:
        yield from _excerpt(evidence)
        return
    for title, side in sides(evidence):
        yield Text(f"  {printable(title)}", "dim")
        yield from _excerpt(side)


def sides(evidence: Evidence) -> Iterator[tuple[str, Evidence]]:
    """Each of two models that has code in the culprit's place, under a title."""
    assert evidence.counterpart is not None
    theirs = Evidence(lines=evidence.counterpart.lines, code=evidence.counterpart.code)
    titles = zip(("The reference", "The other model"), evidence.models, strict=True)
    for (role, name), side in zip(titles, (theirs, evidence), strict=True):
        if side.code:
            yield f"{role}, {side.lines[0] if side.lines else name}", side


def _losses(losses: Sequence[Loss]) -> Iterator[Text]:
    if losses:
        yield Text("The error with one node alone in lower precision:")
    for loss in losses[:_MOST_LOSSES]:
        yield Text.assemble((f"    {loss.effect:<9.2g}", "bold"), printable(loss.node))
    if more := losses[_MOST_LOSSES:]:
        yield Text(f"    and {len(more):,} more, up to {more[0].effect:.2g} each", "dim")


def _excerpt(evidence: Evidence) -> Iterator[Text]:
    readable = [line for line in evidence.foremost_lines() if evidence.source(line)]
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
