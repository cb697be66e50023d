"""Cutting some operations out of an exported program, as a small module with its own source."""

from __future__ import annotations

import functools
import io
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch.fx import Node

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, execute
from tensortap._core.findings import Finding
from tensortap._core.graph import Operation, Source, outside_inputs
from tensortap._core.model import Cutter, Fragment
from tensortap._core.records import Value
from tensortap._core.replay import Replay
from tensortap._core.subject import Call
from tensortap._models.exported.program import Exported
from tensortap._models.exported.trace import EagerTrace
from tensortap._models.pytorch import code, reference, script
from tensortap._models.pytorch.code import Identifiers, tuple_of
from tensortap._models.pytorch.model import TorchModel

_DATA_SUFFIX = ".data.pt"
_RESERVED = ("self", "data", *dir(torch.nn.Module()))
_HOLDING = {False: 'self.register_buffer("{0}", data["{0}"])', True: 'self.{0} = data["{0}"]'}


class Form(Protocol):
    """A PyTorch model as operations on known values: an export of it, or an eager trace."""

    source: Source
    nodes: dict[Operation, Node]
    weights: dict[str, Value]
    attributes: set[str]  # the weights that are neither parameters nor buffers

    @property
    def used_outside(self) -> Collection[str]:
        """The values that the model returns or leaves behind."""

    @property
    def replayed(self) -> Replay: ...

    def as_tensor(self, name: str, value: Value) -> Any: ...


def cutter(form: Form, suspects: Sequence[Operation]) -> Cutter:
    return Cutter(form.source.operations, suspects, functools.partial(_cut, form), reference.NAME)


def cutters_for_crash(
    model: TorchModel, captured: Exported | None, finding: Finding
) -> Iterator[Cutter]:
    """`captured` is the export, if there is one. The eager trace has what that leaves out."""

    def at_the_line(form: Form) -> Cutter:
        last_first = reversed(form.source.operations)
        return cutter(form, [op for op in last_first if set(op.lines[:1]) & set(finding.lines)])

    if captured:
        yield at_the_line(captured)
    yield at_the_line(EagerTrace(model))


def _cut(form: Form, operations: Sequence[Operation]) -> Fragment:
    """The operations alone, on the values that eager PyTorch gives them. Weights stay weights."""
    replayed, names = form.replayed, Identifiers(_RESERVED)
    operations = [op for op in operations if form.nodes[op].op != "get_attr"]
    tensors, lines = {}, []
    for name in outside_inputs(operations):
        if name not in replayed.values:
            raise Error(f"There is no reference for {name}: {replayed.gaps[name]}.")
        value = replayed.values[name]
        if arrays.is_array(value):
            tensors[name] = form.as_tensor(name, value).clone()
        elif isinstance(value, torch.fx.GraphModule):
            lines += [script.function_of(names[name], value), "", ""]
        else:
            names.spelling[name] = code.literal(value, str)
    weights = {names[name]: name in form.attributes for name in tensors if name in form.weights}
    inputs = [names[name] for name in tensors if name not in form.weights]
    data = {names[name]: tensor for name, tensor in tensors.items()}
    names.spelling.update({n: f"self.{names[n]}" for n in tensors if n in form.weights})

    body = [_statement(op, form.nodes[op], names) for op in operations]
    outputs = _results(form, operations)
    results = [names[name] for name in outputs]
    lines += ["class Model(torch.nn.Module):"]
    if weights:
        lines += ["    def __init__(self):", "        super().__init__()"]
        lines += [f"        {_HOLDING[is_plain].format(x)}" for x, is_plain in weights.items()]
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
    is_item = node.target is operator.getitem and node.args[0].name not in op.inputs
    if is_item and len(op.inputs) == 1:
        expression = names[op.inputs[0]]
    else:
        expression = script.expression(node, lambda source: names[source.name])
    targets = [names[name] for name in op.outputs]
    if node.target is operator.setitem:
        return f"{expression}; {targets[0]} = {names[node.args[0].name]}"
    if op.outputs == (node.name,):
        return f"{targets[0]} = {expression}"
    return f"{tuple_of(targets)} = {expression}" if targets else expression


def _results(form: Form, operations: Sequence[Operation]) -> list[str]:
    """The tensors that the rest of the program uses. No others, as they would undo fusion."""
    chosen = set(operations)
    used = {name for op in form.source.operations if op not in chosen for name in op.inputs}
    used.update(form.used_outside)
    values = form.replayed.values
    made = (name for op in operations for name in op.outputs)
    return [name for name in made if name in used and arrays.is_array(values.get(name))]
