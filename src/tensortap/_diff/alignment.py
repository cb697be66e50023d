"""Pairing the values of two recorded calls, although names, lines and fusion may have shifted."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from tensortap._core.records import anatomy_of
from tensortap._diff.difference import RecordedDifference, by_statistics
from tensortap._diff.flow import Flow
from tensortap._diff.revision import Significance
from tensortap._numerics.thresholds import margin_for

_Key: TypeAlias = Callable[[Flow, int], Hashable | None]
_COUNTERS = re.compile(r"[_@][0-9]+")
_MOST_CANDIDATES = 32


@dataclass(frozen=True)
class AlignedPair:
    """Two recorded values that stand for each other, by their positions in A and in B."""

    a: int
    b: int
    # "code": the same line or name computes both. "content": they merely look alike.
    # "end": each is where its run ends.
    by: Literal["code", "content", "end"]


def align(a: Flow, b: Flow) -> list[AlignedPair]:
    """The pairs in B's order. A value is in at most one, except as the end of its run."""
    aligner = _Aligner(a, b)
    if not (a.revised or b.revised):
        aligner.by_key(_name_and_line)
    for key in (_line_in_module, _line, _renamed_line, _name_and_operation):
        aligner.by_key(key)
    aligner.by_content()
    aligner.by_key(_name_alone)
    if a.is_whole and b.is_whole:
        aligner.by_end()
    return sorted(aligner.pairs, key=lambda pair: (pair.b, pair.by == "end"))


def looks_alike(found: RecordedDifference) -> bool:
    return found.error <= 4 * margin_for(found.roundoff) * found.roundoff


def may_be_result(flow: Flow, end: int) -> bool:
    """Whether an unpaired end matters, and is not just a buffer that one compile keeps."""
    if end == len(flow.events) - 1:
        return True
    if flow.text(end) is None:  # an input that nothing reads does not
        return bool(anatomy_of(flow.events[end].step).reads) and not flow.part.sources
    return bool(flow.changes([end]))


def _name_and_line(flow: Flow, position: int) -> Hashable | None:
    event, text = flow.events[position], flow.text(position)
    return text and (text, event.name, event.module)


def _line_in_module(flow: Flow, position: int) -> Hashable | None:
    key = _line(flow, position)
    return key and (key, flow.events[position].module)


def _line(flow: Flow, position: int) -> Hashable | None:
    text = flow.text(position)
    return text and (text, _COUNTERS.sub("", flow.events[position].name))


def _renamed_line(flow: Flow, position: int) -> Hashable | None:
    event = flow.events[position]
    change = flow.revised.get(event.lines[0]) if event.lines else None
    if change is None or change.weight is not Significance.RENAMED:
        return None
    return change, event.step.ops[-1:], event.statistics.shape


def _name_and_operation(flow: Flow, position: int) -> Hashable | None:
    name = _name_alone(flow, position)
    return name and (name, flow.events[position].step.ops[-1:])


def _name_alone(flow: Flow, position: int) -> Hashable | None:
    return None if flow.text(position) else flow.events[position].name


class _Aligner:
    def __init__(self, a: Flow, b: Flow) -> None:
        self.pairs: list[AlignedPair] = []
        self._a, self._b = a, b
        # Dictionaries as ordered sets.
        self._free_a = dict.fromkeys(range(len(a.events)))
        self._free_b = dict.fromkeys(range(len(b.events)))

    def _pair(self, pair: AlignedPair) -> None:
        self.pairs.append(pair)
        self._free_a.pop(pair.a, None)
        self._free_b.pop(pair.b, None)

    def _groups(self, key: _Key) -> list[tuple[list[int], list[int]]]:
        groups: defaultdict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (flow, free) in enumerate([(self._a, self._free_a), (self._b, self._free_b)]):
            for position in free:
                if (found := key(flow, position)) is not None:
                    groups[flow.events[position].step.phase, found][side].append(position)
        return list(groups.values())

    def by_key(self, key: _Key) -> None:
        """A key that occurs more often on one side does not say which is which."""
        for in_a, in_b in self._groups(key):
            if len(in_a) != len(in_b):
                continue
            names_a = {self._a.events[position].name: position for position in in_a}
            names_b = [self._b.events[position].name for position in in_b]
            if len(names_a) == len(in_a) and names_a.keys() == set(names_b):
                in_a = [names_a[name] for name in names_b]  # fusion may have reordered them
            for a, b in zip(in_a, in_b, strict=True):
                self._pair(AlignedPair(a, b, "code"))

    def by_content(self) -> None:
        groups = self._groups(lambda flow, at: math.prod(flow.events[at].statistics.shape))
        for in_a, in_b in groups:
            for done, b in enumerate(in_b):
                # Those near the same share of the way, so that the work stays linear.
                middle = len(in_a) * done // len(in_b)
                near = in_a[max(middle - _MOST_CANDIDATES, 0) : middle + _MOST_CANDIDATES]
                alike = {a: self._difference(a, b) for a in near if a in self._free_a}
                best = min(alike, key=lambda a: alike[a].error, default=None)
                if best is not None and looks_alike(alike[best]):
                    self._pair(AlignedPair(best, b, "content"))

    def _difference(self, a: int, b: int) -> RecordedDifference:
        return by_statistics(self._a.events[a].statistics, self._b.events[b].statistics, True)

    def by_end(self) -> None:
        """Where the last lines were changed, nothing later would show it."""
        if not (self._free_a or self._free_b):
            return
        for b in reversed(self._b.ends):
            if b in self._free_b and may_be_result(self._b, b):
                for a in _counterparts(self._b, b, self._a, self._free_a)[-1:]:
                    self._pair(AlignedPair(a, b, "end"))
        for a in reversed(self._a.ends):
            if a in self._free_a and may_be_result(self._a, a):
                for b in _counterparts(self._a, a, self._b, self._free_b)[-1:]:
                    self._pair(AlignedPair(a, b, "end"))


def _counterparts(flow: Flow, end: int, other: Flow, free: dict[int, None]) -> list[int]:
    """The other run's ends that could stand for this one, the likeliest last."""
    event, last = flow.events[end], len(other.events) - 1
    is_last = end == len(flow.events) - 1
    ends = [at for at in other.ends if other.events[at].step.phase == event.step.phase]
    unpaired = [at for at in ends if at in free]
    shaped = [at for at in unpaired if other.events[at].statistics.shape == event.statistics.shape]
    if shaped or not is_last or last not in ends:
        return shaped
    edited = flow.changes([end]) or other.changes([last])
    return [last] if edited or last in free else []
