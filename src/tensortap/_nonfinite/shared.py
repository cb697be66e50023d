"""Telling of a NaN or an infinity that a compiled run and its reference both produce."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from tensortap._core import arrays, errors
from tensortap._core.graph import Graph, Source
from tensortap._core.observer import Observer, Tap
from tensortap._core.outline import Input, Moment, Outline
from tensortap._core.records import Value
from tensortap._core.text import listing
from tensortap._nonfinite import kinds
from tensortap._nonfinite.kinds import Kind
from tensortap._nonfinite.tracer import Tracer
from tensortap._nonfinite.trail import Origin, Trail
from tensortap._numerics.comparison import Comparison


def warnings(comparison: Comparison, rerun: Callable[[Observer], object]) -> list[str]:
    """One for the worst kind in the results, if there is any. `rerun` repeats the compiled run."""
    actual = {name: x for name, x in comparison.actual.items() if arrays.is_array(x)}
    found = kinds.kinds_in(actual)
    both = [x for x in found if kinds.kind_of(comparison.expected.get(x)) is found[x]]
    if not both:
        return []
    kind = max(found[name] for name in both)
    names = listing([name for name in both if found[name] is kind], most=3)
    told = f"Both the compiled model and {comparison.reference.name} have {kind.word} in {names}."
    births = _Births(kind)
    try:
        rerun(births)
    except Exception as error:
        return [f"{told} Its origin was not found: {errors.reason(error)}"]
    return [f"{told} {_birthplace(births.trail)}"]


def _birthplace(trail: Trail | None) -> str:
    if trail is None:
        return "It comes from code outside the compiled steps."
    birth = trail.birth
    if birth.origin in (Origin.ARGUMENT, Origin.GRADIENT, Origin.SAVED):
        return f"It comes in with {birth.subject or 'a value from outside the graph'}."
    op = next(iter(birth.suspects), None)
    if op is None:
        return f"It first appears in step {birth.step}."
    place = op.lines[0] if op.lines else listing(op.outputs, most=1)
    what = f"the gradient's {op.kind}" if birth.phase == "backward" else op.kind
    how = f", which gives {birth.kind.word} in {birth.subject}" * (birth.origin is Origin.OPERATION)
    return f"It first appears in {what} ({place}){how}."


class _Births(Observer):
    """Traces each graph of a call. `trail` is of the last one that returns that kind of number."""

    def __init__(self, kind: Kind) -> None:
        self.trail: Trail | None = None
        self._kind = kind
        self._steps = 0

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        source = Source(dict.fromkeys(op for kernel in graph.kernels for op in kernel.operations))
        outline = Outline(graph, source, dict.fromkeys(inputs, Input()), {}, True, {})
        tracer = _Tracer(outline, Moment(0, 0, ""), self._steps, lambda value, given: self.trail)
        tracer.on_leave = functools.partial(self._note, tracer)
        self._steps += len(graph.kernels)
        return tracer.enter(graph, inputs)

    def _note(self, tracer: Tracer, outputs: Mapping[str, Value]) -> None:
        names = [name for name, kind in kinds.kinds_in(outputs).items() if kind is self._kind]
        trails = (tracer.trail_of(name, self._kind) for name in names)
        self.trail = min(trails, key=lambda trail: trail.birth.step or 0, default=self.trail)


class _Tracer(Tracer):
    on_leave: Callable[[Mapping[str, Value]], None]

    def leave(self, outputs: Mapping[str, Value]) -> None:
        self.on_leave(outputs)
