"""A few operations cut out as a model of their own, and the script that rebuilds it."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx.parser
import onnx.printer

from tensortap._backends.onnx_source import nodes
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnx_source.nodes import Proto
from tensortap._core import arrays
from tensortap._core.graph import Operation, Source, outside_inputs
from tensortap._core.records import Value

_MOST_TEXT_LINES = 40


@dataclass(frozen=True)
class Excerpt:
    """A small model, inputs on the reference's values, and the outputs that it should give."""

    model: Proto
    feed: Mapping[str, Value]
    constants: Mapping[str, Value]
    expected: Mapping[str, Value]

    def builder(self) -> tuple[list[str], dict[str, bytes]]:
        """Code that defines `model`, `feed` and `expected`, and the files that it reads.

        It needs `onnx`, `onnx.parser` and `Path` imported.
        """
        tensors = {**self.feed, **self.constants, **self.expected}
        store = onnx.GraphProto(
            initializer=[onnx.numpy_helper.from_array(v, name) for name, v in tensors.items()]
        )
        files = {".data.pb": store.SerializeToString()}
        bare = nodes.assemble(
            self.model, self.model.graph.node, self.model.graph.input, self.model.graph.output
        )
        text = _as_text(bare)
        if text is None:
            files[".model.onnx"] = bare.SerializeToString()
            code = ['model = onnx.load(Path(__file__).with_suffix(".model.onnx"))']
        else:
            code = ['model = onnx.parser.parse_model("""', *text.splitlines(), '""")']
        return [
            *code,
            'data_file = Path(__file__).with_suffix(".data.pb")',
            "stored = onnx.GraphProto.FromString(data_file.read_bytes()).initializer",
            "data = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in stored}",
            "feed = {value.name: data.pop(value.name) for value in model.graph.input}",
            "expected = {value.name: data.pop(value.name) for value in model.graph.output}",
            "model.graph.initializer.extend(tensor for tensor in stored if tensor.name in data)",
        ], files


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


class Cutter:
    """Cuts excerpts out of one model for one feed."""

    def __init__(self, model: OnnxModel, feed: Mapping[str, Value]) -> None:
        self._model = model
        self._known = model.with_defaults(feed)

    @functools.cached_property
    def _static(self) -> set[str]:
        """The values that a compiler can work out from constants and shapes alone."""
        static: set[str] = set()
        for op in self._model.source.operations:
            if op.kind in ("Shape", "Size") or (not op.nature and static.issuperset(op.inputs)):
                static.update(op.outputs)
        return static

    def cut(self, operations: Sequence[Operation]) -> Excerpt:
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
        expected = self._model.compute(ends, given)
        model = nodes.assemble(
            self._model.proto,
            [self._model.producers[op.outputs[0]] for op in computing],
            nodes.declare(feed),
            nodes.declare(expected),
            [onnx.numpy_helper.from_array(value, name) for name, value in constants.items()],
        )
        for node in model.graph.node:
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
        used = {"", *(node.domain for node in nodes.walk(model.graph.node))}
        if not model.functions:
            del model.opset_import[:]
            model.opset_import.extend(o for o in self._model.proto.opset_import if o.domain in used)
        return Excerpt(model, feed, constants, expected)
