"""The results of both models for one call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tensortap._core.dataflow import Dataflow
from tensortap._core.results import Results
from tensortap._core.text import listing
from tensortap._numerics import measure, results

_LARGEST_ERROR = 1e3  # also that of a NaN, or of another shape


@dataclass(frozen=True)
class Outcome:
    """`matched` has the other's result for each of the reference's that has one."""

    call: int
    expected: Results
    actual: Results
    matched: Mapping[str, str]

    @cached_property
    def errors(self) -> dict[str, float]:
        """Relative, by the reference's names."""
        return {
            name: measure.relative_error(self.actual[other], self.expected[name], _LARGEST_ERROR)
            for name, other in self.matched.items()
        }

    @property
    def error(self) -> float:
        return max(self.errors.values())

    @cached_property
    def differing(self) -> list[str]:
        """The worst comes first."""
        pairs = self.matched.items()
        found = [a for a, b in pairs if not results.agree(self.actual[b], self.expected[a])]
        return sorted(found, key=self.errors.__getitem__, reverse=True)

    def restricted(self, theirs: Dataflow, own: Dataflow) -> tuple[Dataflow, Dataflow]:
        """The reference and the other model with only the matched results, in one order."""
        both = [(a, b) for a, b in self.matched.items() if a in theirs.results and b in own.results]
        return (
            replace(theirs, results={a: theirs.results[a] for a, _ in both}),
            replace(own, results={b: own.results[b] for _, b in both}),
        )

    def sentence(self) -> str:
        if not self.differing:
            return "The results agree."
        name = self.differing[0]
        got, want = self.actual[self.matched[name]], self.expected[name]
        if got.shape != want.shape:
            return f"The result {name} has shape {list(got.shape)}, should be {list(want.shape)}."
        if self.errors[name] in (0, _LARGEST_ERROR):
            mismatch = results.mismatch_of(name, {name: got}, self.expected)
            return f"The result {name} differs {mismatch.text if mismatch else 'entirely'}."
        return f"The result {name} differs by a relative {self.errors[name]:.2g}."

    def warnings(self) -> Iterator[str]:
        if alone := [name for name in self.expected if name not in self.matched]:
            yield f"Not compared: only the reference returns {listing(alone, most=4)}."
        if alone := [name for name in self.actual if name not in self.matched.values()]:
            yield f"Not compared: only the other model returns {listing(alone, most=4)}."
