"""Measuring what each lowered segment costs, and finding few to keep in float."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._compare.lowered.mixing import SWITCHES, Mixer, switches_of
from tensortap._compare.lowered.segments import Segment
from tensortap._core.model import Feed, Outputs
from tensortap._core.progress import Budget, OutOfBudget, announce
from tensortap._core.text import counted
from tensortap._numerics.matching import Matched

_PROGRESS_EVERY = 100  # nodes


@dataclass(frozen=True)
class Repair:
    """The segments to keep in float, and the error of that model in a plain session."""

    kept: Sequence[Segment]
    error: float


def _error(matched: Matched, values: Outputs) -> float:
    """That of the worst result. A mixed model names them as the reference does."""
    outputs = {name: x for name, x in values.items() if name in matched.names}
    return Matched(matched.expected, outputs, {name: name for name in outputs}).error


class Ranker:
    """The runs of mixed models on all calls. `runner` is the compiler's, for such models."""

    def __init__(
        self,
        mixer: Mixer,
        sites: Sequence[Segment],
        calls: Sequence[tuple[Matched, Feed]],
        runner: Any,
        budget: float,
    ) -> None:
        self._mixer, self._sites, self._calls, self._runner = mixer, sites, calls, runner
        self._budget = Budget(budget)
        self.is_out_of_time, self.calls_ranked = False, 0

    @functools.cached_property
    def _switchable(self) -> Any:
        announce("making a model with a switch for each lowered node")
        return self._runner.in_stages(self._mixer.switchable(self._sites, self._runner.weight))

    def _switched(self, lowered: Collection[Segment], given: Feed, start: int = 0) -> Outputs:
        if self._budget.left <= 0:
            raise OutOfBudget
        switches = np.array([site in lowered for site in self._sites])
        return dict(self._switchable.run({**given, SWITCHES: switches}, start))

    def _with_lowered(self, lowered: Collection[Segment]) -> float:
        return max(_error(x, self._switched(lowered, feed)) for x, feed in self._calls)

    def effects(self) -> dict[Segment, float]:
        """The error with one site lowered, largest first. The worst are measured first."""
        found: dict[Segment, float] = {}
        sites = sorted(self._sites, key=lambda x: (bool(x.reasons), x.error), reverse=True)
        switches = switches_of(self._sites)
        try:
            errors = [matched.error for matched, _ in self._calls] if sites else []
            for at in sorted(range(len(errors)), key=lambda at: -errors[at]):
                matched, feed = self._calls[at]
                in_float = self._switched((), feed)
                for done, site in enumerate(sites):
                    if done % _PROGRESS_EVERY == 0:
                        announce(f"ranking on call {at}: {done:,} of {len(sites):,} nodes")
                    start = self._switchable.stage_of.get(switches[site], 0)
                    error = _error(matched, self._switched({site}, in_float, start))
                    found[site] = max(error, found.get(site, 0.0))
                self.calls_ranked += 1
        except OutOfBudget:
            self.is_out_of_time = True
        return dict(sorted(found.items(), key=lambda item: item[1], reverse=True))

    def repair(self, effects: Mapping[Segment, float], bound: float) -> Repair | None:
        """The first that is within the bound, or else the nearest. None if there was no time."""
        ranked = list(dict.fromkeys([*effects, *self._sites]))
        best: Repair | None = None
        try:
            kept = self._fewest(ranked, bound)
            vars(self).pop("_switchable", None)
            more = 1
            while True:
                self._budget.spend_on(f"verifying with {counted(len(kept), 'node')} in float")
                model = self._mixer.mixed(set(ranked).difference(kept), self._runner.weight)
                session = self._runner.plain(model)
                error = max(_error(x, session(feed)) for x, feed in self._calls)
                del session
                best = Repair(kept, error) if best is None or error < best.error else best
                if error <= bound or len(kept) == len(ranked):
                    break
                kept, more = [*kept, *[x for x in ranked if x not in kept][:more]], 2 * more
        except OutOfBudget:
            self.is_out_of_time = True
        return best

    def _fewest(self, ranked: list[Segment], bound: float) -> list[Segment]:
        """The shortest head of the ranking that will do, less those that it can do without."""

        def will_do(kept: Collection[Segment]) -> bool:
            return self._with_lowered(set(ranked).difference(kept)) <= bound

        announce("looking for few nodes to keep in float")
        low, high = 0, len(ranked)
        while high - low > 1:
            middle = min(2 * low + 1, (low + high) // 2)
            low, high = (low, middle) if will_do(ranked[:middle]) else (middle, high)
        kept, end = ranked[:high], self._budget.left / 2  # verifying needs time too
        for site in reversed(ranked[: high - 1]):
            fewer = [x for x in kept if x is not site]
            if self._budget.left > end and will_do(fewer):
                kept = fewer
        return kept
