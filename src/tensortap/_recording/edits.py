"""Naming the line to look at, once it is known at which value two recordings part."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tensortap._core.records import Line
from tensortap._recording.alignment import Pair
from tensortap._recording.flow import Flow
from tensortap._recording.parting import Comparison

_CALL = re.compile(r"(\w+)\(")
_NUMBER = re.compile(r"(?<![\w./@'\"])-?[0-9][0-9.e+-]*(?![\w/])")


@dataclass(frozen=True)
class Edit:
    position: int  # of the first value in B that has it behind it
    lines: tuple[Line, ...]  # in B
    sentence: str


def find_edit(comparison: Comparison, pair: Pair) -> Edit:
    a, b = comparison.a, comparison.b
    in_a, in_b = comparison.regions(pair)
    removed = [line for _, line in a.new_lines(in_a, b)]
    before = f"{removed[0]} in A reads: {a.part.source(removed[0])}" if removed else ""
    if added := b.new_lines(in_b, a):
        sentence = f"The line above was changed. {before}" if removed else "B adds the line above."
        return Edit(added[0][0], tuple(dict.fromkeys(line for _, line in added)), sentence)
    if removed:
        return Edit(pair.b, (), f"A line before the one above is gone from B. {before}")
    if edit := _changed_constant(a, in_a, b, in_b):
        return edit
    if earlier := b.new_lines(comparison.regions(pair, by_value=True)[1], a):
        sentence = (
            "The line above is the last edit before it. Its statistics agree, but a flip or a "
            "transpose would keep them: record the values to be sure."
        )
        return Edit(earlier[-1][0], (earlier[-1][1],), sentence)
    return _without_edit(a, b, pair)


def _without_edit(a: Flow, b: Flow, pair: Pair) -> Edit:
    event = b.events[pair.b]
    if not event.step._anatomy().reads:
        return Edit(
            pair.b, (), "It is computed from no other value: an input or a constant differs."
        )
    if event.step.ops != a.events[pair.a].step.ops and not event.lines:
        return Edit(pair.b, (), f"In A the step is: {a.events[pair.a].step}")
    sentence = "No edit of the source shows here, so its weights, its inputs or the kernel differ."
    if len({line for _, line in event.step._anatomy().operations}) > 1 and not event.recomputed:
        sentence += " Record with --include-fused to narrow the step to one line."
    return Edit(pair.b, (), sentence)


def _changed_constant(a: Flow, in_a: list[int], b: Flow, in_b: list[int]) -> Edit | None:
    """The same call on the same line, with other numbers: a setting that is made elsewhere."""
    known: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for _, code, line in _operations(a, in_a):
        known.setdefault(_call(a, code, line), {})[_numbers(code)] = code
    for position, code, line in _operations(b, in_b):
        others = known.get(_call(b, code, line))
        if others and _numbers(code) not in others:
            sentence = f"A runs `{next(iter(others.values()))}` where B runs `{code}`."
            return Edit(position, (line,) if line else (), sentence)
    return None


def _operations(flow: Flow, positions: list[int]) -> list[tuple[int, str, Line | None]]:
    return [
        (position, code, line)
        for position in positions
        for lines in [flow.lines(position)]
        for code, line in flow.events[position].step._anatomy().operations
        if line is None or line in lines
    ]


def _call(flow: Flow, code: str, line: Line | None) -> tuple[str, ...]:
    return (*_CALL.findall(code)[:1], flow.part.source(line) if line else "")


def _numbers(code: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(code.partition("(")[2]))
