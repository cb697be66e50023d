"""An ONNX model under ONNX Runtime: run as a user would, or kernel by kernel."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from tensortap._compilers.onnxruntime import copy_nodes, heap, kernels
from tensortap._compilers.onnxruntime.buffer_map import BufferMap
from tensortap._compilers.onnxruntime.options import Options
from tensortap._compilers.onnxruntime.segments import PartialSessions
from tensortap._compilers.onnxruntime.sessions import Session
from tensortap._core.graph import Graph, Kernel
from tensortap._core.observer import Observer
from tensortap._core.records import Value
from tensortap._core.temporary import Folder
from tensortap._models.onnx import nodes, saving, traits
from tensortap._models.onnx.graph import OnnxGraph

_SMALLEST_EXTERNAL_BYTES = 4096  # shape inference reads small constants, and only from the graph


def plain_session(model: OnnxGraph, options: Options) -> Session:
    with saving.loadable(model.as_given) as given:
        return Session(given, options)


class OptimizedGraph:
    """The graph that the optimizers make of a model, ready to be observed."""

    def __init__(self, model: OnnxGraph, options: Options) -> None:
        self._model = model
        self._options = options
        self._temporary = Folder()
        self._folder, self.close = self._temporary.path, self._temporary.close
        self.optimized = self._optimize()
        self.keeps_draws = True  # it draws the numbers that a plain session does
        buffer_map = BufferMap(model, self.optimized)
        self._segments = PartialSessions(
            self.optimized, buffer_map.blocked(), self._indices(), options, self._folder
        )
        types = {name: text for part in self._segments.all for name, text in part.types.items()}
        self._placed = kernels.place(buffer_map, types)
        self.graph = Graph(tuple(x.kernel for x in self._placed), precision=options.precision)

    def _indices(self) -> dict[int, int]:
        """For the position of each random node, its index in a plain session, if known."""
        given = (node for node in self._model.proto.graph.node if node.op_type != "Constant")
        own = {(node.op_type, *node.output): index for index, node in enumerate(given)}
        found = {}
        for position, node in enumerate(self.optimized.nodes):
            if not traits.draws([node]) or "seed" in nodes.attributes(node):
                continue
            index = own.get((node.op_type, *node.output))
            # The runtime numbers the nodes of a function as it inlines them.
            if index is None or self._model.had_functions:
                self.keeps_draws = False
            else:
                found[position] = index
        return found

    def _optimize(self) -> OnnxGraph:
        path = self._folder / "optimized.onnx"
        settings: Any = self._options.for_session()
        settings.optimized_model_filepath = str(path)
        for key, value in [
            ("optimized_model_external_initializers_file_name", "optimized.data"),
            ("optimized_model_external_initializers_min_size_in_bytes", _SMALLEST_EXTERNAL_BYTES),
            ("disable_prepacking", 1),  # this session never runs
        ]:
            settings.add_session_config_entry(f"session.{key}", str(value))
        # The runtime would inline local functions too, but under names that tell nothing.
        inlined = self._model.had_functions
        with saving.loadable(
            self._model.standalone() if inlined else self._model.as_given
        ) as given:
            Session(given, self._options, settings)
        if self._options.providers != Options.providers:
            copy_nodes.remove_from(path)
        return OnnxGraph(path)

    @functools.cached_property
    def folded(self) -> dict[str, Value]:
        """The outputs that the optimizers computed in advance."""
        fed = {value.name for value in self._model.proto.graph.input}
        stored = {*self.optimized.output_names} - fed - self.optimized.producers.keys()
        return {name: self.optimized.weight(name) for name in stored}

    def kernel_served_by(self, position: int) -> Kernel:
        """The nearest kernel from a step on that computes a value of the model from its result."""
        reached = {*self._placed[position].node.output}
        for placed in self._placed[position + 1 :]:
            if not reached.isdisjoint(placed.node.input):
                if any(not op.internal for op in placed.kernel.operations):
                    return placed.kernel
                reached.update(placed.node.output)
        return self._placed[position].kernel

    def run(
        self, feed: Mapping[str, Value], observer: Observer, afresh: bool, keeps: bool
    ) -> dict[str, Value]:
        """Without `afresh`, the random nodes go on from their last run, as in one session.

        It `keeps` its sessions for a next run, or else holds the weights of one segment at a time.
        """
        live = self._model.with_defaults(feed)
        tap = observer.enter(self.graph, dict(live))
        segments = self._segments.all
        if tap.final is not None:
            segments = self._segments.through(self.graph.kernels.index(tap.final))
        for segment in segments if keeps else ():
            segment.keep_open()
        for segment in segments:
            given = {name: live[name] for name in segment.inputs}
            live.update(segment.run(given, afresh))
            seconds = segment.seconds(given) if tap.timed else {}
            del given
            for position in segment.span:
                placed = self._placed[position]
                tap.step(placed.kernel, placed.values(live), seconds.get(position))
            is_large = heap.has_large_block(live[name] for name in segment.last_use)
            for name in segment.last_use:
                del live[name]
            if is_large:
                heap.give_back_freed_memory()
        live.update((name, value.copy()) for name, value in self.folded.items())
        outputs = {name: live[name] for name in self._model.output_names}
        tap.leave(outputs)
        return outputs
