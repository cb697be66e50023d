"""The top-level statements of a user's file that a script must take along."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.errors import Error
from tensortap._core.lines import syntax_tree

STANDS_ALONE = {"torch", "numpy", *sys.stdlib_module_names}


def custom_operators(targets: Iterable[Any]) -> list[str]:
    """Python that defines those of the operators which the user made with `custom_op`."""
    statements: list[str] = []
    for target in targets:
        name = getattr(target, "_qualified_op_name", None) or getattr(target, "_name", "")
        definition = torch._library.custom_ops.OPDEFS.get(name)
        code = getattr(getattr(definition, "_init_fn", None), "__code__", None)
        if code and lines.is_users(code.co_filename) and (module := syntax_tree(code.co_filename)):
            imports, definitions = globals_for(ast.Name(code.co_name, ast.Load()), module)
            statements += [*imports, *definitions]
    return statements


def source_of(part: Any) -> list[str]:
    """Python that defines a top-level class or function of the user's, and all that it needs."""
    file = getattr(sys.modules.get(part.__module__), "__file__", None)
    module = syntax_tree(file) if file and lines.is_users(file) else None
    if module is None or not any(part.__qualname__ in _binds(node) for node in module.body):
        raise Error(f"It needs {part.__qualname__} from {part.__module__}.")
    imports, definitions = globals_for(ast.Name(part.__qualname__, ast.Load()), module)
    return [*imports, *definitions]


def names_in(tree: ast.AST, context: type[ast.expr_context]) -> list[str]:
    found = [x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]
    if context is ast.Load:
        updated = (x.target for x in ast.walk(tree) if isinstance(x, ast.AugAssign))
        found.extend(x.id for x in updated if isinstance(x, ast.Name))
    elif isinstance(tree, ast.FunctionDef | ast.ClassDef):
        found.append(tree.name)
    return list(dict.fromkeys(found))


def globals_for(tree: ast.AST, module: ast.Module) -> tuple[list[str], list[str]]:
    """The imports and the other top-level statements of a module that some code of it needs."""
    needed, used = _free_names(tree), []
    while more := [node for node in module.body if node not in used and _binds(node) & needed]:
        used.extend(more)
        needed.update(name for node in more for name in _free_names(node))
    imports, definitions = [], []
    for node in sorted(used, key=lambda node: node.lineno):
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = getattr(node, "module", None) or node.names[0].name
            is_relative = isinstance(node, ast.ImportFrom) and node.level > 0
            if is_relative or home.partition(".")[0] not in STANDS_ALONE:
                raise Error(f"It needs the module {home}.")
            imports.append(ast.unparse(node))
        else:
            definitions.append(ast.unparse(node))
    return imports, definitions


def _free_names(tree: ast.AST) -> set[str]:
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    declared = {name for x in ast.walk(tree) if isinstance(x, ast.Global) for name in x.names}
    return set(names_in(tree, ast.Load)) - parameters - (set(names_in(tree, ast.Store)) - declared)


def _binds(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name, *(name for x in node.decorator_list for name in _registers_with(x))}
    if isinstance(node, ast.Expr):
        return _registers_with(node.value)
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    return set(names_in(node, ast.Store)) if isinstance(node, ast.Assign | ast.AnnAssign) else set()


def _registers_with(node: ast.expr) -> set[str]:
    """`op.register_fake`, called or as a decorator, is part of what `op` is."""
    node = node.func if isinstance(node, ast.Call) else node
    if isinstance(node, ast.Attribute) and node.attr.startswith("register"):
        return {ast.unparse(node.value)}
    return set()
