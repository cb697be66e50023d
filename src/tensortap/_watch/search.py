"""Deciding which NaNs and infinities matter: those that reach a result of a call.

A healthy graph pays only for a look at its results. One with a suspect result runs again under
the tracer. The trail is kept with the result's memory, since a later graph may still clean it.
"""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from tensortap._core import arrays
from tensortap._core.outline import Input, Moment, Outline
from tensortap._core.records import Phase, Value
from tensortap._core.results import NoReference, Results
from tensortap._nonfinite import kinds
from tensortap._nonfinite.kinds import Kind
from tensortap._nonfinite.tracer import Tracer
from tensortap._nonfinite.trail import Birth, Origin, Trail
from tensortap._watch.execution import Execution

# Gives an object that lives as long as a value's memory and is shared by its views, or None.
MemoryOf = Callable[[Value], object]


class Ledger:
    """What all calls of one watch know. It keeps no value alive."""

    def __init__(self, memory_of: MemoryOf) -> None:
        self.memory_of = memory_of
        self._trails: weakref.WeakKeyDictionary[object, Trail] = weakref.WeakKeyDictionary()
        # A mask is in every call, and is traced only in the first.
        self.masks: weakref.WeakKeyDictionary[Outline, dict[str, Trail]]
        self.masks = weakref.WeakKeyDictionary()

    def get(self, value: Value) -> Trail | None:
        memory = self.memory_of(value)
        return None if memory is None else self._trails.get(memory)

    def put(self, value: Value, trail: Trail) -> None:
        if (memory := self.memory_of(value)) is not None:
            self._trails[memory] = trail

    def forget_if_whole(self, value: Value) -> None:
        """A value is finite now, which clears its memory if it fills that."""
        memory: Any = self.memory_of(value)
        if memory is not None and value.nbytes >= memory.nbytes():
            self._trails.pop(memory, None)


class Search:
    """The search within one call, its backward pass included."""

    def __init__(self, ledger: Ledger, moment: Moment) -> None:
        self._ledger = ledger
        self._moment = moment
        self._latest: dict[Phase, Trail] = {}  # for what eager code has since computed with
        self.mutated: dict[str, weakref.ref[Value]] = {}  # inputs that were left non-finite

    def continue_from(self, other: Search) -> None:
        if "backward" in other._latest:
            self._latest.setdefault("backward", other._latest["backward"])

    def tracer(self, outline: Outline, first_step: int) -> Tracer:
        def recall(value: Value, given: Input) -> Trail | None:
            trail = self._trail_of(value, outline.graph.phase, given.role != "saved")
            # What an earlier call left unused in a buffer tells nothing about this call.
            is_old = trail and trail.birth.moment != self._moment and trail.is_unused
            return None if is_old else trail

        return Tracer(outline, self._moment, first_step, recall)

    def _trail_of(self, value: Value, phase: Phase, may_guess: bool) -> Trail | None:
        trail = self._ledger.get(value)
        if trail and (not trail.birth.is_mask or kinds.kind_of(value) is not Kind.NAN):
            return trail
        latest = self._latest.get(phase)
        if not (latest and may_guess) or kinds.kind_of(value) is Kind.MINUS_INFINITY:
            return None
        return dataclasses.replace(latest, is_guess=True, is_unused=False)

    def examine(
        self, execution: Execution, results: Results, first_step: int, live: Tracer | None
    ) -> bool:
        """Trace each non-finite result of a graph that has just run. Says if there was any."""
        found = kinds.kinds_in(results)
        if not found:
            return False
        outline = execution.outline
        masks = self._ledger.masks.setdefault(outline, {})
        trails = {x: masks[x] for x in found if x in masks and found[x] is Kind.MINUS_INFINITY}
        if len(trails) < len(found):
            tracer = live or self.tracer(outline, first_step)
            if live is None and execution.rerun:
                execution.rerun(tracer)
            trails = {name: tracer.trail_of(name, kind) for name, kind in found.items()}
        alarming = {x: trail for x, trail in trails.items() if _matters(trail, results[x])}
        self._ask_eager(execution, alarming)
        for name, trail in trails.items():
            self._ledger.put(results[name], trail)
            if trail.birth.is_mask and found[name] is Kind.MINUS_INFINITY:
                masks[name] = trail
            if name in alarming and name in outline.mutated:
                self.mutated[outline.mutated[name]] = weakref.ref(results[name])
        if alarming:
            earliest = min(alarming.values(), key=lambda trail: trail.birth.step or 0)
            self._latest[outline.graph.phase] = earliest
        return True

    def _ask_eager(self, execution: Execution, trails: Mapping[str, Trail]) -> None:
        asked = (Origin.OPERATION, Origin.KERNEL, Origin.OPAQUE, Origin.SAVED)
        unknown = {
            name: trail.birth
            for name, trail in trails.items()
            if trail.birth.origin in asked and trail.birth.finite_in_eager is None
        }
        try:
            reference = execution.reference() if unknown else {}
        except NoReference:  # the report then speaks only of the operands
            return
        for name, birth in unknown.items():
            title = execution.outline.title(name)
            if title in reference and birth.finite_in_eager is not False:
                birth.finite_in_eager = not kinds.kind_of(reference[title])

    def first_alarm(
        self, results: Mapping[str, Value], phase: Phase
    ) -> tuple[str, Value, Trail] | None:
        """Of the results of a call that matter, the one whose trail starts earliest."""
        alarms = []
        for name, kind in kinds.kinds_in(results).items():
            unseen = Birth(Origin.ELSEWHERE, kind, self._moment, phase)
            unseen.is_mask = kind is Kind.MINUS_INFINITY
            trail = self._trail_of(results[name], phase, may_guess=True) or Trail(unseen)
            if unseen.is_mask and trail.birth is unseen and phase in self._latest:
                trail = dataclasses.replace(self._latest[phase], is_guess=True)
            if phase == "backward" or _matters(trail, results[name]):
                alarms.append((name, results[name], trail))
        return min(alarms, key=lambda alarm: _earliness(alarm[2]), default=None)


def _earliness(trail: Trail) -> tuple[bool, float]:
    return trail.is_guess, math.inf if trail.birth.step is None else trail.birth.step


def _matters(trail: Trail, value: Value) -> bool:
    if trail.is_unused:
        return False
    is_many = arrays.is_array(value) and math.prod(value.shape) > 1
    return not (trail.birth.is_mask and is_many and kinds.kind_of(value) is Kind.MINUS_INFINITY)
