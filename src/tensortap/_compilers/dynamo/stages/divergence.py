"""Finding where eager and a stage parted for good."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from tensortap._compilers.dynamo.stages.alignment import Entry
from tensortap._compilers.dynamo.stages.pool import Pool
from tensortap._core import arrays
from tensortap._core.findings import Finding, Mismatch
from tensortap._core.graph import Operation, as_operation
from tensortap._core.records import Line, Stage, Value
from tensortap._models.pytorch import rewrite
from tensortap._numerics.allowance import deviation

_MOST_SUSPECTS = 6
_T = TypeVar("_T")
_MOST_LINES = 12


def unmatched_behind(roots: Iterable[Entry]) -> list[Entry]:
    """The entries without a match that lead to `roots` with no match between, nearest first."""

    def unmatched(entries: Iterable[Entry]) -> Iterator[Entry]:
        return (entry for entry in entries if entry.match is None)

    # A stage gets to the same mask by other steps, so that these have no match means nothing.
    return _nearest_first(
        unmatched(roots), lambda x: (p for p in unmatched(x.parents) if not p.is_noise)
    )


def locate(
    stage: Stage,
    entries: Sequence[Entry],
    lost: Sequence[Entry],
    pool: Pool,
    overall: Mismatch,
    untraced: Value | None,
) -> Finding:
    """The finding among `lost`, the unmatched entries behind the wrong results.

    `untraced` is the stage's wrong result, if eager computed its own without tensor operators.
    """
    if not lost:  # every value of eager's is right, but the results are not the right values
        own = () if untraced is None else _unclaimed_behind(untraced, pool)
        return Finding(stage, overall, own or tuple(x.as_operation() for x in entries[-1:]))
    # A value that the stage merely does without has descendants that match again.
    recovers: set[Entry] = set()
    for entry in reversed(entries):
        if any((c.match and c.is_inexact) or c in recovers for c in entry.children):
            recovers.add(entry)
    time = {entry: position for position, entry in enumerate(entries)}
    first = min(lost, key=lambda e: (e.contradiction is None, e in recovers, time[e]))
    if spoiled := next(_spoiled_parents(first), None):
        operations = (spoiled[0].as_operation(), first.as_operation())
        return Finding(stage, spoiled[1], operations, spoiled[0].place.phase)
    before = unmatched_behind([first])[1:]
    before.sort(key=lambda entry: entry in recovers)
    # The same operator with another result must have been given other operands.
    ranked = [*before[:2], first, *before[2:]] if first.same_operator else [first, *before]
    lines: Sequence[Line] = ()
    is_misfed = (first.same_operator or first.reads_numpy) and not before
    if stage == "dynamo" and is_misfed and first.place.lines:
        lines = _python_behind(first, entries, pool)
    suspects = tuple(entry.as_operation() for entry in ranked[:_MOST_SUSPECTS])
    mismatch = Mismatch((first.contradiction or overall).text)
    return Finding(stage, mismatch, suspects, first.place.phase, lines=tuple(lines))


def _unclaimed_behind(result: Value, pool: Pool) -> tuple[Operation, ...]:
    """The stage's operators that lead to a result and that eager has not, as for NumPy code."""
    array = arrays.to_numpy(result)
    alike = (x for x in reversed(pool.values) if x.size == array.size and not x.claimed)
    last = [x for x in alike if arrays.same_bits(x.load(), array.reshape(-1))][:1]
    behind = _nearest_first(last, lambda value: (x for x in value.reads if not x.claimed))
    stacks = {x.stack: x.kind for x in behind if x.stack}
    return tuple(as_operation(kind, stack) for stack, kind in stacks.items())[:_MOST_SUSPECTS]


def _nearest_first(roots: Iterable[_T], parents: Callable[[_T], Iterable[_T]]) -> list[_T]:
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for item in found:
        fresh = [parent for parent in dict.fromkeys(parents(item)) if parent not in seen]
        seen.update(fresh)
        found.extend(fresh)
    return found


def _spoiled_parents(entry: Entry) -> Iterator[tuple[Entry, Mismatch]]:
    """Operands that the stage got right at first, and then changed on their own line."""
    for parent, read in itertools.product(entry.parents, entry.rival_reads):
        right = parent.match
        if right is None or read.claimed or read.index <= right.index:
            continue
        is_elsewhere = bool(read.lines) and not read.lines <= {*entry.place.lines}
        if is_elsewhere and (read.lines, read.size) == (right.lines, right.size):
            # The same numbers in another order are a view, or another layout.
            found, wanted = read.load(), right.load()
            if found.dtype == wanted.dtype and deviation(np.sort(found), np.sort(wanted)).is_wrong:
                found, wanted = found.reshape(right.shape), wanted.reshape(right.shape)
                if mismatch := deviation(found, wanted).mismatch:
                    yield parent, Mismatch(mismatch.text)


def _python_behind(entry: Entry, entries: Sequence[Entry], pool: Pool) -> list[Line]:
    """Lines that give an operator its operands by other means than tensor operators."""
    cleared = {line for other in entries if other.match for line in other.place.lines}
    found = [line for line in _lines_feeding(entry.place.lines[0]) if line not in cleared]
    # Where the compiler made tensor operators of plain Python, it had the most to get wrong.
    translated = {line for value in pool.values if not value.claimed for line in value.lines}
    return sorted(found, key=lambda line: line not in translated)[:2]


def _lines_feeding(line: Line) -> list[Line]:
    """The earlier lines that assign or may change what a line reads, nearest first."""
    located = rewrite.locate(line)
    if located is None:
        return []
    function, statement = located
    earlier = sorted(
        (
            node
            for node in ast.walk(function)
            if isinstance(node, rewrite.SIMPLE_STATEMENTS) and node.lineno < statement.lineno
        ),
        key=lambda node: -node.lineno,
    )
    found = [statement]
    for current in found:
        for name in sorted(_read(current)):
            writers = (x for x in earlier if x.lineno < current.lineno and name in _changed(x))
            writer = next(writers, None)
            if writer and writer not in found and len(found) <= _MOST_LINES:
                found.append(writer)
    return [Line(line.file, node.lineno) for node in found[1:]]


def _paths(tree: ast.AST) -> set[str]:
    """Variables and their attributes, as `x` and `self.cache`. `self` alone says too little."""
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute))
    return {ast.unparse(node) for node in nodes} - {"self", "torch"}


def _read(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Assign):
        return _paths(statement.value)
    return _paths(statement)


def _changed(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Assign):
        return {path for target in statement.targets for path in _paths(target)}
    if isinstance(statement, ast.AugAssign | ast.AnnAssign):
        return _paths(statement.target)
    # A call whose result is dropped is there for its effect on something that it is given.
    return _paths(statement) if isinstance(statement, ast.Expr | ast.Delete) else set()
