"""The nodes with which the runtime moves values between the host and a provider's device."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import onnx

from tensortap._models.onnx import nodes
from tensortap._models.onnx.nodes import Proto

_TO_DEVICE, _TO_HOST = "MemcpyFromHost", "MemcpyToHost"


def remove_from(path: Path) -> None:
    """A graph that was saved with them does not load, and a session puts in its own."""
    model = onnx.load(path, load_external_data=False)
    if any(node.op_type in (_TO_DEVICE, _TO_HOST) for node in nodes.walk(model.graph.node)):
        _remove(model.graph, {})
        path.write_bytes(model.SerializeToString())


def _remove(graph: Proto, outer: Mapping[str, str]) -> None:
    """Of a copy's two ends, the one on the host has the model's name."""
    on_host = dict(outer)
    for node in list(graph.node):
        if node.op_type in (_TO_DEVICE, _TO_HOST):
            ends = (node.input[0], node.output[0])
            on_host.update([ends if node.op_type == _TO_HOST else ends[::-1]])
            graph.node.remove(node)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [on_host.get(name, name) for name in names]
        for subgraph in nodes.subgraphs(node):
            _remove(subgraph, on_host)
