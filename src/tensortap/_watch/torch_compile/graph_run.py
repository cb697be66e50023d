"""One run of one of Inductor's graphs, as a watch sees it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from tensortap._compilers.inductor.runtime import ObservedCall, plain
from tensortap._core.observer import Observer
from tensortap._core.results import NoReference, Results
from tensortap._models.pytorch.apart import Apart, effects_as_errors
from tensortap._models.pytorch.draws import Draws
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.sharing import Sharing
from tensortap._watch.torch_compile.eager import NOT_TWICE, Eager, GraphInputs
from tensortap._watch.torch_compile.kept import KeptCall, kept_kernel
from tensortap._watch.torch_compile.memory import exact_copy, is_readable
from tensortap._watch.torch_compile.wiring import Wiring


class GraphRun:
    """The `Execution` of one graph. A backward one has in `forward` what its forward ran on."""

    def __init__(
        self,
        compiled: ObservedCall,
        wiring: Wiring,
        arguments: list[Any],
        eager: Eager,
        forward: GraphInputs | None = None,
    ) -> None:
        self.outline = wiring.outline
        self.kept: GraphInputs | None = None
        self.outputs: Any = None
        self.results: Results = {}
        self._compiled = compiled
        self._wiring = wiring
        self._arguments = arguments
        self._eager = eager
        self._forward = forward

    def keep_inputs(self) -> None:
        if self.outline.repeatable:
            inputs = _writable(self._wiring, self._named())
            self.kept = GraphInputs(self._wiring, inputs, Draws())

    def _named(self) -> dict[str, Any]:
        return dict(
            zip(self._compiled.translation.inputs, map(plain, self._arguments), strict=True)
        )

    def run(self, observer: Observer | None) -> Results:
        changed = _changed(self._wiring, self._named())
        if self.kept and self._wiring.may_draw:
            with self.kept.draws.recorded():
                self.outputs = self._compiled.run(self._arguments, observer)
            self.kept.draws.end = RandomState()
            self.kept.draws.pass_on()
        else:
            self.outputs = self._compiled.run(self._arguments, observer)
        outputs = {x.name: plain(self.outputs[x.position]) for x in self._wiring.outputs}
        self.results = outputs | changed
        return self.results

    @property
    def rerun(self) -> Callable[[Observer | None], Results] | None:
        return functools.partial(_rerun, self._compiled, self.kept) if self.kept else None

    @property
    def kernel_as_model(self) -> Callable[..., KeptCall]:
        return functools.partial(kept_kernel, self._compiled.translation, self._eager.settings)

    def reference(self) -> Results:
        forward, backward = self._runs()
        graphs = [*forward.draws.graphs, *(backward.draws.graphs if backward else ())]
        record = dataclasses.replace(forward.draws, graphs=graphs)
        return self._eager.results(forward, backward, Sharing(record))

    def _runs(self) -> tuple[GraphInputs, GraphInputs | None]:
        is_forward = self.outline.graph.phase == "forward"
        forward, backward = (self.kept, None) if is_forward else (self._forward, self.kept)
        if self.kept is None or forward is None:
            raise NoReference(NOT_TWICE)
        return forward, backward


def _writable(wiring: Wiring, inputs: Results) -> dict[str, Any]:
    return {**inputs, **{name: exact_copy(inputs[name]) for name in wiring.changed}}


def _changed(wiring: Wiring, inputs: Results) -> dict[str, Any]:
    mutated = wiring.outline.mutated
    return {name: inputs[x] for name, x in mutated.items() if is_readable(inputs[x])}


def _rerun(compiled: ObservedCall, kept: GraphInputs, observer: Observer | None) -> Results:
    inputs, wiring = _writable(kept.wiring, kept.inputs), kept.wiring
    changed, arguments = _changed(wiring, inputs), list(inputs.values())
    del inputs
    apart = Apart(kept.draws.start) if wiring.may_draw else contextlib.nullcontext()
    with (
        effects_as_errors(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        Draws().recorded(),
        apart,
    ):
        outputs = compiled.run(arguments, observer)
    return {x.name: outputs[x.position] for x in wiring.outputs} | changed
