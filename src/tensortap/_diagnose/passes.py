"""The search for the pass at fault, by turning passes off."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable, Sequence

from tensortap._core.errors import Error
from tensortap._core.experiments import Passes
from tensortap._core.findings import Finding
from tensortap._core.progress import Budget
from tensortap._core.text import listing


def blame(finding: Finding, stages: Iterable[Passes], budget: Budget) -> Finding:
    """Settle the stage of a finding, and name its pass if turning that off cures it."""
    outcomes = set()
    for passes in stages:
        search = _Search(passes, budget)
        if cured := search.cures(None):
            names = search.culprits()
            title = passes.title(names) if names else None
            return dataclasses.replace(finding, stage=passes.stage, pass_name=title, passes=names)
        outcomes.add(cured)
    is_in_kernel = finding.stage is None and outcomes == {False}
    return dataclasses.replace(finding, stage="codegen") if is_in_kernel else finding


class _Search:
    def __init__(self, passes: Passes, budget: Budget) -> None:
        self._passes = passes
        self._budget = budget
        self._outcomes: dict[frozenset[str] | None, bool | None] = {frozenset(): False}

    def cures(self, names: Sequence[str] | None) -> bool | None:
        """None where the model does not run without them."""
        key = None if names is None else frozenset(names)
        if key not in self._outcomes:
            off = "optimizations" if names is None else listing(names, most=2)
            self._budget.spend_on(f"naming the pass: running without {off}")
            try:
                self._outcomes[key] = self._passes.cures(names)
            except Error:
                self._outcomes[key] = None
        return self._outcomes[key]

    def culprits(self) -> tuple[str, ...]:
        """Those after which the fault first shows. An earlier one may only have paved the way."""
        found = self._bisected()
        if None not in self._outcomes.values():
            return found
        # Some passes depend on later ones, so a bisection has been misled.
        return next(((x,) for x in reversed(self._passes.names) if self.cures([x])), found)

    def _bisected(self) -> tuple[str, ...]:
        order = self._passes.names
        found: list[str] = []
        if not self.cures(order):
            return ()
        # With one pass off, another may make the same mistake later.
        while not self.cures(found):
            last = bisect.bisect_left(
                range(len(order)), True, key=lambda i: not self.cures([*found, *order[i + 1 :]])
            )
            if last == len(order) or order[last] in found:
                return ()
            found.append(order[last])
        return tuple(found)
