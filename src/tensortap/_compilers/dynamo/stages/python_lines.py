"""Following a line's variables back through the Python of its function."""

from __future__ import annotations

import ast

from tensortap._core.records import Line
from tensortap._models.pytorch import source

_MOST_LINES = 12


def feeding(line: Line) -> list[Line]:
    """The earlier lines that assign or may change what a line reads, nearest first."""
    located = source.locate(line)
    if located is None:
        return []
    function, statement = located
    earlier = sorted(
        (
            node
            for node in ast.walk(function)
            if isinstance(node, source.SIMPLE_STATEMENTS) and node.lineno < statement.lineno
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
