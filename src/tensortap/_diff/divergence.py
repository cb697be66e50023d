"""Finding where two recorded calls part, with an allowance that follows the accumulated error.

A recording cannot be replayed, so no step can be judged alone as `check` does. Rounding makes a
difference grow by degrees, and a changed computation makes it jump. This looks for the jump.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from tensortap._core.errors import Error
from tensortap._diff.alignment import AlignedPair, align, looks_alike, may_be_result
from tensortap._diff.difference import RecordedDifference, by_statistics, difference
from tensortap._diff.flow import Flow
from tensortap._numerics.thresholds import (
    MOST_GROWTH,
    USUAL_GROWTH,
    margin_for,
    most_rounding,
    part_rounding,
)

_RECENT = 9


@dataclass(frozen=True)
class Judged:
    """A pair with its difference, and with what rounding allows it."""

    pair: AlignedPair
    found: RecordedDifference
    incoming: float  # the difference that its inputs had
    allowance: float
    heals: bool = False  # it is beyond the allowance, but what follows it agrees again
    is_steep: bool = False  # it is within the allowance, but need not be rounding

    @property
    def parts(self) -> bool:
        return self.found.error > self.allowance and not self.heals


@dataclass(frozen=True)
class _Inherited:
    error: float = 0.0
    size: float = 0.0
    roundoff: float = 0.0


class _Outlook(NamedTuple):
    error: float  # the largest among the last compared values that a value feeds
    size: float  # the largest among the next ones


@dataclass
class CarriedError:
    """The typical difference of late. It stands in for that of inputs that were not recorded."""

    errors: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT))
    roundoff: float = 0.0

    @property
    def typical(self) -> float:
        return statistics.median(self.errors) if self.errors else 0.0


class CallComparison:
    """The judged pairs of one call on one rank. `drift` carries over from the call before."""

    def __init__(self, a: Flow, b: Flow, drift: CarriedError) -> None:
        self.a, self.b = a, b
        self.damage: list[str] = []
        self._drift = drift
        measured = ((pair, self._measure(pair)) for pair in align(a, b))
        self._found = {
            pair: found for pair, found in measured if pair.by != "content" or looks_alike(found)
        }
        self._paired = _sides(self._found)
        self._paired_by_value = _sides([x for x, found in self._found.items() if found.by_value])
        self._look_over_the_rest()
        self.judged = self._judge_all()
        self.first = next((judged for judged in self.judged if judged.parts), None)

    def _measure(self, pair: AlignedPair) -> RecordedDifference:
        a, b = self.a.events[pair.a], self.b.events[pair.b]
        try:
            return difference(a, b, any_shape=pair.by == "content")
        except Error as error:
            self.damage.append(str(error))
            return by_statistics(a.statistics, b.statistics, pair.by == "content")

    def _look_over_the_rest(self) -> None:
        """A damaged value is reported although it had nothing to be compared with."""
        for flow, paired in zip((self.a, self.b), self._paired, strict=True):
            compared = {flow.events[position] for position in paired}
            for event in flow.part.events(flow.call):
                if event.kept and event not in compared:
                    try:
                        event.require_value()
                    except Error as error:
                        self.damage.append(str(error))

    def regions(self, pair: AlignedPair, by_value: bool = False) -> tuple[list[int], list[int]]:
        """In A and in B, the values on the way to a pair since the last that were compared."""
        in_a, in_b = self._paired_by_value if by_value else self._paired
        return self.a.behind(pair.a, in_a.__contains__), self.b.behind(pair.b, in_b.__contains__)

    @cached_property
    def ends(self) -> list[Judged]:
        """The compared values that no later one is computed from."""
        feeding = self._outlooks()
        return [judged for judged in self.judged if judged.pair.b not in feeding]

    def unpaired(self) -> tuple[list[int], list[int]]:
        in_a, in_b = self._paired
        return (
            [position for position in range(len(self.a.events)) if position not in in_a],
            [position for position in range(len(self.b.events)) if position not in in_b],
        )

    def uncompared_results(self) -> list[str]:
        return [
            flow.events[end].name
            for flow, unpaired in zip((self.a, self.b), map(set, self.unpaired()), strict=True)
            if unpaired
            for end in sorted(unpaired.intersection(flow.ends))
            if may_be_result(flow, end) and not _is_cast(flow, end, unpaired)
        ]

    def _judge_all(self) -> list[Judged]:
        if not any(found.error for found in self._found.values()):
            return [
                Judged(pair, found, 0.0, margin_for(found.roundoff) * found.roundoff)
                for pair, found in self._found.items()
            ]
        outlooks = self._outlooks()
        inherited: list[_Inherited] = []
        judged: list[Judged] = []
        for pair, found in self._found.items():
            while len(inherited) <= pair.b:
                inherited.append(self._inherit(len(inherited), inherited))
            behind = inherited[pair.b]
            judged.append(self._judge(pair, found, behind, outlooks.get(pair.b)))
            error = behind.error if judged[-1].heals else min(found.error, 1.0)
            roundoff = max(found.roundoff, behind.roundoff)
            inherited[pair.b] = _Inherited(error, found.size, roundoff)
            if found.roundoff:
                self._drift.errors.append(error)
                self._drift.roundoff = max(self._drift.roundoff, found.roundoff)
        return judged

    def _inherit(self, position: int, earlier: list[_Inherited]) -> _Inherited:
        parents = [earlier[parent] for parent in self.b.parents[position]]
        if not parents:
            return _Inherited(roundoff=self._drift.roundoff)
        return _Inherited(
            max(parent.error for parent in parents),
            max(parent.size for parent in parents),
            max(parent.roundoff for parent in parents),
        )

    def _outlooks(self) -> dict[int, _Outlook]:
        """For each of B's values that feeds a compared one."""
        own = {pair.b: found for pair, found in self._found.items()}
        outlooks: dict[int, _Outlook] = {}
        for position in reversed(range(len(self.b.events))):
            outlook = outlooks.get(position)
            if found := own.get(position):
                outlook = _Outlook(outlook.error if outlook else found.error, found.size)
            if outlook:
                for parent in self.b.parents[position]:
                    outlooks[parent] = _Outlook(*map(max, outlook, outlooks.get(parent, outlook)))
        return outlooks

    def _judge(
        self,
        pair: AlignedPair,
        found: RecordedDifference,
        behind: _Inherited,
        outlook: _Outlook | None,
    ) -> Judged:
        roundoff = max(found.roundoff, behind.roundoff)
        incoming = max(behind.error, self._drift.typical)
        tight = margin_for(roundoff) * roundoff + USUAL_GROWTH * incoming
        loose = part_rounding(roundoff) + MOST_GROWTH * incoming
        usual = most_rounding(roundoff) + USUAL_GROWTH * incoming
        if not found.roundoff:
            tight = loose = usual = self._flips_allowed(pair, found, loose) if behind.error else 0.0
        elif found.size:  # a small difference of large terms keeps their absolute error
            cancelled = 2 * max(incoming, roundoff) * behind.size / found.size
            loose, usual = max(loose, cancelled), max(usual, cancelled)
        if found.error > tight and self._was_edited(pair):
            return Judged(pair, found, incoming, tight)
        heals = False
        if found.error > loose and outlook and outlook.error <= tight:
            # Large terms that were not recorded may show only in what is computed next.
            is_negligible = found.roundoff > 0 and found.error * found.size <= loose * outlook.size
            heals = is_negligible or self._may_be_mispaired(pair)
        return Judged(pair, found, incoming, loose, heals, found.error > usual and not heals)

    def _may_be_mispaired(self, pair: AlignedPair) -> bool:
        """A step more or less shifts the numbers in all later names."""
        if self._have_the_same_names:
            return False
        return not self.b.text(pair.b) or self.a.events[pair.a].name != self.b.events[pair.b].name

    @cached_property
    def _have_the_same_names(self) -> bool:
        return [x.name for x in self.a.events] == [x.name for x in self.b.events]

    def _flips_allowed(self, pair: AlignedPair, found: RecordedDifference, noise: float) -> float:
        """Integers and masks flip where a choice was a near tie. Any one of them may be."""
        kinds = {x.step.ops[-1:] for x in (self.a.events[pair.a], self.b.events[pair.b])}
        if len(kinds) > 1:  # another operation, which must choose alike but for the noise
            return math.sqrt(noise) if found.by_value else noise
        if not found.by_value:  # one flipped index can be the new minimum or maximum
            return 1.0
        elements = math.prod(self.b.events[pair.b].statistics.shape)
        return math.sqrt(max(noise, 1.5 / max(elements, 1)))

    def _was_edited(self, pair: AlignedPair) -> bool:
        if not (self.a.revised or self.b.revised):
            return False
        in_a, in_b = self.regions(pair)
        return bool(self.b.changes(in_b) or self.a.changes(in_a))


def _is_cast(flow: Flow, end: int, unpaired: set[int]) -> bool:
    """Whether a value is only a compared one in another dtype, as under mixed precision."""
    event = flow.events[end]
    siblings = (at for at in range(end) if flow.events[at].step is event.step)
    sources = (flow.events[at] for at in {*flow.parents[end], *siblings} - unpaired)
    try:
        return any(
            source.statistics.dtype != event.statistics.dtype
            and looks_alike(difference(source, event))
            for source in sources
        )
    except Error:  # the damage is reported by itself
        return False


def _sides(pairs: Collection[AlignedPair]) -> tuple[set[int], set[int]]:
    return {pair.a for pair in pairs}, {pair.b for pair in pairs}
