"""A few operations cut out as a model of their own, and the script that rebuilds it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import onnx
import onnx.parser
import onnx.printer

from tensortap._core import arrays, dataflow, literals
from tensortap._core.errors import Error
from tensortap._core.experiments import Code
from tensortap._core.graph import Operation, Source, outside_inputs
from tensortap._core.model import Fragment
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node, Proto

_MOST_TEXT_LINES = 40
_PATH = "from pathlib import Path"


def _code(model: Proto, tensors: Mapping[str, Value], running: Code) -> Code:
    """Put the definitions of `model`, `feed` and `expected` before `running`."""
    if not all(map(arrays.is_array, tensors.values())):
        raise Error("the smallest failing part takes or returns a sequence")
    bare = nodes.assemble(model, model.graph.node, model.graph.input, model.graph.output)
    if text := _as_text(bare):
        lines = ['model = onnx.parser.parse_model("""', *text.splitlines(), '""")']
        defining = Code(lines, ["import onnx.parser"])
    else:
        lines = ['model = onnx.load(Path(__file__).with_suffix(".model.onnx"))']
        defining = Code(lines, [_PATH], data={".model.onnx": bare.SerializeToString()})
    lines = [
        "feed = {value.name: data.pop(value.name) for value in model.graph.input}",
        "expected = [data.pop(value.name) for value in model.graph.output]",
        "model.graph.initializer.extend(onnx.numpy_helper.from_array(data[x], x) for x in data)",
        "",
    ]
    sorting = Code(lines, ["import onnx"], [f"onnx {onnx.__version__}"])
    return defining + _data(tensors) + sorting + running


def _data(tensors: Mapping[str, Value]) -> Code:
    in_numpy = all(x.dtype.kind in "biuf" and x.dtype.isbuiltin == 1 for x in tensors.values())
    if in_numpy and literals.fit_inline(tensors.values()):
        items = (
            f'    {name!r}: np.array({literals.numbers_of(x)}, "{x.dtype}"),'
            for name, x in tensors.items()
        )
        return Code(["data = {", *items, "}"], ["import numpy as np"])
    store = onnx.GraphProto(
        initializer=[onnx.numpy_helper.from_array(v, name) for name, v in tensors.items()]
    )
    lines = [
        'data_file = Path(__file__).with_suffix(".data.pb")',
        "stored = onnx.GraphProto.FromString(data_file.read_bytes()).initializer",
        "data = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}",
    ]
    return Code(lines, [_PATH], data={".data.pb": store.SerializeToString()})


def _as_text(model: Proto) -> str | None:
    """The model in ONNX's text syntax, if that is short, exact and inert inside a string."""
    text: str = onnx.printer.to_text(model).strip()
    lines = text.split("\n")
    if len(lines) > _MOST_TEXT_LINES or "\\" in text or '"""' in text:
        return None
    if not all(line.isprintable() for line in lines):
        return None
    try:
        parsed = onnx.parser.parse_model(text)
    except onnx.parser.ParseError:
        return None

    def meaning(proto: Proto) -> list[object]:
        return [(n.op_type, n.input[:], n.output[:], n.attribute[:]) for n in proto.graph.node]

    return text if meaning(parsed) == meaning(model) else None


def _clear_notes(message: Proto) -> None:
    """At any depth. They hold the paths and the source of the exporting program, or anything."""
    for field in message.DESCRIPTOR.fields:
        if field.name in ("doc_string", "metadata_props"):
            message.ClearField(field.name)
        elif field.message_type:
            value = getattr(message, field.name)
            is_one = hasattr(value, "DESCRIPTOR")
            for part in [value] * message.HasField(field.name) if is_one else value:
                _clear_notes(part)


class GraphCutter:
    """A cutter of fragments out of one graph, for one feed."""

    def __init__(self, model: OnnxGraph, feed: Mapping[str, Value]) -> None:
        self._model = model
        self._known = model.with_defaults(feed)
        self._negations: dict[Operation, Node] = {}

    @functools.cached_property
    def _static(self) -> set[str]:
        """The values that a compiler can work out from constants and shapes alone."""
        static: set[str] = set()
        for op in self._model.source.operations:
            if op.kind in ("Shape", "Size") or (not op.nature and static.issuperset(op.inputs)):
                static.update(op.outputs)
        return static

    def negation_for(self, op: Operation) -> Operation | None:
        """As in `Cutter`."""
        if len(op.outputs) > 1:
            return None
        values = self._model.compute([*op.outputs, *op.inputs], self._known)
        result, variables = values[op.outputs[0]], (x for x in op.inputs if x not in self._static)
        alike = [x for x in variables if arrays.describe(values[x]) == arrays.describe(result)]
        if not (alike and arrays.is_inexact(result)):
            return None
        node = onnx.helper.make_node("Neg", alike[:1], op.outputs)
        self._negations[negation := self._model.operation_of(node)] = node
        return negation

    def cut(self, operations: Sequence[Operation]) -> Fragment:
        """`operations` are the model's own, in order. Constants may be left out."""
        computing = [op for op in operations if op.outputs[0] in self._model.producers]
        outside = outside_inputs(computing)
        given = self._model.compute(outside, self._known)
        self._known.update((name, given[name]) for name in outside if name in self._model.producers)
        constants = {
            name: value
            for name, value in given.items()
            if name in self._static and arrays.is_array(value)
        }
        feed = {name: value for name, value in given.items() if name not in constants}
        read = {name for op in computing for name in op.inputs} - {*self._model.output_names}
        ends = [name for name in Source(computing).producers if name not in read]
        found = dict(dataflow.stream(Source(computing), ends, given))
        expected = {name: found[name] for name in ends}
        model = nodes.assemble(
            self._model.proto,
            [self._negations.get(op) or self._model.producers[op.outputs[0]] for op in computing],
            nodes.declare(feed),
            nodes.declare(expected),
            [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
        )
        for node in nodes.walk(model.graph.node):
            node.ClearField("name")
        _clear_notes(model)
        used = {"", *(node.domain for node in nodes.walk(model.graph.node))}
        if not model.functions:
            del model.opset_import[:]
            model.opset_import.extend(o for o in self._model.proto.opset_import if o.domain in used)
        code = functools.partial(_code, model, {**given, **expected})
        return Fragment(model, Call((), feed), given, expected, code)
