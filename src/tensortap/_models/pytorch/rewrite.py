"""Reading the Python source of a model, and editing one statement of it for a run."""

from __future__ import annotations

import ast
import contextlib
import gc
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from tensortap._core import lines
from tensortap._core.errors import Error
from tensortap._core.lines import syntax_tree
from tensortap._core.records import Line

SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.Delete)
_MOST_EDITS = 4


def locate(line: Line, module: ast.Module | None = None) -> tuple[ast.FunctionDef, ast.stmt] | None:
    """The innermost function and statement that hold a line."""
    module = module or syntax_tree(line.file)
    around = [node for node in ast.walk(module) if holds(node, line.line)] if module else []
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    statements = [node for node in around if isinstance(node, ast.stmt)]
    return (functions[-1], statements[-1]) if functions else None


def holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or node.lineno)


@dataclass(frozen=True)
class Edit:
    """Another text for one statement of a model."""

    line: Line  # where the statement starts
    text: str  # to paste in its place
    _codes: tuple[types.CodeType, ...]  # of its function, and of those that define that one
    _last_line: int

    def __str__(self) -> str:
        return f"# In place of {self.line}, to run it in eager:\n{self.text}"

    def covers(self, stack: Iterable[Line]) -> bool:
        span = range(self.line.line, self._last_line + 1)
        return any(line.file == self.line.file and line.line in span for line in stack)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        functions = _functions_of(self._codes)
        if not functions:
            raise Error(f"The function at {self.line} is not in memory, and cannot be edited.")
        with contextlib.ExitStack() as undo:
            for function, code in functions:
                undo.callback(setattr, function, "__code__", function.__code__)
                function.__code__ = code
                if "torch" not in function.__globals__:
                    undo.callback(function.__globals__.pop, "torch")
                    function.__globals__["torch"] = torch
            yield


def edits_for(suspected: Iterable[Line]) -> Iterator[Edit]:
    """One at a time, since each compiles its file and searches all live functions."""
    own = (line for line in suspected if not lines.is_plumbing(line.file))
    statements: set[Line] = set()
    for edit in filter(None, map(in_eager, own)):
        if edit.line not in statements:
            statements.add(edit.line)
            yield edit
        if len(statements) == _MOST_EDITS:
            return


def in_eager(line: Line) -> Edit | None:
    """The edit that makes `torch.compile` leave a line's statement to eager, if there is one."""
    module = syntax_tree(line.file)
    located = locate(line, module)
    if module is None or located is None:
        return None
    function, statement = located
    replacement = _eager_form(statement)
    if replacement is None:
        return None
    _replace(function, statement, ast.parse(replacement).body)
    around = (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef) and holds(x, line.line))
    starts = {(x.name, min([x.lineno, *(y.lineno for y in x.decorator_list)])) for x in around}
    compiled = compile(module, line.file, "exec", dont_inherit=True)
    codes = tuple(x for x in _codes(compiled) if (x.co_name, x.co_firstlineno) in starts)
    if not all("torch" in f.__globals__ for f, _ in _functions_of(codes)):
        replacement = f"import torch\n{replacement}"
    return Edit(Line(line.file, statement.lineno), replacement, codes, statement.end_lineno or 0)


def _eager_form(statement: ast.stmt) -> str | None:
    if not isinstance(statement, SIMPLE_STATEMENTS):
        return None
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    if any(isinstance(target, ast.Subscript) for target in targets):  # the write itself is at issue
        body = ast.unparse(statement)
        return f"@torch.compiler.disable\ndef in_eager():\n    {body}\nin_eager()"
    value = getattr(statement, "value", None)
    if value is None:
        return None
    call = f"torch.compiler.disable(lambda: {ast.unparse(value)})()"
    statement.value = ast.parse(call, mode="eval").body  # type: ignore[union-attr]
    return ast.unparse(statement)


def _replace(function: ast.FunctionDef, old: ast.stmt, new: list[ast.stmt]) -> None:
    for node in (node for statement in new for node in ast.walk(statement)):
        ast.copy_location(node, old)
    for parent in ast.walk(function):
        for _, field in ast.iter_fields(parent):
            if isinstance(field, list) and old in field:
                position = field.index(old)
                field[position : position + 1] = new
                return


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _functions_of(
    codes: Iterable[types.CodeType],
) -> list[tuple[types.FunctionType, types.CodeType]]:
    """The live functions that were compiled from the same place as one of `codes`, with it."""

    def place(code: types.CodeType) -> tuple[str, str, int]:
        return code.co_filename, code.co_name, code.co_firstlineno

    by_place = {place(code): code for code in codes}
    functions = (x for x in gc.get_objects() if type(x) is types.FunctionType)
    return [(x, code) for x in functions if (code := by_place.get(place(x.__code__)))]
