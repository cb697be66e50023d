"""The source code at the top of a page."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tensortap._core.records import Line
from tensortap._core.text import counted, listing
from tensortap._report import text
from tensortap._report.content import Evidence

_CONTEXT = 3  # lines on each side
_MOST_OPERATIONS = 8


@dataclass(frozen=True)
class SourceLine:
    number: int | None
    code: str
    mark: Literal["", "culprit", "related"] = ""


@dataclass(frozen=True)
class SourceExcerpt:
    heading: str
    lines: tuple[SourceLine, ...]


def listings(evidence: Evidence) -> tuple[tuple[SourceExcerpt, ...], ...]:
    """Those of one model, or of two that stand side by side."""
    if evidence.counterpart is None:
        found = [tuple(_excerpts(evidence, "B, " if evidence.is_diff else ""))]
    else:
        found = []
        for title, side in text.sides(evidence):
            first, *rest = _excerpts(side)
            found.append((dataclasses.replace(first, heading=title), *rest))
    return tuple(filter(None, found))


def _excerpts(evidence: Evidence, whose: str = "") -> Iterator[SourceExcerpt]:
    """The first line with its neighbours, and the other suspects on their own."""
    places = [line for line in evidence.foremost_lines() if evidence.source(line)]
    if not places:
        lines = [SourceLine(None, code, "culprit") for code in evidence.code[:_MOST_OPERATIONS]]
        if more := len(evidence.code) - len(lines):
            lines.append(SourceLine(None, f"# and {counted(more, 'more operation')}"))
        if lines:
            yield SourceExcerpt(f"{whose}operations" if whose else "Operations", tuple(lines))
        return
    first = places[0]
    numbers = range(max(first.line - _CONTEXT, 1), first.line + _CONTEXT + 1)
    near = [Line(first.file, number) for number in numbers]
    yield SourceExcerpt(f"{whose}{first}", tuple(_marked(near, evidence)))
    for line in places[1:]:
        if line not in near:
            shown = SourceLine(line.line, evidence.source(line), "related")
            yield SourceExcerpt(f"{whose}{line}", (shown,))
    if others := [str(line) for line in evidence.lines if line not in (*places, *near)]:
        yield SourceExcerpt(f"Also {listing(others)}", ())


def _marked(lines: list[Line], evidence: Evidence) -> Iterator[SourceLine]:
    texts = {x: text for x in lines if (text := evidence.indented(x)) is not None}
    block = "\n".join(text.rstrip().replace("\n", " ").expandtabs(4) for text in texts.values())
    codes = list(zip(texts, textwrap.dedent(block).split("\n"), strict=True))
    first = next(line for line in evidence.lines if line in lines)
    filled = [position for position, (line, code) in enumerate(codes) if code or line == first]
    for line, code in codes[filled[0] : filled[-1] + 1]:
        if line == first:
            yield SourceLine(line.line, code, "culprit")
        else:
            yield SourceLine(line.line, code, "related" if line in evidence.lines else "")
