"""Cutting some operations out of an exported program, as a small module with its own source."""

from __future__ import annotations

import functools
import io
import operator
from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, execute
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.model import Fragment
from tensortap._core.subject import Call
from tensortap._models.exported.program import Exported
from tensortap._models.pytorch import code
from tensortap._models.pytorch.code import Identifiers, public_name, tuple_of

_DATA_SUFFIX = ".data.pt"
_RESERVED = ("self", "data", *dir(torch.nn.Module()))


def cut(exported: Exported, operations: Sequence[Operation]) -> Fragment:
    """The operations alone, on the values that eager PyTorch gives them. Weights stay weights."""
    replayed, names = exported.replayed, Identifiers(_RESERVED)
    tensors = {}
    for name in outside_inputs(operations):
        if name not in replayed.values:
            raise Error(f"There is no reference for {name}: {replayed.gaps[name]}.")
        value = replayed.values[name]
        if arrays.is_array(value):
            tensors[name] = exported.as_tensor(name, value).clone()
        else:
            names.spelling[name] = code.literal(value, str)
    weights = [names[name] for name in tensors if name in exported.weights]
    inputs = [names[name] for name in tensors if name not in exported.weights]
    data = {names[name]: tensor for name, tensor in tensors.items()}
    names.spelling.update({n: f"self.{names[n]}" for n in tensors if n in exported.weights})

    body = [_statement(op, exported.nodes[op], names) for op in operations]
    outputs = _results(exported, operations)
    results = [names[name] for name in outputs]
    if not results:
        raise Error("These operations yield no tensor.")
    lines = ["class Model(torch.nn.Module):"]
    if weights:
        lines += ["    def __init__(self):", "        super().__init__()"]
        lines += [f'        self.register_buffer("{name}", data["{name}"])' for name in weights]
        lines += [""]
    lines += [f"    def forward({', '.join(['self', *inputs])}):"]
    lines += [f"        {line}" for line in [*body, f"return {tuple_of(results)}"]]
    arguments = tuple_of([f'data["{name}"]' for name in inputs])
    lines += ["", "", "module = Model().eval()", f"inputs = {arguments}"]
    # Running the very text of the reproducer keeps the two from drifting apart.
    defined = execute("\n".join(["import math, operator, torch", *lines]), data=dict(data))
    return Fragment(
        defined["module"],
        Call(defined["inputs"]),
        {name: replayed.values[name] for name in outside_inputs(operations)},
        {name: replayed.values[name] for name in outputs},
        functools.partial(_code, lines, data),
    )


def _code(definition: Sequence[str], data: Mapping[str, torch.Tensor], running: Code) -> Code:
    used = [name for name in ("math", "operator") if any(f" {name}." in x for x in definition)]
    imports = [f"import {name}" for name in [*used, "torch"]]
    before = _data(data) + Code(["", "", *definition, ""], imports, [f"torch {torch.__version__}"])
    return (
        before
        + running
        + Code(["with torch.no_grad():", "    expected = [x.cpu() for x in module(*inputs)]"])
    )


def _data(data: Mapping[str, torch.Tensor]) -> Code:
    if (texts := code.literals_of(list(data.values()))) is not None:
        items = (f'    "{name}": {text},' for name, text in zip(data, texts, strict=True))
        return Code(["data = {", *items, "}"])
    stored = io.BytesIO()
    torch.save(dict(data), stored)
    loading = f'data = torch.load(Path(__file__).with_suffix("{_DATA_SUFFIX}"), weights_only=True)'
    return Code([loading], ["from pathlib import Path"], data={_DATA_SUFFIX: stored.getvalue()})


def _statement(op: Operation, node: Node, names: Identifiers) -> str:
    if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
        raise Error(f"{op.kind} has a graph of its own, and cannot be cut out.")
    if node.target is operator.getitem and len(op.inputs) == 1:
        expression = names[op.inputs[0]]
    else:
        expression = code.expression(node, lambda source: names[source.name], public_name)
    targets = [names[name] for name in op.outputs]
    if op.outputs == (node.name,):
        return f"{targets[0]} = {expression}"
    return f"{tuple_of(targets)} = {expression}" if targets else expression


def _results(exported: Exported, operations: Sequence[Operation]) -> list[str]:
    """The tensors that the rest of the program uses. No others, as they would undo fusion."""
    chosen = set(operations)
    used = {name for op in exported.source.operations if op not in chosen for name in op.inputs}
    used.update(filter(None, exported.output_names), exported.mutations.values())
    values = exported.replayed.values
    made = (name for op in operations for name in op.outputs)
    return [name for name in made if name in used and arrays.is_array(values.get(name))]
