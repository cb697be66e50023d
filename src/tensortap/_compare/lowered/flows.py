"""Mixes that run a dataflow, with other operations in the places that are lowered."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensortap._compare.lowered.compared import Compared
from tensortap._compare.lowered.ranking import Mix, Place, Repair, listed
from tensortap._compare.pairs import Pair
from tensortap._compare.parts import Part
from tensortap._compare.store import Store
from tensortap._compare.walk import Walk
from tensortap._core.dataflow import Dataflow, stream
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._numerics.matching import Matched

Changes: TypeAlias = Mapping[Operation, Operation]


@dataclass(frozen=True)
class Switchable:
    """One call in full precision, named like the reference's, and how each place is lowered."""

    flow: Dataflow
    lowered: Mapping[Place, Changes]
    matched: Matched


class FlowMix(Mix, contextlib.ExitStack):
    """The values of one call are kept on disk, so that a run starts where it first differs."""

    def __init__(self, calls: Sequence[Switchable]) -> None:
        super().__init__()
        self._calls, self.errors = calls, [call.matched.error for call in calls]
        sizes = {place: len(changes) for call in calls for place, changes in call.lowered.items()}
        self.places = sorted(sizes, key=sizes.__getitem__, reverse=True)
        self._stored: tuple[int, Mapping[str, Value]] = -1, {}

    def error_with(self, lowered: Collection[Place], call: int) -> float:
        flow, switches = self._calls[call].flow, self._calls[call].lowered
        changes = {op: x for place in lowered for op, x in switches.get(place, {}).items()}
        source = Source(changes.get(op, op) for op in flow.source.operations)
        known = _Unchanged(self._store(call), source, changes) if len(lowered) == 1 else flow.inputs
        found = dict(stream(source, flow.results.values(), known))
        return self._calls[call].matched.error_of({k: found[x] for k, x in flow.results.items()})

    def _store(self, call: int) -> Mapping[str, Value]:
        if self._stored[0] != call:
            self.close()
            self._stored = (
                call,
                self.enter_context(contextlib.closing(Store(self._calls[call].flow))),
            )
        return self._stored[1]


class _Unchanged(Mapping[str, Value]):
    """The stored values that no changed operation leads to."""

    def __init__(self, stored: Mapping[str, Value], source: Source, changes: Changes) -> None:
        changed = {name for op in changes for name in op.outputs}
        for op in source.operations:
            if not changed.isdisjoint(op.inputs):
                changed.update(op.outputs)
        self._stored, self._names = stored, stored.keys() - changed

    def __getitem__(self, name: str) -> Value:
        return self._stored[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Places:
    """A namer of places: an innermost module by its path, and other code by its line."""

    def __init__(self, is_whole: Callable[[str], bool]) -> None:
        self._is_whole, self._by_name = is_whole, dict[str, Place]()

    def of(self, op: Operation, module: str | None) -> Place:
        is_module = module is not None and self._is_whole(module)
        name = str(module if is_module else op.site if op.lines else op.outputs[0])
        # A line may run in every layer.
        place = Place(name, module if is_module or not op.lines else None, op)
        return self._by_name.setdefault(name, place)


def mix_of(compared: Compared) -> contextlib.AbstractContextManager[Mix | None]:
    walk = compared.parts.walk
    if walk and walk.pairs.flow.levels and not (walk.places or walk.failures):
        return QuantizedParts(walk, compared.matched)
    return contextlib.nullcontext()


class QuantizedParts(FlowMix):
    """The reference, with the quantized parts that a walk has paired, of a model in any format."""

    def __init__(self, walk: Walk, matched: Matched) -> None:
        pairs, theirs = walk.pairs, walk.pairs.store.flow
        paths = {op.module for op in theirs.steps if op.module}
        parents = {path.rpartition(".")[0] for path in paths}
        places = Places(lambda path: path not in parents)
        lowered = defaultdict[Place, dict[Operation, Operation]](dict)
        owners: dict[Operation, Place] = {}
        counterparts = {x: pair.counterpart for x, pair in pairs.pairs.items()}
        for pair in pairs.pairs.values():
            part = Part(
                pairs.flow, pair.name, pairs.flow.source.behind([pair.name], pairs.paired), {}
            )
            op = theirs.source.producers.get(pair.counterpart)
            reads = [pairs.pairs[name] for name in part.reads if name in counterparts]
            makers = (theirs.source.producers.get(x.counterpart) for x in reads)
            if (
                op
                and pairs.is_on_levels(part)
                and theirs.source.ordered({op, *filter(None, makers)})[-1] is op
            ):
                steps = theirs.source.behind([pair.counterpart], pairs.counterparts)
                main = next((x for x in steps if x.sums == "product"), op)
                changes = lowered[owners.setdefault(op, places.of(main, main.module))]
                changes[op] = _with_part(changes.get(op, op), pair, part, reads)
        super().__init__([Switchable(theirs, lowered, matched)])

    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        error = self.error_with(set(self.places).difference(kept), 0) if kept else self.errors[0]
        names = listed([place.name for place in kept])
        yield Repair(
            kept, error, f"# Quantize again, and leave these in float.\n{names}", is_real=False
        )


def _with_part(op: Operation, pair: Pair, part: Part, reads: Sequence[Pair]) -> Operation:
    """The reference's operation, which then gives way to what the other model's part yields."""
    more = [x.counterpart for x in reads if x.counterpart not in op.outputs]
    evaluate = functools.partial(_evaluate, op, more, pair, part, reads)
    return dataclasses.replace(op, inputs=(*op.inputs, *more), evaluate=evaluate)


def _evaluate(
    op: Operation,
    more: Sequence[str],
    pair: Pair,
    part: Part,
    reads: Sequence[Pair],
    inputs: Sequence[Value],
    precise: bool,
) -> list[Value]:
    outputs = op.evaluate(inputs[: len(op.inputs)], precise)
    values = dict(zip((*op.outputs, *more), (*outputs, *inputs[len(op.inputs) :]), strict=True))
    given = {x.name: x.layout.apply(values[x.counterpart]).astype(x.dtype) for x in reads}
    own, theirs = (
        dataclasses.replace(part, values={**part.flow.inputs, **given}),
        values[pair.counterpart],
    )
    values[pair.counterpart] = pair.layout.undo(own.run(), theirs).astype(theirs.dtype)
    return [values[name] for name in op.outputs]
