"""Reading the Python source of a model."""

from __future__ import annotations

import ast
import linecache

from tensortap._core.records import Line

SIMPLE_STATEMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.Delete)


def parse(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)), file)
    except (SyntaxError, ValueError):  # it is no longer the file that was imported
        return None


def locate(line: Line, module: ast.Module | None = None) -> tuple[ast.FunctionDef, ast.stmt] | None:
    """The innermost function and statement that hold a line."""
    module = module or parse(line.file)
    around = [node for node in ast.walk(module) if holds(node, line.line)] if module else []
    functions = [node for node in around if isinstance(node, ast.FunctionDef)]
    statements = [node for node in around if isinstance(node, ast.stmt)]
    return (functions[-1], statements[-1]) if functions else None


def holds(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or node.lineno)
