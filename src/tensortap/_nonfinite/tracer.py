"""The observer that follows each NaN and infinity through a graph, operation by operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from tensortap._core import arrays
from tensortap._core.graph import Graph, Kernel, Operation, Source
from tensortap._core.observer import Observer, Tap
from tensortap._core.outline import Input, Moment, Outline
from tensortap._core.records import Value
from tensortap._core.replay import RANDOM, Replay, replay
from tensortap._nonfinite import kinds
from tensortap._nonfinite.kinds import Kind
from tensortap._nonfinite.trail import Birth, Origin, Trail
from tensortap._observe.live import LiveValues

_ORIGIN_OF_INPUT = {"argument": Origin.ARGUMENT, "gradient": Origin.GRADIENT, "saved": Origin.SAVED}
# Words in the names of the operations that only carry elements from one place to another.
_MOVING_WORDS = {
    *("alias", "cat", "clone", "copy", "expand", "getitem", "permute", "put", "reshape"),
    *("scatter", "select", "slice", "squeeze", "strided", "unsqueeze", "view", "where"),
}
# And of those that can leave the finite numbers, to be suspected first in a faulty kernel.
_RISKY_WORDS = {"div", "exp", "expm1", "log", "log1p", "pow", "reciprocal", "rsqrt", "sqrt"}


class Tracer(Observer, Tap):
    """The tap that finds births in one execution. `recall` gives an earlier graph's trails."""

    def __init__(
        self,
        outline: Outline,
        moment: Moment,
        first_step: int,
        recall: Callable[[Value, Input], Trail | None],
    ) -> None:
        self._outline = outline
        self._moment = moment
        self._step = first_step
        self._recall = recall
        self._seen: set[str] = set(outline.inputs)
        self._trails: dict[str, Trail] = {}  # of the values in memory that are not finite
        self._live: LiveValues

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        self._live = LiveValues(graph, inputs, graph.kernels)
        self._inputs = {name: inputs[name] for name in inputs if name not in graph.overwritten}
        for name, kind in kinds.kinds_in({x: inputs[x] for x in graph.overwritten}).items():
            self._trails[name] = self._came_in(name, inputs[name], kind)
        return self

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        if found := kinds.kinds_in(values):
            self._examine_inputs(kernel.reads)
            self._trace(kernel, values, found)
        self._seen.update(values)
        self._live.advance(kernel, values)
        self._step += 1

    def trail_of(self, name: str, kind: Kind) -> Trail:
        """The trail of a result, which may be a view of the value that a kernel wrote."""
        views = () if name in self._seen else self._outline.source.behind([name], self._seen)
        names = [name, *(read for op in views for read in op.inputs)]
        self._examine_inputs(names)
        trail = next((self._trails[x] for x in names if x in self._trails), None)
        # Without one, the real run depended on stray memory or on timing.
        trail = trail or self._uninitialized(self._outline.source, name, kind)
        if trail is None:
            birth = self._birth(Origin.OPAQUE, kind, self._outline.source.behind([name])[-1:])
            birth.subject = "a second run on the same inputs gave none"
            return Trail(birth)
        return trail

    def _uninitialized(self, source: Source, name: str, kind: Kind) -> Trail | None:
        """The trail of a value that is made from fresh memory, which a replay fills with zeros."""
        behind = source.behind([name])
        fresh = [op for op in behind if "empty" in op.kind.split("_")]
        stray = {output for op in fresh for output in op.outputs}
        is_unused = True
        for op in behind:
            if not stray.isdisjoint(op.inputs):
                stray.update(op.outputs)
                is_unused &= _moves(op)
        birth = self._birth(Origin.UNINITIALIZED, kind, fresh)
        return Trail(birth, is_unused=is_unused) if fresh else None

    def _examine_inputs(self, names: Sequence[str]) -> None:
        """Inputs are looked at only when they are suspected: most of them are weights."""
        fresh = {name: self._inputs.pop(name) for name in names if name in self._inputs}
        for name, kind in kinds.kinds_in(fresh).items():
            self._trails[name] = self._came_in(name, fresh[name], kind)

    def _came_in(self, name: str, value: Value, kind: Kind) -> Trail:
        given = self._outline.inputs[name]
        if known := self._recall(value, given):
            return known
        birth = self._birth(_ORIGIN_OF_INPUT[given.role], kind, ())
        birth.lines = given.lines
        birth.subject = name if given.role == "argument" else ""
        birth.operands = (kinds.summary(value),)
        birth.is_mask = kind is Kind.MINUS_INFINITY
        return Trail(birth, is_unused=name in self._outline.mutated.values())

    def _birth(self, origin: Origin, kind: Kind, suspects: Sequence[Operation]) -> Birth:
        phase = self._outline.graph.phase
        return Birth(origin, kind, self._moment, phase, self._step, tuple(suspects))

    def _trace(
        self, kernel: Kernel, values: Mapping[str, Value], found: Mapping[str, Kind]
    ) -> None:
        """Replay a kernel that wrote something non-finite, to see where that starts."""
        replayed = replay(kernel.operations, self._live.inputs_of(kernel), values)
        trails = {name: self._trails[name] for name in kernel.reads if name in self._trails}
        for op in kernel.operations:
            for name in op.outputs:
                if trail := self._through(op, name, replayed, trails):
                    trails[name] = trail
        # A kernel that writes to a part of a buffer holds that part, and the whole is the result.
        self._trails.update((x, trails[x]) for x in self._outline.mutated if x in trails)
        for name, kind in found.items():
            trail = trails.get(name)
            if trail and kind is Kind.NAN and replayed.computed(name):
                trail = trail if kinds.kind_of(replayed.values[name]) is kind else None
            self._trails[name] = trail or self._unexplained(kernel, name, values[name], replayed)

    def _through(
        self, op: Operation, name: str, replayed: Replay, trails: Mapping[str, Trail]
    ) -> Trail | None:
        """The trail of one output of an operation, if that is not finite."""
        tainted = [read for read in op.inputs if read in trails]
        if name not in replayed.values:  # what went in is taken to come out
            tainted.sort(key=lambda read: trails[read].birth.is_mask)
            return passed_on(trails[tainted[0]], op) if tainted else None
        kind = kinds.kind_of(replayed.values[name])
        if not kind:
            return None
        carrier = _carrier(op, name, kind, tainted, replayed, trails)
        if carrier is not None:
            trail = passed_on(trails[carrier], op)
            carried = replayed.values.get(carrier, replayed.values[name])
            if kind is not Kind.NAN or kinds.kind_of(carried) is Kind.NAN:
                return trail
            if not trail.birth.is_mask:
                return dataclasses.replace(trail, turned_nan_at=op)
        return self._born_at(op, name, kind, replayed, trails) if replayed.computed(name) else None

    def _born_at(
        self, op: Operation, name: str, kind: Kind, replayed: Replay, trails: Mapping[str, Trail]
    ) -> Trail:
        operands = {x: replayed.values[x] for x in op.inputs if arrays.is_array(replayed.values[x])}
        birth = self._birth(Origin.OPERATION, kind, [op])
        describe(birth, replayed.values[name], operands, trails, "-inf" in op.code())
        return Trail(birth)

    def _unexplained(self, kernel: Kernel, name: str, value: Value, replayed: Replay) -> Trail:
        """A kernel wrote something non-finite that the replay of its operations does not give."""
        kind = kinds.kind_of(value)
        behind = Source(kernel.operations).behind([name])[::-1]
        if trail := self._uninitialized(Source(kernel.operations), name, kind):
            return trail
        opaque = [op for op in reversed(behind) if op.nature == "opaque"]
        if opaque and self._moment.ranks > 1 and behind[0].kind.startswith("wait"):
            return Trail(self._birth(Origin.RECEIVED, kind, opaque))
        if replayed.computed(name):
            birth = self._birth(Origin.KERNEL, kind, _riskiest_first(behind))
            birth.subject = _example(value, kind, {})
        else:
            unknown = [op for op in behind if not all(map(replayed.computed, op.outputs))]
            birth = self._birth(Origin.OPAQUE, kind, _riskiest_first(unknown))
            gap = replayed.gaps.get(name, "it holds no value of the model")
            birth.subject = f"it {gap}" if gap == RANDOM else gap
        reads = self._live.inputs_of(kernel).items()
        birth.operands = tuple(_operand(x, v, self._trails.get(x)) for x, v in reads)
        return Trail(birth)


def describe(
    birth: Birth,
    result: Value,
    operands: Mapping[str, Value],
    trails: Mapping[str, Trail],
    names_infinity: bool,
) -> None:
    """Fill in a birth at an operation, which perhaps `names_infinity` among its arguments."""
    birth.subject = _example(result, birth.kind, {} if birth.suspects[0].sums else operands)
    birth.operands = tuple(_operand(x, value, trails.get(x)) for x, value in operands.items())
    birth.is_mask = birth.kind is Kind.MINUS_INFINITY and (
        not operands or names_infinity or any(map(kinds.is_near_lowest, operands.values()))
    )


def _riskiest_first(operations: Sequence[Operation]) -> list[Operation]:
    """A test of rounded values for equality goes wrong before the division by its count does."""
    computing = [op for op in operations if op.inputs] or list(operations)
    return sorted(
        computing,
        key=lambda op: (op.nature != "pinned", _RISKY_WORDS.isdisjoint(op.kind.split("_"))),
    )


def _moves(op: Operation) -> bool:
    return not op.inputs or not _MOVING_WORDS.isdisjoint(op.kind.split("_"))


def passed_on(trail: Trail, op: Operation) -> Trail:
    if not trail.birth.suspects or _is_only_moved_so_far(trail.birth):
        trail.birth.suspects = (op,)
    return trail if _moves(op) else dataclasses.replace(trail, is_unused=False)


def _is_only_moved_so_far(birth: Birth) -> bool:
    return birth.origin in _ORIGIN_OF_INPUT.values() and _moves(birth.suspects[0])


def _carrier(
    op: Operation,
    name: str,
    kind: Kind,
    tainted: Sequence[str],
    replayed: Replay,
    trails: Mapping[str, Trail],
) -> str | None:
    """The operand whose NaN or infinity comes out, found by cleaning the others."""
    ranked = sorted(
        tainted, key=lambda x: (trails[x].birth.is_mask, trails[x].is_unused, -trails[x].birth.kind)
    )
    if not ranked or not replayed.computed(name):
        return next(iter(ranked), None)

    def comes_out(kept: str | None) -> Kind:
        clean = {x: kinds.cleaned(replayed.values[x]) for x in tainted if x != kept}
        inputs = {x: replayed.values[x] for x in op.inputs} | clean
        return kinds.kind_of(replay([op], inputs, {}).values.get(name))

    alone = next((x for x in ranked if len(ranked) > 1 and comes_out(x) >= kind), None)
    is_mask = trails[ranked[0]].birth.is_mask
    # An operation may also make its own, beside a mask that only passes through.
    return None if is_mask and comes_out(None) >= kind else alone or ranked[0]


def _operand(name: str, value: Value, trail: Trail | None) -> str:
    lines = [line for op in trail.birth.suspects for line in op.lines] if trail else []
    is_written_here = trail is not None and trail.birth.origin is Origin.OPERATION
    source = f" from {lines[0]}" if lines and is_written_here else ""
    return f"{name} is {kinds.summary(value)}{source}"


def _example(result: Value, kind: Kind, operands: Mapping[str, Value]) -> str:
    """As in `3 of 32 elements, first at [0, 2], where x is -0.5`."""
    if not arrays.is_array(result):
        return "its result"
    shape, index = tuple(result.shape), kinds.first_index(result, kind)
    elements = {name: kinds.element(value, index, shape) for name, value in operands.items()}
    place = kinds.share(result, kind) + (f", first at {list(index)}" if index else "")
    if not elements or any(number is None for number in elements.values()):
        return place
    return f"{place}, where {' and '.join(f'{x} is {n:.6g}' for x, n in elements.items())}"
