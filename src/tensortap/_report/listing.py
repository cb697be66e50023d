"""Source code that a recording brings along, since the files that it names are not read."""

from __future__ import annotations

from tensortap._core.records import Line


class Listing:
    """Stands in for `source_text`."""

    def __init__(self) -> None:
        self.lines: dict[Line, str] = {}  # indented, where that was recorded

    def __call__(self, line: Line) -> str:
        return self.lines.get(line, "").strip()
