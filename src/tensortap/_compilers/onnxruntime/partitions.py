"""The parts into which the runtime splits a model for providers that compile."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

import onnx

from tensortap._compilers.onnxruntime.options import Options
from tensortap._compilers.onnxruntime.sessions import Session
from tensortap._models.onnx import nodes, saving
from tensortap._models.onnx.graph import OnnxGraph


def steps(graph: OnnxGraph, options: Options) -> Sequence[Sequence[str]]:
    """For each partition in order, the values that leave it. A node on the CPU is one of its own.

    There are none before ONNX Runtime 1.24, which does not tell its partitions.
    """
    owners = _owners(graph, options)
    leaving: dict[int, dict[str, None]] = {}
    order = graphlib.TopologicalSorter[int]()
    for name in graph.output_names:
        if name in owners:
            leaving.setdefault(owners[name], {})[name] = None
            order.add(owners[name])
    for node in graph.nodes:
        reader = owners.get(node.output[0])
        for name in nodes.reads(node):
            if reader is not None and owners.get(name, reader) != reader:
                leaving.setdefault(owners[name], {})[name] = None
                order.add(reader, owners[name])
    return [list(leaving[owner]) for owner in order.static_order() if owner in leaving]


def with_outputs(graph: OnnxGraph, added: Sequence[str], options: Options) -> Session:
    model = graph.standalone()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
    with saving.loadable(model) as given:
        return Session(given, options)


def _owners(graph: OnnxGraph, options: Options) -> dict[str, int]:
    """The partition that yields each value, as far as the optimizers have left its node."""
    model = graph.standalone()
    for node in model.graph.node:
        node.name = node.output[0]
    with saving.loadable(model) as given:
        session = Session(given, options)
    return {
        name: index
        for index, partition in enumerate(session.partitions)
        for node in partition.get_nodes()
        if node.name in graph.producers
        for name in nodes.yields(graph.producers[node.name])
    }
