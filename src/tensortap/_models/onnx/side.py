"""An ONNX model as one side of a comparison."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import onnx

from tensortap._core import decoders
from tensortap._core.dataflow import Dataflow, constant
from tensortap._core.graph import Source
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.side import Narrowness, Parameters, Side
from tensortap._core.subject import Call
from tensortap._models.onnx import branches, inputs, levels, nodes, traits
from tensortap._models.onnx.graph import OnnxGraph, results_of

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class OnnxSide(Side):
    def __init__(self, model: Any, title: str) -> None:
        super().__init__(model, title)
        self.graph = graph = OnnxGraph(model)
        self.title = self.title if self.path else "an ONNX model"
        self._types = {value.name: value.type for value in inputs.declared(graph.proto)}
        defaults = nodes.stored(graph.proto.graph)
        optional = {x for x, kind in self._types.items() if kind.HasField("optional_type")}
        names = sorted(self._types, key=lambda name: name in defaults)
        required = set(names) - defaults.keys() - optional
        specs = inputs.input_specs(graph.proto) if decoders.IDS in names else ()
        self.parameters = Parameters(names, required, specs=specs)
        types = [tensor.data_type for tensor in graph.proto.graph.initializer]
        types += [kind.tensor_type.elem_type for kind in self._types.values()]
        types += [nodes.attributes(node)["to"] for node in graph.nodes if node.op_type == "Cast"]
        quantized = sum(map(traits.is_quantized, nodes.walk(graph.nodes)))
        self.narrowness = Narrowness(quantized, sum(kind in _HALVES for kind in types))

    def draws(self) -> bool:
        return any(op.nature == "random" for op in self.graph.source.operations)

    def turn_to(self, call: Call) -> None:
        named = {**dict(zip(self.parameters.names, call.args, strict=False)), **call.kwargs}
        self.call = Call((), {name: self._fit(name, value) for name, value in named.items()})
        self.feed = self.graph.feed(self.call)

    def _fit(self, name: str, value: Value) -> Value:
        kind = self._types[name]
        return (
            self.fitted(name, value, inputs.dtype_of(kind)) if kind.tensor_type.elem_type else value
        )

    def results(self) -> Results:
        return results_of(self.graph.reference(self.feed))

    def dataflow(self) -> Dataflow:
        taken = branches.as_taken(self.graph, self.graph.with_defaults(self.feed))
        return self.dataflow_of(levels.spelled_out(taken) if self.narrowness.quantized else taken)

    def dataflow_of(self, graph: OnnxGraph) -> Dataflow:
        """That of the model's own graph, or of one that computes the same."""
        given = graph.with_defaults(self.feed)
        defaults = (constant(name, given.__getitem__) for name in given if name not in self.feed)
        source = Source([*defaults, *graph.source.operations])
        flow = Dataflow(source, self.feed, {name: name for name in graph.output_names})
        if not self.narrowness.quantized:
            return flow
        mistakes = functools.partial(levels.other_grids, graph)
        declared = levels.levels_of(graph, flow.variables)
        return dataclasses.replace(flow, levels=declared, mistakes=mistakes)
