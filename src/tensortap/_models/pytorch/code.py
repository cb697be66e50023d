"""FX nodes as the Python that they came from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

Namer = Callable[[Node], str]


def kind_of(node: Node) -> str:
    """The short name of what a node does, such as `amin`."""
    if node.op == "call_module":
        return type(node.graph.owning_module.get_submodule(node.target)).__name__
    if node.op == "call_function":
        function = getattr(node.target, "func", node.target)
        return str(getattr(function, "__name__", type(function).__name__)).partition(".")[0]
    return str(node.target if node.op == "call_method" else node.op)


def function_name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{target}"
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{target.name()}"
    module = getattr(target, "__module__", None)
    name = getattr(target, "__name__", type(target).__name__)
    return name if module in (None, "builtins") else f"{module}.{name}"


def attribute_path(path: str) -> str:
    """A module's path as Python reads it: `h.3.mlp` is `.h[3].mlp`."""
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in path.split("."))


def statement(node: Node, name_of: Namer) -> str:
    return f"{name_of(node)} = {expression(node, name_of)}"


def expression(node: Node, name_of: Namer, function: Callable[[Any], str] = function_name) -> str:
    if node.op == "placeholder":
        return f"{name_of(node)}()"
    if node.op == "get_attr":
        return f"self.{node.target}"
    args = node.args
    if node.op == "output" and isinstance(args[0], tuple | list) and len(args[0]) == 1:
        args = args[0]
    shown = [literal(argument, name_of) for argument in args]
    shown.extend(f"{key}={literal(value, name_of)}" for key, value in node.kwargs.items())
    if node.op == "call_method":
        return f"{shown[0]}.{node.target}({', '.join(shown[1:])})"
    callee = {"call_module": f"self.{node.target}", "output": "output"}.get(node.op)
    return f"{callee or function(node.target)}({', '.join(shown)})"


def literal(value: Any, name_of: Namer) -> str:
    if isinstance(value, Node):
        return name_of(value)
    if isinstance(value, tuple | list):
        items = ", ".join(literal(item, name_of) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {literal(x, name_of)}' for key, x in value.items())}}}"
    if isinstance(value, slice):
        return f"slice{literal((value.start, value.stop, value.step), name_of)}"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, float) and repr(value) in ("inf", "-inf", "nan"):
        return f"float('{value}')"
    return "..." if value is Ellipsis else repr(value)
