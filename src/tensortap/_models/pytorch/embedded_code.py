"""Finding what a `.pt2` archive would make torch run as Python, apart from pickled tensors.

torch evaluates the sizes and the guards of a saved program, pastes its names into the Python that
it generates, and imports the modules that it mentions.
"""

from __future__ import annotations

import ast
import builtins
import functools
import json
import re
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch

_LEAVES_A_STRING = re.compile(r"""['"\\\n\r]""")
_NAME = re.compile(r"\w*")
_NUMBER = re.compile(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?")
_NAMES = ("name", "as_name", "forward_arg_names", "user_input_name")
_QUOTED_BY_TORCH = ("as_string", "as_strings")  # in the arguments of an operator
_ARITHMETIC = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load),
)
_OF_GUARDS = re.compile(
    r"L\[[^()]*\.(size|stride|storage_offset|dim|numel)|math\.[a-z]\w*|torch\._?sym_\w+"
    r"|abs|bool|float|int|len|max|min|round|[A-Z]\w+"  # the last are sympy's, as torch prints them
)
# Operators that call Python by its name, or write files.
_REACHES_OUT = re.compile(r"custom_autograd_function|\.(aten|prim)\.(from_file|save|PythonOp)\b")


def found_in(path: Path) -> Iterator[str]:
    """Each completes "it has ..."."""
    with zipfile.ZipFile(path) as archive:  # as torch reads the format of its release 2.7
        old = [x for x in archive.infolist() if x.filename == "serialized_exported_program.json"]
        for member in old:
            yield from _in_program(json.loads(archive.read(member)))
        if old and not any(x.lower().endswith("/archive_format") for x in archive.namelist()):
            return
    # With torch's own reader, since two readers may disagree about a crafted archive.
    reader = torch._C.PyTorchFileReader(str(path))
    for name in reader.get_all_records():
        if name.startswith("models/"):
            yield from _in_program(json.loads(reader.get_record(name)))
        elif name.startswith("data/constants/") and name.endswith("_constants_config.json"):
            constants = json.loads(reader.get_record(name))["config"]
            objects = (x for x in constants if not constants[x]["path_name"].startswith("tensor_"))
            yield from (f"the pickled object {x!r} among its constants" for x in objects)


def _in_program(part: Any, key: str = "", is_operand: bool = False) -> Iterator[str]:
    if (
        key == "metadata"
        and isinstance(part, dict)
        and all(isinstance(x, str) for x in part.values())
    ):
        return
    if isinstance(part, dict):
        for name, item in part.items():
            yield from _in_program(item, name, name == "nodes" or (is_operand and name != "graph"))
    elif isinstance(part, list):
        for item in part:
            yield from _in_program(item, key, is_operand)
    elif isinstance(part, str) and not _is_inert(part, key, is_operand):
        yield f"{part[:60]!r} as its {key}"


def _is_inert(text: str, key: str, is_operand: bool) -> bool:
    if key == "expr_str":
        return _is_formula(text, _belongs_in_size)
    if key == "guards_code":
        return not re.search(r'["\\\n\r#]', text) and _is_formula(text, _belongs_in_guard)
    if key in ("in_spec", "out_spec"):
        return not text or _is_inert_tree(json.loads(text)[1], key == "in_spec")
    if key in ("target", "as_operator"):
        return _is_operator(text, is_verified=key == "target")
    if key in _NAMES:
        return _NAME.fullmatch(text) is not None
    return (is_operand and key in _QUOTED_BY_TORCH) or not _LEAVES_A_STRING.search(text)


def _is_formula(text: str, belongs: Callable[[ast.AST], bool]) -> bool:
    try:
        tree = ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return all(isinstance(node, _ARITHMETIC) or belongs(node) for node in ast.walk(tree))


def _belongs_in_size(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):  # sympy evaluates a string too
        text = node.value
        return not isinstance(text, str) or bool(_NAME.fullmatch(text) or _NUMBER.fullmatch(text))
    if isinstance(node, ast.Name):
        meant = getattr(sympy, node.id, getattr(builtins, node.id, sympy.Basic))
        return issubclass(meant if isinstance(meant, type) else type(meant), sympy.Basic)
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
    return is_call or isinstance(node, ast.keyword)


def _belongs_in_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _OF_GUARDS.fullmatch(ast.unparse(node.func)) is not None
    if isinstance(node, ast.Attribute):
        return not node.attr.startswith("__")
    if isinstance(node, ast.Name):
        return not node.id.startswith("_")
    if isinstance(node, ast.Constant):
        return not _LEAVES_A_STRING.search(str(node.value))
    return isinstance(node, ast.Subscript)


def _is_operator(name: str, is_verified: bool) -> bool:
    """torch verifies the function that a node calls, but not one that the node passes on."""
    first, *rest = name.split(".")
    if _REACHES_OUT.search(name) or not all(map(_NAME.fullmatch, [first, *rest])):
        return False
    if is_verified:
        return True
    if first != "torch" or rest[:1] != ["ops"]:
        return False
    found = functools.reduce(lambda owner, part: getattr(owner, part, None), rest, torch)
    return found is None or isinstance(found, torch._ops.OperatorBase)


def _is_inert_tree(tree: dict[str, Any], is_call: bool = False) -> bool:
    """The structure of the inputs or the outputs. The keywords of a call become parameters."""
    children, context = tree["children_spec"], tree["context"]
    if is_call and len(children) == 2 and children[1]["type"] == "builtins.dict":
        keywords = json.loads(children[1]["context"])
        if not all(_NAME.fullmatch(str(x)) for x in keywords):
            return False
    return _is_inert_context(_decoded(context)) and all(map(_is_inert_tree, children))


def _decoded(context: Any) -> Any:
    try:
        return json.loads(context)
    except (TypeError, json.JSONDecodeError):  # its class has a format of its own
        return context


def _is_inert_context(context: Any) -> bool:
    if isinstance(context, str):
        return not _LEAVES_A_STRING.search(context)
    if isinstance(context, dict):
        enum = str(context.get("fqn", "")).partition(":")[0] if "__enum__" in context else None
        module = context.get("default_factory_module", enum)
        return module in (None, *sys.modules) and _is_inert_context([*context, *context.values()])
    return not isinstance(context, list) or all(map(_is_inert_context, context))
