"""An IR as one side of a comparison."""

from __future__ import annotations

from typing import Any

from tensortap._compilers.openvino.ir.graph import IrGraph
from tensortap._core import decoders
from tensortap._core.dataflow import Dataflow
from tensortap._core.results import Results
from tensortap._core.side import Narrowness, Parameters, Side
from tensortap._core.subject import Call


class IrSide(Side):
    def __init__(self, model: Any, title: str) -> None:
        super().__init__(model, title)
        self.graph = graph = IrGraph(model)
        self.title = self.title if self.path else "an OpenVINO model"
        self._dtypes = {spec.name: spec.dtype for spec in graph.inputs}
        specs = graph.inputs if decoders.IDS in self._dtypes else ()
        self.parameters = Parameters(list(self._dtypes), self._dtypes.keys(), specs=specs)
        # Compressed weights are constants that a Convert unpacks.
        converts = (x for x in graph.model.get_ops() if x.get_type_name() == "Convert")
        given = (x.input_value(0) for x in converts)
        packed = [x.get_element_type() for x in given if x.get_node().get_type_name() == "Constant"]
        quantized = sum(op.nature == "quantizes" for op in graph.source.operations)
        quantized += sum(
            1 < kind.bitwidth <= 8 and kind.get_type_name() != "boolean" for kind in packed
        )
        self.narrowness = Narrowness(quantized, sum(kind.bitwidth == 16 for kind in packed))

    def draws(self) -> bool:
        return any(op.nature == "random" for op in self.graph.source.operations)

    def turn_to(self, call: Call) -> None:
        named = {**dict(zip(self.parameters.names, call.args, strict=False)), **call.kwargs}
        self.call = Call((), {k: self.fitted(k, x, self._dtypes[k]) for k, x in named.items()})
        self.feed = self.graph.feed(self.call)

    def results(self) -> Results:
        results = self.graph.compute(self.graph.output_names, self.feed)
        self.notes.update(dict.fromkeys(self.graph.notes))
        return results

    def dataflow(self) -> Dataflow:
        return Dataflow(self.graph.source, self.feed, {x: x for x in self.graph.output_names})
