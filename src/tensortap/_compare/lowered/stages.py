"""A model as several sessions in a row, so that a run can start where it first differs."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import onnx

from tensortap._compilers.onnxruntime.sessions import Session
from tensortap._core.model import Feed, Outputs
from tensortap._core.records import Value
from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Node, Proto

_STAGES = 6
_FEWEST_BRANCHES = 4  # in a stage


class Stages:
    """`model` has its nodes in order. It is cut at its `If` nodes."""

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
