"""What was edited between the sources of two recordings, apart from comments and spacing."""

from __future__ import annotations

import difflib
import enum
import functools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tensortap._core.records import Line
from tensortap._recording.part import RankFolder

_Tokens: TypeAlias = tuple[str, ...]
# An attribute keeps its dot, so that `x.mean` is not taken for a variable that is called `mean`.
_TOKEN = re.compile(r"""#.*|"[^"]*"|'[^']*'|self\.\w+|\.?\w+|[=!<>]=|\S""")
_SIMILAR = 0.4
_REACH = 12  # how far a rewritten line may have shifted within an edited stretch
_LONGEST_TEXT = 400
_DEEPEST = 8


class Significance(enum.IntEnum):
    """How likely an edit is to change what is computed."""

    RENAMED = 0
    MOVED = 1
    REWRITTEN = 2


@dataclass(frozen=True)
class LineChange:
    """A line of source that differs between the two recordings."""

    a: Line | None  # None for a line that B adds
    b: Line | None
    weight: Significance


class _Row(NamedTuple):
    line: Line
    tokens: _Tokens
    inside: tuple[Line, ...]  # the lines that opened the brackets around it


class Revision:
    """The edits between two sources. `in_a` and `in_b` give the change for each line."""

    def __init__(self, a: RankFolder, b: RankFolder) -> None:
        old, new = _edited_files(a, b), _edited_files(b, a)
        self._bound_a, self._bound_b = _bound(old), _bound(new)
        self._any_name = self._bound_a | self._bound_b
        self._own_name = self._bound_a ^ self._bound_b
        forms_a, forms_b = ([_without(self._own_name, x) for x in rows] for rows in (old, new))
        self._counts_a, self._counts_b = Counter(forms_a), Counter(forms_b)
        self.in_a: dict[Line, LineChange] = {}
        self.in_b: dict[Line, LineChange] = {}
        for kind, i, j, k, m in difflib.SequenceMatcher(None, forms_a, forms_b).get_opcodes():
            same = kind == "equal"
            pairs = zip(old[i:j], new[k:m], strict=True) if same else self._pair(old[i:j], new[k:m])
            for former, row in pairs:
                self._note(former, row)

    def _pair(self, old: list[_Row], new: list[_Row]) -> Iterator[tuple[_Row | None, _Row | None]]:
        """Each new line with the old one that it is most like, if it is like any."""
        least = 0.0 if len(old) == len(new) == 1 else _SIMILAR
        scores = [
            (-self._likeness(old[i], row), abs(i - k), i, k)
            for k, row in enumerate(new)
            for i in range(max(k - _REACH, 0), min(k + _REACH, len(old)))
        ]
        free_old, free_new = dict(enumerate(old)), dict(enumerate(new))
        for score, _, i, k in sorted(scores):
            if -score >= least and i in free_old and k in free_new:
                yield free_old.pop(i), free_new.pop(k)
        yield from ((row, None) for row in free_old.values())
        yield from ((None, row) for row in free_new.values())

    def _likeness(self, old: _Row, new: _Row) -> float:
        forms = [(_without(x, old), _without(x, new)) for x in (self._own_name, self._any_name)]
        return sum(difflib.SequenceMatcher(None, x, y).ratio() for x, y in forms) / len(forms)

    def _note(self, old: _Row | None, new: _Row | None) -> None:
        if old and new and old.tokens == new.tokens:
            return
        change = LineChange(
            old.line if old else None, new.line if new else None, self._weigh(old, new)
        )
        for row, changes in [(old, self.in_a), (new, self.in_b)]:
            # A call that spans several lines is known by its first.
            opening = row.inside if row and change.weight > Significance.RENAMED else ()
            for line in (row.line, *opening) if row else ():
                if line not in changes or changes[line].weight < change.weight:
                    changes[line] = change

    def _weigh(self, old: _Row | None, new: _Row | None) -> Significance:
        if old is None or new is None:
            forms = [_without(self._own_name, row) for row in (old, new) if row]
            is_elsewhere = self._counts_a[forms[0]] == self._counts_b[forms[0]]
            return Significance.MOVED if is_elsewhere else Significance.REWRITTEN
        if _without(self._any_name, old) != _without(self._any_name, new):
            return Significance.REWRITTEN
        # Where both versions have both names, the line reads or sets something else now.
        swapped = any(
            x != y and x in self._bound_b and y in self._bound_a
            for x, y in zip(old.tokens, new.tokens, strict=True)
        )
        return Significance.MOVED if swapped else Significance.RENAMED


def _without(names: set[str], row: _Row) -> _Tokens:
    return tuple("" if token in names else token for token in row.tokens)


@functools.lru_cache(maxsize=4096)
def code_of(text: str) -> _Tokens:
    return tuple(x for x in _TOKEN.findall(text[:_LONGEST_TEXT]) if not x.startswith("#"))


def _edited_files(part: RankFolder, other: RankFolder) -> list[_Row]:
    """The code of the files that the other recording does not have as they are."""
    same = {record.digest for record in other.sources.values()}
    files = {line.file for line, record in part.sources.items() if record.digest not in same}
    lines = [line for line in part.source.lines if line.file in files]
    lines.sort(key=lambda line: (os.path.basename(line.file), line.file, line.line))
    rows: list[_Row] = []
    opened: list[Line] = []
    for line in lines:
        if Line(line.file, line.line - 1) not in part.source.lines:
            opened.clear()
        if tokens := code_of(part.source(line)):
            rows.append(_Row(line, tokens, tuple(opened[-_DEEPEST:])))
        for token in tokens:
            if token in "([{":
                opened.append(line)
            elif token in ")]}" and opened:
                opened.pop()
    return rows


def _bound(rows: list[_Row]) -> set[str]:
    """The names that this code defines, and so could be called anything."""
    names: set[str] = set()
    for _, tokens, inside in rows:
        end = {"def": ":", "class": "(", "for": "in"}.get(tokens[0], "=")
        head = tokens[: tokens.index(end)] if end in tokens else ()
        if end != "=" or not (inside or "(" in head):  # else it is a keyword argument
            names.update(head)
    words = {name for name in names if name.removeprefix("self.").isidentifier()}
    return words - {"def", "class", "for", "True", "False", "None"}
