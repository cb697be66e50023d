"""Handing each graph that runs to the call that it belongs to."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from tensortap._compilers.inductor import runtime
from tensortap._models.pytorch.draws import Draws, recording
from tensortap._watch.judging import JudgedKernels
from tensortap._watch.torch_compile import backward
from tensortap._watch.torch_compile.compiled_call import CompiledCall, running_call
from tensortap._watch.torch_compile.eager import Eager, GraphInputs
from tensortap._watch.torch_compile.graph_run import GraphRun
from tensortap._watch.torch_compile.wiring import Wiring, wiring_of

_LINK = "_tensortap_link"
_FRAMES_TO_AUTOGRAD = 16


@dataclass
class _Link:
    """Left on the autograd node of a forward graph, where its backward graph finds it."""

    call: CompiledCall
    wiring: Wiring
    given: GraphInputs | None
    steps: JudgedKernels | None
    draws: Draws | None


class WatchDriver(runtime.Driver):
    """The runner of the forward and the backward graph of one captured graph."""

    def __init__(self, eager: Eager, warning: str | None) -> None:
        self._eager = eager
        self._warning = warning
        self._wirings: weakref.WeakKeyDictionary[runtime.ObservedCall, Wiring]
        self._wirings = weakref.WeakKeyDictionary()

    def drive(self, compiled: runtime.ObservedCall, arguments: list[Any]) -> Any:
        if compiled.graph.phase == "backward":
            link = getattr(torch._C._current_autograd_node(), _LINK, None)
            if link and link.call.scope.watch.is_open:
                return self._backward(link, compiled, arguments)
        elif call := running_call.get():
            return self._forward(call, compiled, arguments)
        return compiled.run(arguments, None)

    def _forward(
        self, call: CompiledCall, compiled: runtime.ObservedCall, arguments: list[Any]
    ) -> Any:
        if self._warning:
            call.scope.watch.warn(self._warning)
        node = _node_being_built()
        if compiled not in self._wirings:
            self._wirings[compiled] = wiring_of(compiled, arguments, None, node is not None)
        run = GraphRun(compiled, self._wirings[compiled], arguments, self._eager)
        steps = call.graph_check.steps if call.graph_check else None
        call.run(run, steps, is_differentiated=node is not None)
        call.note_finite(run.results)
        if node is not None:
            setattr(
                node, _LINK, _Link(call, self._wirings[compiled], run.kept, steps, recording.get())
            )
            call.awaits_backward = True
        return run.outputs

    def _backward(self, link: _Link, compiled: runtime.ObservedCall, arguments: list[Any]) -> Any:
        forward = link.given
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            link.given = None  # the node lives on for as long as the loss does
        if compiled not in self._wirings:
            self._wirings[compiled] = wiring_of(compiled, arguments, link.wiring, False)
        run = GraphRun(compiled, self._wirings[compiled], arguments, self._eager, forward)
        token = recording.set(link.draws)
        try:
            backward.current_pass().run(
                link.call, run, link.steps, forward.inputs if forward else {}
            )
        finally:
            recording.reset(token)
        return run.outputs


def _node_being_built() -> Any:
    """The `ctx` of the autograd function that AOTAutograd runs a forward graph in, if it does."""
    frame = sys._getframe(1)
    for _ in range(_FRAMES_TO_AUTOGRAD):
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            node = frame.f_locals["ctx"]
            return node if hasattr(getattr(node, "_forward_cls", None), "_aot_id") else None
        if frame.f_back is None:
            break
        frame = frame.f_back
    return None
