"""Logging the kernels of compiled code among the eager operations."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from tensortap._core import lines
from tensortap._core.graph import Graph, Kernel, Source, outside_inputs
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value
from tensortap._models.pytorch.origins import CallSite
from tensortap._watch.eager.log import Log
from tensortap._watch.eager.memory import Held

if TYPE_CHECKING:
    from tensortap._watch.eager.program import EagerProgram

_ANY_DRAW = 1  # a kernel has no generator to read


class _Logged(NamedTuple):
    """One value of a kernel, as an operation."""

    name: str
    site: int
    place: CallSite
    reads: tuple[str, ...]
    draws: bool


class KernelRecorder(Observer):
    """The observer that logs each value of a kernel with the operations that are fused into it."""

    def __init__(self, log: Log, program: EagerProgram) -> None:
        self.log, self.program = log, program
        self._logged: weakref.WeakKeyDictionary[Kernel, list[_Logged]] = weakref.WeakKeyDictionary()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        values: dict[str, Held] = {}
        with self.program.unseen():
            place = self.program.places.here(torch._C._current_autograd_node())
            for name, tensor in inputs.items() if self.program.is_following else ():
                if isinstance(tensor, torch.Tensor):
                    values[name] = self.log.read(tensor, place)[0]
                    self.log.memory(tensor)[0].is_doubted = name in graph.overwritten
        return _KernelTap(self, graph, values)

    def logged(self, graph: Graph, kernel: Kernel) -> list[_Logged]:
        if kernel not in self._logged:
            self._logged[kernel], source, held = [], Source(kernel.operations), set[str]()
            for name in (x for x in (*kernel.producers, *kernel.holds) if x in kernel.holds):
                if name not in held:
                    behind = source.behind([name], held)[::-1]
                    kinds = tuple(op.kind for op in behind if op.inputs and not op.moves)
                    stack = lines.merge(op.lines for op in behind) or kernel.lines
                    place = CallSite(stack, behind[0].module if behind else None, graph.phase)
                    kind = next(iter(kinds), kernel.label or "copy")
                    site = self.log.site(kind, place, kinds or (kind,), is_builtin=False)
                    draws = any(op.nature == "random" for op in behind)
                    reads = outside_inputs(behind)
                    self._logged[kernel].append(_Logged(name, site, place, reads, draws))
                    held.add(name)
        return self._logged[kernel]


class _KernelTap(Tap):
    def __init__(self, recorder: KernelRecorder, graph: Graph, values: dict[str, Held]) -> None:
        self._recorder, self._graph, self._values = recorder, graph, values

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        log, program, known = self._recorder.log, self._recorder.program, self._values
        with program.unseen():
            for each in self._recorder.logged(self._graph, kernel) if program.is_following else ():
                if isinstance(tensor := values[each.name], torch.Tensor):
                    inputs = [known[name] for name in each.reads if name in known]
                    known[each.name] = held = log.written(tensor, each.place)
                    log.add(each.site, inputs, [held], draw=_ANY_DRAW * each.draws)
