"""The classes and functions around the lines that ran.

They let `diff` name an edit of a line that runs no operation, as in a constructor. The rest of a
script is left out, since it has nothing to do with the model and may hold secrets.
"""

from __future__ import annotations

import ast
import linecache
import warnings

from tensortap._core.lines import is_users
from tensortap._core.records import Line
from tensortap._recording.layout import DefinitionRecord


class Definitions:
    def __init__(self) -> None:
        self._left: dict[str, list[range]] = {}

    def take_around(self, line: Line) -> DefinitionRecord | None:
        """The top-level definition that holds a line of the user's. Each is given out once."""
        if line.file not in self._left:
            self._left[line.file] = _spans(line.file) if is_users(line.file) else []
        span = next((span for span in self._left[line.file] if line.line in span), None)
        if span is None:
            return None
        self._left[line.file].remove(span)
        texts = tuple(linecache.getline(line.file, number).rstrip() for number in span)
        return DefinitionRecord(Line(line.file, span.start), texts)


def _spans(file: str) -> list[range]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them on importing the file
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):  # as in a notebook's cell
        return []
    return [
        range(node.lineno, (node.end_lineno or node.lineno) + 1)
        for node in tree.body
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
    ]
