"""Running the models that mix the nodes of a float model with those of its lowered copy."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from tensortap._compilers.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._compilers.onnxruntime.sessions import Session
from tensortap._core.arrays import Array
from tensortap._core.model import Feed, Outputs
from tensortap._core.records import Value
from tensortap._core.temporary import Folder
from tensortap._models.onnx import nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node, Proto

_PAGE = 4096  # bytes
_STAGES = 6
_FEWEST_BRANCHES = 4  # in a stage


class MixedRunner:
    """The sessions for such models. Their weights lie in one file, so that none is held twice."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options, self._folder = Options.of(options), Folder()
        self._tensors: dict[str, Proto] = {}
        self.close = self._folder.close

    def weight(self, graph: OnnxGraph, name: str, new_name: str) -> Proto:
        """An initializer of `graph` for such a model."""
        if new_name not in self._tensors:
            weight = graph.weight(name, aligned=False)
            is_large = weight.dtype.kind in "biuf" and weight.nbytes >= _PAGE
            store = self._in_file if is_large else onnx.numpy_helper.from_array
            self._tensors[new_name] = store(weight, new_name)
        return self._tensors[new_name]

    def _in_file(self, weight: Array, name: str) -> Proto:
        kind = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
        tensor = onnx.TensorProto(name=name, data_type=kind, dims=weight.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        with (self._folder.path / "weights").open("ab") as file:
            file.write(bytes(-file.tell() % _PAGE))
            place = {"location": "weights", "offset": file.tell(), "length": weight.nbytes}
            file.write(np.ascontiguousarray(weight).data)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor

    def plain(self, model: Proto) -> Callable[[Feed], Outputs]:
        """A session as a user would make it, as a function."""
        session = Session(model, self._options, folder=self._folder.path)
        return lambda feed: dict(zip(session.output_types, session.run(feed), strict=True))

    def in_stages(self, model: Proto) -> Stages:
        # In a branch, an optimizer would take a quantized product for a weight-only one.
        options = self._options.at_level(UNOPTIMIZED)
        return Stages(model, lambda part: Session(part, options, folder=self._folder.path))


class Stages:
    """A model as several sessions in a row, so that a run can start where it first differs.

    `model` has its nodes in order. It is cut at its `If` nodes.
    """

    def __init__(self, model: Proto, open_session: Callable[[Proto], Session]) -> None:
        self._model, self._open = model, open_session
        branches = sum(node.op_type == "If" for node in model.graph.node)
        each, seen = max(-(-branches // _STAGES), _FEWEST_BRANCHES), 0
        self._bodies: list[list[Node]] = [[]]
        for node in model.graph.node:
            self._bodies += [[]] * (node.op_type == "If" and seen > 0 and seen % each == 0)
            self._bodies[-1].append(node)
            seen += node.op_type == "If"
        self.stage_of = {
            name: stage
            for stage, body in enumerate(self._bodies)
            for node in body
            for name in nodes.yields(node)
        }
        self._reads = [
            dict.fromkeys(
                x for node in body for x in nodes.reads(node) if self.stage_of.get(x) != at
            )
            for at, body in enumerate(self._bodies)
        ]
        self._sessions: dict[int, Session] = {}

    def run(self, given: Feed, start: int = 0) -> Outputs:
        """All values that pass between stages. `given` has those from before `start`."""
        values = dict(given)
        for stage in range(start, len(self._bodies)):
            feed = {name: values[name] for name in self._reads[stage] if name in values}
            if stage not in self._sessions:
                self._sessions[stage] = self._open(self._part(stage, feed))
            session = self._sessions[stage]
            values.update(zip(session.output_types, session.run(feed), strict=True))
        return values

    def _part(self, stage: int, feed: Mapping[str, Value]) -> Proto:
        graph = self._model.graph
        declared = {value.name: value for value in graph.input}
        wanted = {value.name for value in graph.output}.union(*self._reads[stage + 1 :])
        outputs = [x for node in self._bodies[stage] for x in nodes.yields(node) if x in wanted]
        return nodes.assemble(
            self._model,
            self._bodies[stage],
            [declared.get(name) or _of_any_shape(name, value) for name, value in feed.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            (tensor for tensor in graph.initializer if tensor.name in self._reads[stage]),
        )


def _of_any_shape(name: str, value: Value) -> Proto:
    [declared] = nodes.declare({name: value})
    if declared.type.HasField("tensor_type"):
        declared.type.tensor_type.ClearField("shape")
    return declared
