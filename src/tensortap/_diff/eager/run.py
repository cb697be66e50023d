"""A recorded run, read one stretch at a time."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from tensortap._core.lines import is_users
from tensortap._core.records import Line
from tensortap._diff.eager.graph import FoldedGraph
from tensortap._diff.revision import code_of
from tensortap._recording.operations import Logged, Site, Stretch
from tensortap._recording.part import RankFolder
from tensortap._recording.reader import Recording, parts_of


class StretchIndex(NamedTuple):
    """A stretch, by its place among those of an iteration. That counts from the last if below 0."""

    iteration: int
    stretch: int = -1


class RecordedRun:
    """The logs of all ranks of one recording."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.parts = recording, parts_of(recording)
        self.first = next(iter(self.parts.values()))
        self.steps = min(part.operations.steps for part in self.parts.values())
        self.surroundings: Mapping[str, str] = self.first.operations.surroundings
        self._stretches: dict[int, defaultdict[int, list[Stretch]]] = {}
        for rank, part in self.parts.items():
            self._stretches[rank] = defaultdict(list)
            for stretch in part.operations.stretches:
                self._stretches[rank][stretch.iteration].append(stretch)
        self.texts = functools.cache(self._texts)

    def stretches_in(self, iteration: int) -> int:
        return max(len(found[iteration]) for found in self._stretches.values())

    def _at(self, moment: StretchIndex) -> Iterator[tuple[RankFolder, Stretch]]:
        for rank, part in self.parts.items():
            own = self._stretches[rank][moment.iteration]
            if -len(own) <= moment.stretch < len(own):
                yield part, own[moment.stretch]

    def logs(self, moment: StretchIndex) -> Iterator[tuple[int, list[Logged]]]:
        return ((part.rank, part.logged(stretch)) for part, stretch in self._at(moment))

    def digests(self, moment: StretchIndex) -> list[tuple[int, int]]:
        """For each rank, a hash of all that it logged, and the number of its records."""
        return [part.digest_of(stretch) for part, stretch in self._at(moment)]

    def graph(self, moment: StretchIndex) -> FoldedGraph:
        graph = FoldedGraph()
        for rank, log in self.logs(moment):
            graph.add(rank, log)
        return graph

    def by_rank(
        self, moment: StretchIndex, keys: dict[Hashable, int]
    ) -> Iterator[tuple[int, FoldedGraph]]:
        """The graph of each rank alone, whose nodes have the `keys` of that of all."""
        for rank, log in self.logs(moment):
            (graph := FoldedGraph(keys)).add(rank, log)
            yield rank, graph

    def source(self, line: Line) -> str:
        return next(filter(None, (part.source(line) for part in self.parts.values())), "")

    def _texts(self, site: Site) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The code on the innermost line of the user's, and on that of a library."""
        own = [x for x in site.lines if is_users(x.file)]
        library = [x for x in site.lines if not is_users(x.file)]
        first, second = (code_of(self.source(x[0])) if x else () for x in (own, library))
        return first, second


def has_operations(recording: Recording) -> bool:
    return any(part.operations.stretches for part in parts_of(recording).values())
