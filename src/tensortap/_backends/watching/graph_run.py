"""One run of one of Inductor's graphs, as a watch sees it."""

from __future__ import annotations

from typing import Any

from tensortap._backends.inductor.runtime import ObservedCall
from tensortap._backends.pytorch.state import RandomState
from tensortap._backends.watching.eager import Eager, Inputs
from tensortap._backends.watching.memory import exact_copy, is_readable
from tensortap._backends.watching.wiring import Wiring
from tensortap._core.observer import Observer
from tensortap._core.subject import Results
from tensortap._watch.execution import NoReference


class GraphRun:
    """`forward` is the graph and the kept inputs that a backward graph belongs to."""

    def __init__(
        self,
        compiled: ObservedCall,
        wiring: Wiring,
        arguments: list[Any],
        eager: Eager,
        forward: tuple[Wiring, Inputs] | None = None,
    ) -> None:
        self.outline = wiring.outline
        self.forward = forward[0].outline if forward else None
        self.kept: dict[str, Any] = {}
        self.outputs: Any = None
        self.results: Results = {}
        self._compiled = compiled
        self._wiring = wiring
        self._arguments = arguments
        self._eager = eager
        self._forward = forward
        self._random: RandomState | None = None

    def keep_inputs(self) -> None:
        if self.outline.repeatable:
            self.kept = self._writable(self._named())
            self._random = RandomState() if self._wiring.may_draw else None

    def _named(self) -> dict[str, Any]:
        return dict(zip(self._compiled.translation.inputs, self._arguments, strict=True))

    def _writable(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {name: exact_copy(inputs[name]) for name in self._wiring.changed}

    def run(self, observer: Observer | None) -> Results:
        mutated = self.outline.mutated
        inputs = self._named() if mutated else {}
        results = {name: inputs[x] for name, x in mutated.items() if is_readable(inputs[x])}
        del inputs
        self.outputs = self._compiled.run(self._arguments, observer)
        self.results = {x.name: self.outputs[x.position] for x in self._wiring.outputs} | results
        return self.results

    def rerun(self, observer: Observer) -> None:
        now = RandomState()
        if self._random:
            self._random.restore()
        try:
            self._compiled.run(list(self._writable(self.kept).values()), observer)
        finally:
            if self._random:
                now.restore()

    def reference(self, precise: bool = False) -> Results:
        if self.outline.graph.phase == "forward":
            return self._eager.forward(self._wiring, self.kept, precise)
        if not self.outline.repeatable or self._forward is None:
            raise NoReference("a collective or another effect must not be run twice")
        return self._eager.backward(self._forward, self._wiring, self.kept, precise)
