"""Comparing what two recorded calls returned, which no step shows."""

from __future__ import annotations

from dataclasses import dataclass

from tensortap._core.errors import Error
from tensortap._core.results import Results
from tensortap._core.text import listing
from tensortap._numerics import matching, measure
from tensortap._numerics.difference import most_rounding
from tensortap._recording.part import Part

MOST_ERROR = 1e3


def capped(error: float) -> str:
    return f"{error:.2g}" if error < MOST_ERROR else f"{MOST_ERROR:g} or more"


@dataclass(frozen=True)
class Returned:
    """The results of both recordings, and B's for each of A's that has one."""

    a: Results
    b: Results
    matched: dict[str, str]

    @staticmethod
    def of(a: Part, b: Part) -> Returned | None:
        """None if either has none recorded. Raises `Error` where a file is damaged."""
        first, second = a.results(), b.results()
        if first is None or second is None:
            return None
        try:
            return Returned(first, second, matching.matched(first, second))
        except Error:
            return Returned(first, second, {})

    def gaps(self) -> list[str]:
        alone = {
            "A": [name for name in self.a if name not in self.matched],
            "B": [name for name in self.b if name not in self.matched.values()],
        }
        return [f"Only {side} returns {listing(x, most=4)}." for side, x in alone.items() if x]

    def sentence(self) -> str:
        pairs = ((other, self.a[name], self.b[other]) for name, other in self.matched.items())
        errors = {name: measure.relative_error(b, a, MOST_ERROR) for name, a, b in pairs}
        if not any(errors.values()):
            return "The results that both return are equal." if errors else "No results pair up."
        worst = max(errors, key=errors.__getitem__)
        which = f", {worst}," if len(errors) > 1 else ""
        subject = f"The {'worst ' * bool(which)}result{which}"
        return f"{subject} differs by a relative {capped(errors[worst])}."

    def beyond(self, allowance: float) -> tuple[str, str] | None:
        """The first of B's results that differs by more, and a sentence on it."""
        for name, other in self.matched.items():
            a, b = self.a[name], self.b[other]
            if a.shape != b.shape:
                return other, f"{other} has shape {list(a.shape)} in A and {list(b.shape)} in B."
            rounding = max(most_rounding(measure.roundoff(x.dtype)) for x in (a, b))
            if (error := measure.relative_error(b, a, MOST_ERROR)) > max(allowance, rounding):
                return other, f"{other} differs by a relative {error:.2g}."
        return None
