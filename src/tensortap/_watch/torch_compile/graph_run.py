"""One run of one of Inductor's graphs, as a watch sees it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any

from tensortap._compilers.dynamo.stages.search import StageSearch
from tensortap._compilers.inductor.runtime import ObservedCall
from tensortap._compilers.inductor.stages import STAGES
from tensortap._core.findings import Audit
from tensortap._core.observer import Observer
from tensortap._core.results import Reference, Results
from tensortap._models.pytorch.draws import Draws
from tensortap._models.pytorch.reference import EagerReference, sharing_draws
from tensortap._models.pytorch.state import RandomState
from tensortap._models.pytorch.survey import Surveyed
from tensortap._models.pytorch.traits import is_allocating
from tensortap._watch.execution import NoReference, OpenSubject
from tensortap._watch.torch_compile.eager import NOT_TWICE, Eager, GraphInputs, memory_facts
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
        self.forward = forward.wiring.outline if forward else None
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
            self.kept = GraphInputs(self._wiring, self._writable(self._named()), Draws())

    def _named(self) -> dict[str, Any]:
        return dict(zip(self._compiled.translation.inputs, self._arguments, strict=True))

    def _writable(self, inputs: Results) -> dict[str, Any]:
        return {**inputs, **{name: exact_copy(inputs[name]) for name in self._wiring.changed}}

    def run(self, observer: Observer | None) -> Results:
        mutated = self.outline.mutated
        inputs = self._named() if mutated else {}
        results = {name: inputs[x] for name, x in mutated.items() if is_readable(inputs[x])}
        del inputs
        if self.kept and self._wiring.may_draw:
            with self.kept.draws.recorded():
                self.outputs = self._compiled.run(self._arguments, observer)
            self.kept.draws.end = RandomState()
        else:
            self.outputs = self._compiled.run(self._arguments, observer)
        self.results = {x.name: self.outputs[x.position] for x in self._wiring.outputs} | results
        return self.results

    def rerun(self, observer: Observer) -> None:
        assert self.kept is not None
        now = RandomState() if self._wiring.may_draw else None
        if now:
            self.kept.draws.start.restore()
        try:
            self._compiled.run(list(self._writable(self.kept.inputs).values()), observer)
        finally:
            if now:
                now.restore()

    def facts(self) -> Results:
        if self.kept is None or self.outline.graph.phase == "backward":
            return {}
        titled = {self.outline.title(name): value for name, value in self.results.items()}
        return memory_facts(self._wiring, self.kept.inputs, titled)

    def reference(self) -> Reference:
        forward, backward = self._runs()
        graphs = [*forward.draws.graphs, *(backward.draws.graphs if backward else ())]
        record = dataclasses.replace(
            forward.draws, graphs=graphs, end=forward.draws.end or forward.draws.start
        )
        found = sharing_draws(functools.partial(self._eager.results, forward, backward), record)
        has_fresh_memory = any(is_allocating(op.kind) for op in self.outline.source.operations)
        unwritten = Surveyed.by(found.run_inside).unwritten if has_fresh_memory else {}
        return dataclasses.replace(found, coarsest=self._wiring.coarsest, unwritten=unwritten)

    def earlier_stages(self, reference: Reference, wrong: Collection[str]) -> Iterator[Audit]:
        assert isinstance(reference, EagerReference)
        run_with = functools.partial(self._eager.results, *self._runs(), False, ())
        # The reference is the captured graph itself, so Dynamo's stage would show nothing.
        yield StageSearch(reference, run_with, self._eager.paths, wrong).earliest(STAGES[1:])

    def keep_call(self) -> OpenSubject:
        return self._eager.keep(self._runs()[0])

    def _runs(self) -> tuple[GraphInputs, GraphInputs | None]:
        is_forward = self.outline.graph.phase == "forward"
        forward, backward = (self.kept, None) if is_forward else (self._forward, self.kept)
        if self.kept is None or forward is None:
            raise NoReference(NOT_TWICE)
        return forward, backward
