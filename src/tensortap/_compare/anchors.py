"""The operations that apply a weight. What they read can be paired even where it is wrong."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass

from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.store import Store
from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow
from tensortap._core.graph import Operation
from tensortap._core.records import Value

_NEXT_IN_ORDER = 4


@dataclass(frozen=True, eq=False)
class Anchor:
    """An operation that applies a weight to a value."""

    operation: Operation
    reads: str  # the value that the weight is applied to
    size: int  # of that value
    weight: Value
    # How many before it have values and weights of the same sizes.
    ordinal: int

    def keys(self) -> Iterator[Hashable]:
        """What it may share with its counterpart, most telling first."""
        yield self.size, self.weight.size, Fingerprint.of(self.weight).bits
        if self.operation.module:
            yield self.size, self.operation.module
        yield self.size, self.weight.size, "ordinal", self.ordinal


class Spotter:
    """Tells the anchors among a model's steps, which it must be shown in order."""

    def __init__(self, flow: Dataflow) -> None:
        self._flow = flow
        self._counts: Counter[tuple[int, int]] = Counter()
        self._ordinals: dict[Operation, int] = {}

    def anchor(self, op: Operation, inputs: Sequence[Value]) -> Anchor | None:
        given = {k: x for k, x in zip(op.inputs, inputs, strict=True) if is_numbers(x)}
        floats = [name for name, x in given.items() if arrays.is_inexact(x)]
        floats += sorted(given, key=lambda x: -given[x].size) if self._is_on_levels(op) else ()
        variables = [name for name in floats if name in self._flow.variables]
        weights = [x for name, x in given.items() if name not in self._flow.variables]
        if not (variables and weights):
            return None
        weight = max(weights, key=lambda x: x.size)
        if weight.squeeze().ndim < (1 if op.sums and arrays.is_inexact(weight) else 2):
            return None
        sizes = given[variables[0]].size, weight.size
        if op not in self._ordinals:
            self._ordinals[op] = self._counts[sizes]
            self._counts[sizes] += 1
        return Anchor(op, variables[0], sizes[0], weight, self._ordinals[op])

    def _is_on_levels(self, op: Operation) -> bool:
        return bool(self._flow.levels) and (op in self._flow.levels or op.sums == "product")


class Anchors:
    """The reference's anchors. `passed` has its operations that the other model has got beyond."""

    def __init__(self, store: Store, passed: Container[Operation]) -> None:
        self._passed = passed
        self._by_key: defaultdict[Hashable, deque[tuple[Operation, str]]] = defaultdict(deque)
        flow, spotter = store.flow, Spotter(store.flow)
        for op in flow.steps:
            if all(name in store for name in op.inputs):
                continue
            inputs = [store[name] if name in store else flow.constant(name) for name in op.inputs]
            if anchor := spotter.anchor(op, inputs):
                for key in (*anchor.keys(), anchor.size):
                    self._by_key[key].append((op, store.origins[anchor.reads]))

    def candidates(self, anchor: Anchor) -> list[str]:
        """The values that its counterpart may read, likeliest first."""
        found = [name for key in anchor.keys() for name in self._next(key, 1)]  # noqa: SIM118
        return list(dict.fromkeys([*found, *self._next(anchor.size, _NEXT_IN_ORDER)]))

    def _next(self, key: Hashable, count: int) -> Iterator[str]:
        entries = self._by_key[key]
        while entries and entries[0][0] in self._passed:
            entries.popleft()
        return itertools.islice((name for op, name in entries if op not in self._passed), count)
