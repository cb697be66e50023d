"""Measuring what each place of lower precision costs, and finding few to keep in float."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensortap._core.findings import Divergence
from tensortap._core.graph import Operation
from tensortap._core.progress import Budget, OutOfBudget, announce
from tensortap._core.records import Line
from tensortap._core.text import counted
from tensortap._report.content import Loss, Workaround, saying, with_evidence
from tensortap._report.report import Report

_PROGRESS_EVERY = 100  # places
# The places that are chosen one by one, and among how many each is.
_MOST_CHOSEN, _CANDIDATES = 16, 16
_WIDEST_LIST = 72


@dataclass(frozen=True, eq=False)
class Place:
    """A node, a module or a line of the reference that the other model has in lower precision."""

    name: str
    module: str | None
    operation: Operation | None = None  # that shows where it is


@dataclass(frozen=True)
class Repair:
    """The places to keep in float, and the error of the real model that does so."""

    kept: Sequence[Place]
    error: float
    text: str | None = None  # to paste
    save: Callable[[Path], None] | None = None
    is_real: bool = True  # or else only a mix has shown that error


class Mix(ABC):
    """A model with any of its places in lower precision, and the rest as in the reference."""

    noun = "place"
    places: Sequence[Place]  # the likeliest to matter first
    errors: Sequence[float]  # of the other model, on each call that a mix can make

    @abstractmethod
    def error_with(self, lowered: Collection[Place], call: int) -> float:
        """The ranking asks for all places alone before it turns to the next call."""

    @abstractmethod
    def repairs(self, kept: Sequence[Place]) -> Iterator[Repair]:
        """Ways to keep these in float, the simplest first, each tried on all calls."""

    def culprit_at(self, place: Place, sentences: Sequence[str]) -> Divergence:
        """The costliest place as the culprit, where the results differ by more than is allowed."""
        values = () if place.name == place.module else (place.name,)
        found = Divergence(tuple(sentences), values, module=place.module, call=0)
        if (op := place.operation) is None:
            return found
        lines = (op.site,) if isinstance(op.site, Line) else op.lines
        found = found if lines else dataclasses.replace(found, values=op.outputs)
        return dataclasses.replace(found, ops=(op.kind,), code=(op.code(),), lines=lines)

    def completed(self, report: Report) -> Report:
        """With what else it has to say."""
        return report


def listed(names: Sequence[str]) -> str:
    """As a list in Python."""
    in_lines = "\n".join(["[", *(f"    {name!r}," for name in names), "]"])
    return in_lines if len(repr(list(names))) > _WIDEST_LIST else repr(list(names))


class Ranking:
    """The search over a mix, within `budget` seconds. `bound` is the largest error to accept."""

    def __init__(self, mix: Mix, bound: float | None, budget: float) -> None:
        self._mix, self._bound, self._seconds, self._budget = mix, bound, budget, Budget(budget)
        self._is_out_of_time, self._calls_ranked = False, 0
        self._repair: Repair | None = None
        self._errors_keeping = functools.cache(self._errors_keeping)  # type: ignore[method-assign]
        self.effects = self._effects()

    def _error(self, lowered: Collection[Place], call: int) -> float:
        if self._budget.left <= 0:
            raise OutOfBudget
        return self._mix.error_with(lowered, call)

    def _errors_keeping(self, kept: frozenset[Place]) -> list[float]:
        lowered = set(self._mix.places) - kept
        return [self._error(lowered, call) for call in range(len(self._mix.errors))]

    def _effects(self) -> dict[Place, float]:
        """The error with one place lowered, largest first. The worst calls are measured first."""
        found: dict[Place, float] = {}
        places, errors = self._mix.places, self._mix.errors
        try:
            for call in sorted(range(len(errors) * bool(places)), key=lambda at: -errors[at]):
                for done, place in enumerate(places):
                    if self._bound and self._budget.left < self._seconds / 3:
                        raise OutOfBudget  # the rest is for the repair
                    if done % _PROGRESS_EVERY == 0:
                        total = counted(len(places), self._mix.noun)
                        announce(f"ranking on call {call}: {done:,} of {total}")
                    found[place] = max(self._error({place}, call), found.get(place, 0.0))
                self._calls_ranked += 1
        except OutOfBudget:
            self._is_out_of_time = True
        return dict(sorted(found.items(), key=lambda item: item[1], reverse=True))

    def repair(self) -> None:
        """Look for the first repair that is within the bound, or else for the nearest."""
        assert self._bound is not None
        mix, ranked = self._mix, list(dict.fromkeys([*self.effects, *self._mix.places]))
        try:
            kept, more = self._few(ranked) if max(mix.errors) > self._bound else [], 1
            while True:
                if kept:
                    self._budget.spend_on(f"verifying with {counted(len(kept), mix.noun)} in float")
                for found in mix.repairs(kept):
                    if self._repair is None or found.error < self._repair.error:
                        self._repair = found
                    if found.error <= self._bound:
                        return
                if len(kept) == len(ranked):
                    return
                kept, more = [*kept, *[x for x in ranked if x not in kept][:more]], 2 * more
        except OutOfBudget:
            self._is_out_of_time = True

    def _will_do(self, kept: Collection[Place]) -> bool:
        return max(self._errors_keeping(frozenset(kept))) <= (self._bound or 0)

    def _few(self, ranked: list[Place]) -> list[Place]:
        """The head of the ranking finds places that help only together, and choosing the others."""
        announce(f"looking for few {self._mix.noun}s to keep in float")
        end = self._budget.left / 4  # verifying needs time too
        head = self._head(ranked, end)
        chosen = self._chosen(ranked, min(len(head), _MOST_CHOSEN), end) if len(head) > 1 else []
        if not chosen or self._budget.left <= end:
            return head
        other = self._head(list(dict.fromkeys([*chosen, *ranked])), end)
        return min(other, head, key=lambda x: (len(x), max(self._errors_keeping(frozenset(x)))))

    def _head(self, ranked: list[Place], end: float) -> list[Place]:
        """The shortest that will do, less the places that it can do without."""
        low, high = 0, len(ranked)
        while high - low > 1:
            middle = min(2 * low + 1, (low + high) // 2)
            low, high = (low, middle) if self._will_do(ranked[:middle]) else (middle, high)
        kept = ranked[:high]
        for place in reversed(ranked[: high - 1]):
            fewer = [x for x in kept if x is not place]
            if self._budget.left > end and self._will_do(fewer):
                kept = fewer
        return kept

    def _chosen(self, ranked: Sequence[Place], most: int, end: float) -> list[Place]:
        """Each next place is the one that helps most, given those that are kept already."""
        kept: list[Place] = []
        while len(kept) < most and not self._will_do(kept):
            left: dict[Place, float] = {}
            for place in [x for x in ranked if x not in kept][:_CANDIDATES]:
                if self._budget.left <= end:
                    return kept
                left[place] = statistics.fmean(self._errors_keeping(frozenset([*kept, place])))
            kept.append(min(left, key=left.__getitem__))
        return kept

    def completed(self, report: Report) -> Report:
        """With the losses and the repair."""
        mix, repair = self._mix, self._repair
        losses = tuple(Loss(place.name, place.module, x) for place, x in self.effects.items())
        keep = tuple(place.name for place in repair.kept) if repair else None
        warnings = (*self._lateness(), *report.warnings)
        report = mix.completed(
            dataclasses.replace(report, losses=losses, keep=keep, warnings=warnings)
        )
        if repair is None:
            return report
        is_met = repair.error <= (self._bound or 0)
        report = with_evidence(report, save_repaired=repair.save if is_met else None)
        if not repair.kept:
            return report
        kept = f"With {len(repair.kept):,} of {counted(len(mix.places), mix.noun)} kept in float"
        said = f"{kept}, the error is {repair.error:.2g}."
        if not is_met:
            said = f"The bound was not met. {kept}, the error is lowest, at {repair.error:.2g}."
        workaround = repair.text and Workaround("operation", repair.text, is_met and repair.is_real)
        return saying(dataclasses.replace(report, workaround=workaround or None), said)

    def _lateness(self) -> Iterator[str]:
        if self._is_out_of_time:
            places, calls = counted(len(self._mix.places), self._mix.noun), len(self._mix.errors)
            done = f"{len(self.effects):,} of {places} ranked"
            done += f" on {self._calls_ranked:,} of {calls:,} calls" * (self._calls_ranked > 0)
            yield f"The budget of {self._seconds:g} s ran out, with {done}. Give a larger budget."
