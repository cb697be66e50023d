"""What judging a stage of the compiler brings to light."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from tensortap._core.graph import Operation
from tensortap._core.records import Line, Phase, Stage, Step

Cause: TypeAlias = Literal["rounding", "tie", "randomness", "quantization"]

_LEAP = 8.0


class Severity(enum.IntEnum):
    FAINT = 0  # only the sign of a zero, or a tiny number flushed to zero
    MINOR = 1  # more than rounding, but an ordinary test of this value would pass
    DTYPE = 2  # the right numbers in the wrong type
    MAJOR = 3


@dataclass(frozen=True)
class Mismatch:
    """How a value is wrong."""

    # Completes "... is wrong ", as in "in 3 of 48 elements: [0, 3] is 0, should be 61".
    text: str
    severity: Severity = Severity.MAJOR
    # The largest absolute difference that rounding would have explained.
    allowed: float = 0.0


@dataclass(frozen=True)
class Finding:
    """A value that one stage of the compiler gets wrong, from inputs that were right."""

    stage: Stage
    mismatch: Mismatch
    suspects: tuple[Operation, ...]  # likeliest first
    phase: Phase = "forward"
    step: Step | None = None
    pass_name: str | None = None
    # Lines to name before the suspects' own, such as Python that runs no tensor operation.
    lines: tuple[Line, ...] = ()
    # Whatever the back end that made this finding wants to remember about it.
    detail: object = None


@dataclass(frozen=True)
class Picture:
    """A value at a glance."""

    description: str  # its dtype and shape
    low: float
    high: float
    histogram: tuple[int, ...]  # equal bins from `low` to `high`, over a sample
    # The largest error in each block, with the last axis across. Empty where there is none.
    error_map: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True)
class Row:
    """One judged step. Errors are root mean squares, relative to the size of the value."""

    step: Step
    reads: tuple[str, ...] = ()
    error: float | None = None  # its own, from the inputs that it saw; None if unchecked
    allowance: float | None = None
    accumulated: float | None = None  # against a reference run of the whole graph
    wrong: bool = False
    unchecked: str | None = None  # the reason
    picture: Picture | None = None


@dataclass(frozen=True)
class Growth:
    """The place where a harmless difference grows most."""

    cause: Cause
    before: float
    after: float
    factor: float  # `after` over `before`, or over one rounding where that is more
    operation: Operation | None
    step: Step | None = None
    # Findings at this step or at those that it reads: the growth may be their doing.
    fed_by: tuple[Finding, ...] = ()

    @property
    def weight(self) -> float:
        return weight_of(self.before, self.after, self.factor)


def weight_of(before: float, after: float, factor: float) -> float:
    """Ranks a leap by its factor, above any gradual rise, which goes by its size."""
    return factor if factor > _LEAP else after - before


@dataclass
class Audit:
    """The judgement of one stage of the compiler."""

    rows: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    growth: Growth | None = None
    # The largest relative difference that this stage was seen to build up.
    accumulated: float = 0.0
    random: bool = False
    # Places where a fault could have passed unseen, in words.
    blind_spots: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, growth: Growth) -> None:
        if growth.weight > (self.growth.weight if self.growth else 0.0):
            self.growth = growth
