"""Naming the line to look at, once it is known at which value two recordings part."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

from tensortap._core.records import Line, anatomy_of
from tensortap._core.text import counted, listing
from tensortap._diff.alignment import AlignedPair
from tensortap._diff.divergence import CallComparison
from tensortap._diff.flow import Flow
from tensortap._diff.revision import LineChange, Significance

_CALL = re.compile(r"(\w+)\(")
_NUMBER = re.compile(r"(?<![\w./@'\"])-?[0-9][0-9.e+-]*(?![\w/])")
_WORD = re.compile(r"\w+")
_MOST_ELSEWHERE = 2


@dataclass(frozen=True)
class Explanation:
    """The likeliest cause of a difference between two recordings."""

    position: int  # of the first value in B that has it behind it
    lines: tuple[Line, ...]  # in B
    sentence: str


def find_edit(comparison: CallComparison, pair: AlignedPair) -> Explanation:
    """The likeliest explanation. A new name comes last, since it hardly ever is one."""
    in_a, in_b = comparison.regions(pair)
    if edit := _edited_line(comparison, pair, in_a, in_b, Significance.MOVED):
        return edit
    edit = _changed_constant(comparison.a, in_a, comparison.b, in_b)
    earlier = comparison.b.changes(comparison.regions(pair, by_value=True)[1])
    if earlier and not edit:
        position, change = earlier[-1]
        sentence = (
            f"{change.b or 'This'} is the last edit before it. Its statistics agree, but a flip or "
            "a transpose would keep them: record the values to be sure."
        )
        return Explanation(position, (change.b,) if change.b else (), sentence)
    edit = edit or _swapped_names(comparison, pair)
    if elsewhere := _edits_elsewhere(comparison, pair):
        return _with(elsewhere, edit or _without_edit(comparison, pair, True), comparison.b)
    edit = edit or _edited_line(comparison, pair, in_a, in_b, Significance.RENAMED)
    return edit or _without_edit(comparison, pair, False)


def _edited_line(
    comparison: CallComparison,
    pair: AlignedPair,
    in_a: list[int],
    in_b: list[int],
    least: Significance,
) -> Explanation | None:
    """An edit of a line that ran between the last values that agree and the first that do not."""
    a, b = comparison.a, comparison.b
    removed = [(pair.b, change) for _, change in a.changes(in_a, least)]
    found = sorted([*b.changes(in_b, least), *removed], key=lambda entry: -entry[1].weight)
    if not found:
        return None
    position, change = next((entry for entry in found if entry[1].b), found[0])
    if change.b is None:
        return Explanation(pair.b, (), _said(change, a))
    return Explanation(
        position, tuple(dict.fromkeys(x.b for _, x in found if x.b)), _said(change, a)
    )


def _said(change: LineChange, a: Flow) -> str:
    if change.a is None:
        return (
            f"{change.b} {'was moved' if change.weight is Significance.MOVED else 'is new'} in B."
        )
    if change.b is None:
        return f"B lacks {change.a} of A, which reads: {a.part.source(change.a)}"
    return f"{change.b} was changed. In A it is {change.a}: {a.part.source(change.a)}"


def _swapped_names(comparison: CallComparison, pair: AlignedPair) -> Explanation | None:
    """As in `k, q = split(x)`: the same values are computed, and the next line reads others."""
    a, b = comparison.a, comparison.b
    for _, change in b.changes(sorted(b.parents[pair.b])):
        if change.weight is Significance.MOVED and change.a and change.b:
            return Explanation(pair.b, (change.b,), _said(change, a))
    return None


def _edits_elsewhere(comparison: CallComparison, pair: AlignedPair) -> list[Line]:
    """Edited lines that run no operation, as in a constructor, the closest in wording first."""
    b = comparison.b
    event = b.events[pair.b]
    own = " ".join([event.module or "", *map(b.part.source, event.step.lines)])
    words = set(_WORD.findall(own)) - {"self"}
    own_operations = {line for step in b.part.steps for _, line in anatomy_of(step).operations}
    lines = [
        line
        for line, change in b.revised.items()
        if change.b == line
        and change.weight is Significance.REWRITTEN
        and line not in own_operations
    ]
    return sorted(lines, key=lambda x: -len(words.intersection(_WORD.findall(b.part.source(x)))))


def _with(elsewhere: list[Line], edit: Explanation, b: Flow) -> Explanation:
    shown = elsewhere[:_MOST_ELSEWHERE]
    lines = (*(edit.lines or b.events[edit.position].lines[:1]), *shown)
    places = listing([str(line) for line in elsewhere], most=_MOST_ELSEWHERE)
    sentence = f"{edit.sentence} B was edited at {places}, which may be the cause."
    return dataclasses.replace(edit, lines=tuple(dict.fromkeys(lines)), sentence=sentence.strip())


def _without_edit(comparison: CallComparison, pair: AlignedPair, is_explained: bool) -> Explanation:
    former, event = comparison.a.events[pair.a], comparison.b.events[pair.b]
    in_a, in_b = comparison.regions(pair)
    if not anatomy_of(event.step).reads:
        sentence = "It is not computed from any other value: an input or a constant differs."
    elif event.step.ops != former.step.ops and not event.lines:
        sentence = f"In A the step is: {former.step}"
    elif modules := _modules_only_in(comparison.b, in_b, comparison.a):
        sentence = f"On the way there, only B runs {listing(modules, most=3)}."
    elif modules := _modules_only_in(comparison.a, in_a, comparison.b):
        sentence = f"On the way there, only A runs {listing(modules, most=3)}."
    elif event.step.ops != former.step.ops and len(event.step.ops) == len(former.step.ops) == 1:
        sentence = f"It is computed by {former.step.ops[0]} in A and {event.step.ops[0]} in B."
    elif is_explained:
        sentence = "Its own line is the same in both, so its settings, weights or inputs differ."
    else:
        sentence = "No edit shows here, so its weights, its inputs or the kernel differ."
        lines = {line for _, line in anatomy_of(event.step).operations if line}
        if len(lines) > 1 and not event.recomputed:
            covered = counted(len(lines), "line")
            sentence += f" The step covers {covered}: record with --include-fused to narrow it."
    return Explanation(pair.b, (), sentence)


def _modules_only_in(flow: Flow, positions: list[int], other: Flow) -> list[str]:
    """The outermost modules of these values that the other run has nothing of."""
    known = {path for event in other.events for path in _paths(event.module)}
    outermost = (
        next((path for path in _paths(flow.events[at].module) if path not in known), None)
        for at in positions[:-1]
    )
    return list(dict.fromkeys(filter(None, outermost)))


def _paths(module: str | None) -> list[str]:
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _changed_constant(a: Flow, in_a: list[int], b: Flow, in_b: list[int]) -> Explanation | None:
    """The same call on the same line, with other numbers: a setting that is made elsewhere."""
    known: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for _, code, line in _operations(a, in_a):
        known.setdefault(_call(a, code, line), {})[_numbers(code)] = code
    for position, code, line in _operations(b, in_b):
        others = known.get(_call(b, code, line))
        if others and _numbers(code) not in others:
            sentence = f"A runs `{next(iter(others.values()))}` where B runs `{code}`."
            return Explanation(position, (line,) if line else (), sentence)
    return None


def _operations(flow: Flow, positions: list[int]) -> list[tuple[int, str, Line | None]]:
    return [
        (position, code, line)
        for position in positions
        for lines in [flow.lines(position)]
        for step in flow.steps(position)
        for code, line in anatomy_of(step).operations
        if line is None or line in lines
    ]


def _call(flow: Flow, code: str, line: Line | None) -> tuple[str, ...]:
    return (*_CALL.findall(code)[:1], flow.part.source(line) if line else "")


def _numbers(code: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(code.partition("(")[2]))
