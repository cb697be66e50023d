"""The nodes of an FX graph as the statements and functions of a script that needs only torch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from tensortap._core.errors import Error
from tensortap._models.pytorch import code
from tensortap._models.pytorch.code import Namer
from tensortap._models.pytorch.evaluation import example_of, execute

_OPERATORS = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.matmul: "{} @ {}",
    operator.getitem: "{}[{}]",
    operator.setitem: "{}[{}] = {}",
}


def expression(node: Node, name: Namer) -> str:
    if node.op == "call_module" or node.op == "get_attr":
        raise Error(f"{code.kind_of(node)} cannot be written as Python.")
    if node.op != "call_function" or node.target not in _OPERATORS:
        return code.expression(node, name, code.public_name)
    operands = [code.literal(argument, name) for argument in node.args]
    if node.target in (operator.getitem, operator.setitem):
        operands[1] = _subscript(node.args[1], name)
    return _OPERATORS[node.target].format(*operands)


def statement(node: Node, name: Namer, spelled: str | None = None) -> str:
    """`spelled` takes the place of its expression."""
    text = spelled or expression(node, name)
    yields = node.target is not operator.setitem and (node.users or example_of(node) is not None)
    return f"{name(node)} = {text}" if yields else text


def _subscript(index: Any, name: Namer) -> str:
    if isinstance(index, tuple) and len(index) > 1:
        return ", ".join(_subscript(part, name) for part in index)
    if not isinstance(index, slice):
        return code.literal(index, name)
    bounds = (index.start, index.stop, index.step)
    return ":".join("" if x is None else code.literal(x, name) for x in bounds).removesuffix(":")


def function_of(title: str, module: torch.fx.GraphModule) -> str:
    """The branch of a `cond`, or the like."""
    names = code.Identifiers()
    *nodes, output = module.graph.nodes

    def name(node: Node) -> str:
        return names[node.name]

    def spelled(node: Node) -> str:
        if node.op != "get_attr":
            return statement(node, name)
        if isinstance(held := execute(node, {}), torch.fx.GraphModule):
            return function_of(name(node), held)
        return statement(node, name, *code.literals_of([held.detach()]) or ())

    parameters = [name(node) for node in nodes if node.op == "placeholder"]
    body = [x for node in nodes if node.op != "placeholder" for x in spelled(node).splitlines()]
    return function(title, parameters, [*body, f"return {code.literal(output.args[0], name)}"])


def function(title: str, parameters: Sequence[str], body: Sequence[str]) -> str:
    return "\n    ".join([f"def {title}({', '.join(parameters)}):", *body])
