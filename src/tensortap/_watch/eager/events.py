"""Handing eager values to the callbacks and the recording, as a kernel's are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensortap._core.graph import Graph, Kernel, as_operation
from tensortap._core.observer import Observer
from tensortap._watch.eager.follower import CallbackFailed, Follower
from tensortap._watch.eager.operators import Dispatched
from tensortap._watch.torch_compile.memory import is_readable

if TYPE_CHECKING:
    from tensortap._watch.eager.program import EagerProgram


class EventFollower(Follower):
    """The follower that presents each operator as a graph of one step, named after its kind."""

    def __init__(self, program: EagerProgram) -> None:
        self._program = program
        self._graphs: dict[object, Graph] = {}
        self._observer: Observer | None = None  # of this stretch

    def after(self, call: Dispatched, noted: object) -> None:
        watch, kind, place = self._program.watch, call.operator.kind, call.place
        if call.operator.is_collective or not call.outputs or not is_readable(call.outputs[0]):
            return
        if (graph := self._graphs.get(key := (kind, id(place)))) is None:
            operation = as_operation(kind, place.lines, place.module)
            graph = self._graphs[key] = Graph((Kernel((kind,), (operation,)),), place.phase)
            watch.note_graph(graph)
        self._observer = self._observer or watch.eager_observer(self._program.moment)
        try:
            self._observer.enter(graph, {}).step(graph.kernels[0], {kind: call.outputs[0]}, None)
        except Exception as error:
            raise CallbackFailed from error

    def ended(self, has_step: bool) -> None:
        self._observer = None
