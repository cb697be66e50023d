"""One stretch of a run as a graph, in which micro-batches and ranks are folded into one."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tensortap._numerics.joining import Parts, Shard
from tensortap._numerics.sketch import Sketch
from tensortap._recording.operations import ACCUMULATED, GRADIENT, LEFT, STATE, STEP, Logged, Site

CHOICE = "<choice>"  # some of the parts of a value
# These go by their name alone, and those by their place, since what they read differs by rank.
_NAMED = {STATE, GRADIENT, STEP, LEFT, ACCUMULATED}
_FROM_ONE_RANK = ("broadcast", "scatter", "recv")
_MOST_DISTINCT = 8


@dataclass(eq=False, slots=True)
class Value:
    """An output of a node, with a part for each time that its operation ran."""

    node: FoldedNode
    parts: Parts


@dataclass(eq=False, slots=True)
class FoldedNode:
    """An operation, with those of other micro-batches and ranks that compute the same way."""

    key: int  # the same in any folding of this run with the same table
    site: Site
    inputs: Sequence[Value]
    rank: int  # the lowest that runs it
    name: str | None = None
    field: str | None = None
    outputs: list[Value] = dataclasses.field(default_factory=list)
    # The first few that differ among its parts.
    numbers: list[Mapping[str, Any]] = dataclasses.field(default_factory=list)
    draws: list[int] = dataclasses.field(default_factory=list)
    is_collective: bool = False

    @property
    def kind(self) -> str:
        return self.site.kind

    def take(self, sketches: Sequence[Sketch], shard: Shard | None = None) -> None:
        for at, sketch in enumerate(sketches):
            if at < len(self.outputs):
                self.outputs[at].parts.add(sketch, shard)
            else:
                self.outputs.append(Value(self, Parts(sketch, shard)))


class _Group(NamedTuple):
    """The operations of one rank that become one node."""

    is_data: bool  # they depend on no weight
    members: list[Logged]


class _Origin(NamedTuple):
    group: int
    member: int
    output: int


class FoldedGraph:
    """The nodes in the order in which they first ran. Ranks are added one at a time."""

    def __init__(self, keys: dict[Hashable, int] | None = None) -> None:
        self.keys = {} if keys is None else keys
        self.nodes: dict[int, FoldedNode] = {}
        self.ranks = 0

    def add(self, rank: int, log: Iterable[Logged]) -> None:
        groups, origins = self._grouped(log)
        chosen: set[int] = set()
        for key in _in_order(groups, origins):
            members = groups[key].members
            read = zip(*([origins[x] for x in op.inputs] for op in members), strict=True)
            inputs, first = [self._read(x, groups, chosen) for x in read], members[0]
            if (node := self.nodes.get(key)) is None:
                node = self.nodes[key] = FoldedNode(
                    key, first.site, inputs, rank, first.name, first.field
                )
                node.is_collective = first.collective is not None
            for op in members:
                node.take(op.outputs, op.shard)
                _note(node.numbers, op.numbers)
                _note(node.draws, op.draw)
        self.ranks += 1

    def _grouped(self, log: Iterable[Logged]) -> tuple[dict[int, _Group], list[_Origin]]:
        """By their place, and by how their operands were computed from the weights."""
        groups: dict[int, _Group] = {}
        origins: list[_Origin] = []  # of each value
        repeats: Counter[Hashable] = Counter()
        collectives: defaultdict[Site, dict[Hashable, int]] = defaultdict(dict)
        for op in log:
            kind, read = op.site.kind, [origins[x] for x in op.inputs]
            is_data = kind not in _NAMED and all(groups[x.group].is_data for x in read)
            if kind in _NAMED or (op.collective and kind.startswith(_FROM_ONE_RANK)):
                way: Hashable = (kind, op.name, op.field) if op.name else op.site
                repeats[way] += 1
                way = way, repeats[way]
            else:  # a loader may come by each micro-batch in another way, as when it prefetches
                ways = (None if groups[x.group].is_data > is_data else x[::2] for x in read)
                way = op.site, op.name, *ways
                if op.collective:  # a rank with a shorter shard prepares it in another way
                    earlier = collectives[op.site]
                    way = op.site, earlier.setdefault(way, len(earlier))
            group = groups.setdefault(key := self._key(way), _Group(is_data, []))
            origins += (_Origin(key, len(group.members), at) for at in range(len(op.outputs)))
            group.members.append(op)
        return groups, origins

    def _key(self, way: Hashable) -> int:
        return self.keys.setdefault(way, len(self.keys))

    def _read(
        self, origins: Sequence[_Origin], groups: Mapping[int, _Group], chosen: set[int]
    ) -> Value:
        """The value that the members of a group read, or a choice among the parts of some."""
        which = list(dict.fromkeys(origins))
        wholes = list(dict.fromkeys(self.nodes[x.group].outputs[x.output] for x in which))
        members = [x.member for x in which]
        if not wholes[1:] and members == list(range(len(groups[which[0].group].members))):
            return wholes[0]
        if (key := self._key((CHOICE, *which))) not in self.nodes:
            made = wholes[0].node
            site = _choice_at(made.site)
            self.nodes[key] = FoldedNode(key, site, wholes, made.rank, numbers=[{"parts": members}])
        for x in () if key in chosen else which:
            self.nodes[key].take([groups[x.group].members[x.member].outputs[x.output]])
        chosen.add(key)
        return self.nodes[key].outputs[0]


@functools.cache
def _choice_at(site: Site) -> Site:
    return Site(CHOICE, site.lines, site.module, site.phase)


def _in_order(groups: Mapping[int, _Group], origins: Sequence[_Origin]) -> list[int]:
    """As they first ran, but with the data of later micro-batches before what reads it."""
    due = {key: position for position, key in enumerate(groups)}
    for key in sorted(groups, key=lambda key: (groups[key].is_data, -due[key])):
        for source in {origins[x].group for op in groups[key].members for x in op.inputs}:
            due[source] = min(due[source], due[key])
    return sorted(groups, key=lambda key: (due[key], not groups[key].is_data))


def _note(seen: list[Any], item: object) -> None:
    if item is not None and len(seen) < _MOST_DISTINCT and item not in seen:
        seen.append(item)
