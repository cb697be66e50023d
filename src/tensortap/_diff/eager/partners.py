"""Proposing the counterparts in A of B's operations and values. A proposal proves nothing."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping

from tensortap._diff.eager.graph import FoldedGraph, FoldedNode, Value
from tensortap._diff.eager.run import RecordedRun
from tensortap._recording.operations import ACCUMULATED, LEFT, LOSS, OUTPUT, STATE

_NEAREST = 8  # values on either side, by a number that a counterpart has nearly the same of
_MOST_READERS = 32


class Partners:
    """The nodes and values of A, by all that one of B's may have in common with them."""

    def __init__(
        self, runs: tuple[RecordedRun, RecordedRun], a: FoldedGraph, b: FoldedGraph
    ) -> None:
        self._runs, self._a = runs, a
        self.claimed: set[FoldedNode] = set()
        self._renamed = renamed(a, b)
        self.names_in_a = {x.name for x in a.nodes.values()}
        self._named: defaultdict[Hashable, list[FoldedNode]] = defaultdict(list)
        self._placed: defaultdict[Hashable, deque[FoldedNode]] = defaultdict(deque)
        self._readers: defaultdict[tuple[Value, str], deque[FoldedNode]] = defaultdict(deque)
        self._by_digest: defaultdict[int, list[Value]] = defaultdict(list)
        self._counts = Counter(self._name(x) for x in b.nodes.values() if x.name)
        self._seen: Counter[Hashable] = Counter()
        for node in a.nodes.values():
            if node.name:
                self._named[node.kind, node.name, node.field].append(node)
            for key in () if node.name else _places(node, runs[0]):
                self._placed[key].append(node)
            for operand in dict.fromkeys(node.inputs):
                self._readers[operand, node.kind].append(node)
            for value in node.outputs:
                self._by_digest[_digest(value)].append(value)

    def name_in_a(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _name(self, node: FoldedNode) -> Hashable:
        return node.kind, self.name_in_a(node.name or ""), node.field

    def twin_of(
        self, node: FoldedNode, partner_of: Callable[[Value], Value | None]
    ) -> FoldedNode | None:
        """The same operation: by its name, by what it reads, or by its place."""
        if node.name:
            found = self._by_name(node)
        else:
            operands = list(map(partner_of, node.inputs))
            texts = self._runs[1].texts(node.site)

            def likeness(x: FoldedNode) -> tuple[object, ...]:
                shared = sum(a is b for a, b in zip(x.inputs, operands, strict=False))
                is_there = (
                    self._runs[0].texts(x.site) == texts and x.site.module == node.site.module
                )
                is_free = x not in self.claimed
                return shared == len(operands), is_free, is_there, x.numbers == node.numbers, shared

            readers = (self._free(self._readers[x, node.kind]) for x in operands if x)
            placed = (self._free(self._placed[x]) for x in _places(node, self._runs[1]))
            candidates = [*itertools.chain(*readers), *next(filter(None, placed), [])[:1]]
            found = max(candidates, key=likeness, default=None)
        self.claimed.update([found] if found else ())
        return found

    def _free(self, nodes: deque[FoldedNode]) -> list[FoldedNode]:
        while nodes and nodes[0] in self.claimed:
            nodes.popleft()
        return list(itertools.islice(nodes, _MOST_READERS))

    def _by_name(self, node: FoldedNode) -> FoldedNode | None:
        key = self._name(node)
        theirs, at, count = self._named[key], self._seen[key], self._counts[key]
        self._seen[key] += 1
        if count == len(theirs) or node.kind == OUTPUT:
            return theirs[at] if at < len(theirs) else None
        if node.kind in (ACCUMULATED, LEFT):  # of these only the last are alike
            return theirs[-1] if theirs and at == count - 1 else None
        return theirs[min(at, len(theirs) - 1)] if theirs and node.kind != LOSS else None

    def equal_to(self, value: Value) -> Value | None:
        found = self._by_digest.get(_digest(value), [])
        return next((x for x in found if x.node not in self.claimed), found[-1] if found else None)

    def near(self, value: Value, error: float) -> Iterator[Value]:
        found: dict[Value, None] = {}
        for size, number in value.parts.norms():
            entries = self._by_size.get(size, [])
            middle = bisect.bisect(entries, number, key=lambda entry: entry[0])
            most = 4 * error * max(value.parts.norm, number)
            near = entries[max(middle - _NEAREST, 0) : middle + _NEAREST]
            found.update((x, None) for other, x in near if abs(other - number) <= most)
        return iter(found)

    @functools.cached_property
    def _by_size(self) -> Mapping[int, list[tuple[float, Value]]]:
        found: defaultdict[int, list[tuple[float, Value]]] = defaultdict(list)
        for values in self._by_digest.values():
            for size, number in values[0].parts.norms():
                found[size].append((number, values[0]))
        return {size: sorted(x, key=lambda entry: entry[0]) for size, x in found.items()}


def _digest(value: Value) -> int:
    return value.parts.first.digest if value.parts.are_copies else value.parts.digest


def _places(node: FoldedNode, run: RecordedRun) -> Iterator[Hashable]:
    """Its kind and place, with less and less of the code there."""
    own, library = run.texts(node.site)
    key = node.kind, node.site.module, node.site.phase
    yield *key, own, library
    if library:
        yield *key, library
    if node.site.module or not node.inputs:
        yield key


def renamed(a: FoldedGraph, b: FoldedGraph) -> dict[str, str]:
    """A's name for each weight of B's that has another: by its bits, or else by its shape."""
    theirs, own = (
        {x.name: x.outputs[0] for x in reversed(graph.nodes.values()) if _is_weight(x) and x.name}
        for graph in (a, b)
    )
    found: dict[str, str] = {}
    for key in (_digest, lambda value: value.parts.first.shape):
        groups: defaultdict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        taken = {*found, *found.values()}
        for side, (names, others) in enumerate([(own, theirs), (theirs, own)]):
            for name in (x for x in names if x not in others and x not in taken):
                groups[key(names[name])][side].append(name)
        for ours, alike in groups.values():
            found.update(zip(ours, alike, strict=True) if len(ours) == len(alike) else ())
    return found


def _is_weight(node: FoldedNode) -> bool:
    return node.kind == STATE and node.field is None
