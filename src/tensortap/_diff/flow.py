"""One recorded call as a graph: which value was computed from which, by which lines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from tensortap._core.records import Line, Step, anatomy_of
from tensortap._diff.revision import LineChange, Significance, code_of
from tensortap._observe.statistics import Statistics
from tensortap._recording.part import RankFolder, RecordedEvent


def _without_echoes(part: RankFolder, call: int) -> Iterator[RecordedEvent]:
    """Leaves out a value that no line computes and that only hands another on, as fx's outputs."""
    seen: dict[str, Statistics] = {}
    for event in part.events(call):
        reads = anatomy_of(event.step).reads if part.sources and not event.lines else ()
        if all(seen.get(name) != event.statistics for name in reads):
            yield event
        seen[event.name] = event.statistics


class Flow:
    """The values of one call and what each was computed from, by their position in `events`."""

    def __init__(self, part: RankFolder, call: int, revised: Mapping[Line, LineChange]) -> None:
        self.part = part
        self.call = call
        self.revised = revised  # its lines that differ from the other recording's
        self.events = list(_without_echoes(part, call))
        # A recording that was cut off may end anywhere in its last call.
        self.is_whole = part.is_whole or call != max(part.spans)

    @cached_property
    def parents(self) -> list[set[int]]:
        """The nearest recorded values behind each one."""
        return [found for found, _ in self._ways]

    def steps(self, position: int) -> list[Step]:
        """A value's own step, after those that lead to it through values that were not recorded."""
        passed = sorted(self._ways[position][1], key=lambda step: step.index)
        return [*passed, self.events[position].step]

    @cached_property
    def _ways(self) -> list[tuple[set[int], list[Step]]]:
        latest: dict[str, int] = {}
        ways = []
        for position, event in enumerate(self.events):
            found, passed = self._walk_back(event.step, latest)
            if self._follows_recomputed(position):
                found.add(position - 1)
            ways.append((found, passed))
            latest[event.name] = position
        return ways

    def _walk_back(self, step: Step, latest: dict[str, int]) -> tuple[set[int], list[Step]]:
        pending = list(anatomy_of(step).reads)
        seen, found, passed = set(pending), set(), []
        while pending:
            name = pending.pop()
            if name in latest:
                found.add(latest[name])
            elif holder := self.part.holders.get(name):
                pending.extend(read for read in anatomy_of(holder).reads if read not in seen)
                seen.update(anatomy_of(holder).reads)
                passed.append(holder)
        return found, passed

    def _follows_recomputed(self, position: int) -> bool:
        if position == 0:
            return False
        before = self.events[position - 1]
        return before.recomputed and before.step is self.events[position].step

    @cached_property
    def ends(self) -> list[int]:
        """The values that no later one was computed from. The results are among them."""
        read = set().union(*self.parents)
        return [position for position in range(len(self.events)) if position not in read]

    def behind(self, position: int, stops: Callable[[int], bool]) -> list[int]:
        """A value and those that led to it, in order, back to where the walk `stops`."""
        found, pending = {position}, [position]
        while pending:
            fresh = [x for x in self.parents[pending.pop()] if x not in found and not stops(x)]
            found.update(fresh)
            pending.extend(fresh)
        return sorted(found)

    def lines(self, position: int) -> tuple[Line, ...]:
        """The lines that ran between the recorded values behind this one and itself."""
        event = self.events[position]
        if event.recomputed or self._follows_recomputed(position):
            return event.lines
        steps = self.steps(position)
        in_order = (line for step in steps for _, line in anatomy_of(step).operations if line)
        return tuple(dict.fromkeys([*in_order, *event.lines, *event.step.lines]))

    def text(self, position: int) -> tuple[str, ...] | None:
        """The code of the line that computes a value. Unlike its number, it survives edits."""
        lines = self.events[position].lines
        return (code_of(self.part.source(lines[0])) or None) if lines else None

    def changes(
        self, positions: Iterable[int], least: Significance = Significance.MOVED
    ) -> list[tuple[int, LineChange]]:
        """The edits of the lines that compute these values."""
        return [
            (position, change)
            for position in positions
            for line in self.lines(position)
            if (change := self.revised.get(line)) and change.weight >= least
        ]
