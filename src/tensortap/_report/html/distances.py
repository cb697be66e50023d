"""The chart of how far two runs are apart in each iteration."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tensortap._report.content import Distance

# Places are in percent of the chart. Equal bits have a line of their own, below the scale.
_LEFT, _RIGHT, _TOP, _BOTTOM, _EQUAL = 7.0, 98.0, 10.0, 78.0, 90.0
_MOST_POINTS, _MOST_TICKS, _MOST_LEVELS = 500, 10, 5


@dataclass(frozen=True)
class Chart:
    """A curve for each kind of result, on a logarithmic scale."""

    curves: dict[str, str]  # as the points of a polyline
    levels: list[tuple[float, str]]
    ticks: list[tuple[float, int]]
    jump: tuple[float, str] | None


def chart_of(distances: Sequence[Distance], parts_at: int | None) -> Chart | None:
    """None for a single iteration. Each point is the largest of those that it stands for."""
    if not distances or (first := distances[0].iteration) == (last := distances[-1].iteration):
        return None
    errors = [error for x in distances for error in x.errors.values() if error]
    low = math.floor(math.log10(min(errors, default=1e-8)))
    high = max(math.ceil(math.log10(max(errors, default=1e-6))), low + 1)

    def across(iteration: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (iteration - first) / (last - first), 2)

    def height(error: float) -> float:
        share = (math.log10(error) - low) / (high - low) if error else None
        return _EQUAL if share is None else round(_BOTTOM - (_BOTTOM - _TOP) * share, 2)

    stride = (last - first) // _MOST_POINTS + 1
    largest: defaultdict[str, dict[int, float]] = defaultdict(dict)
    for each in distances:
        at = each.iteration - (each.iteration - first) % stride
        for label, error in each.errors.items():
            largest[label][at] = max(error, largest[label].get(at, 0.0))
    curves = {
        label: " ".join(f"{across(at)},{height(error)}" for at, error in points.items())
        for label, points in largest.items()
    }
    powers = range(high, low - 1, -((high - low) // _MOST_LEVELS + 1))
    levels = [*((height(10.0**x), f"1e{x}" if x else "1") for x in powers), (_EQUAL, "equal bits")]
    ticks = [(across(x), x) for x in range(first, last + 1, (last - first) // _MOST_TICKS + 1)]
    jump = None if parts_at is None else (across(max(parts_at, first)), f"they part in {parts_at}")
    return Chart(curves, levels, ticks, jump)
