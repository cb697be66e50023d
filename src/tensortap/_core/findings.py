"""What judging a stage of the compiler brings to light."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tensortap._core.crashes import Crash
from tensortap._core.graph import Operation, Source
from tensortap._core.lines import merge
from tensortap._core.precision import FLOAT32_ROUNDOFF, ReducedPrecision
from tensortap._core.records import Line, Phase, Stage, Step

Cause: TypeAlias = Literal["rounding", "tie", "randomness", "quantization"]

_LEAP = 8.0


class Severity(enum.IntEnum):
    """How wrong a value is."""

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

    stage: Stage | None  # None until an experiment has settled it
    mismatch: Mismatch
    suspects: tuple[Operation, ...]  # likeliest first
    phase: Phase = "forward"
    step: Step | None = None
    pass_name: str | None = None
    # Lines to name before the suspects' own, such as Python that runs no tensor operation.
    lines: tuple[Line, ...] = ()
    # The result that is wrong, where no operation is under suspicion.
    result: str | None = None
    passes: tuple[str, ...] = ()  # those that cure it when they are turned off together
    # The program that the suspects belong to, where that is earlier than what the compiler got.
    source: Source | None = None
    crash: Crash | None = None  # where there is no wrong value, since the compiler raised
    needs_earlier_calls: bool = False
    is_eager: bool = False  # no compiler had a part in it
    cause: str | None = None  # in words, where the cure or the program's own calls have told
    gone_if: str | None = None  # the text of a `Change` to its first suspect that cures it

    @property
    def all_lines(self) -> tuple[Line, ...]:
        """Its own and its suspects', likeliest first."""
        return merge([*((line,) for line in self.lines), *(op.lines for op in self.suspects)])


@dataclass(frozen=True)
class Counterpart:
    """What the reference has in the culprit's place: its lines, and its operations as code."""

    lines: tuple[Line, ...]
    code: tuple[str, ...]


@dataclass(frozen=True)
class Divergence:
    """A difference between two models or runs that is not rounding, and that reaches a result.

    All but `module` and `counterpart` is of the other. Without `values` or `call`, it has no place.
    """

    sentences: tuple[str, ...]
    values: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    lines: tuple[Line, ...] = ()
    module: str | None = None
    phase: Phase = "forward"
    row: int | None = None
    counterpart: Counterpart | None = None
    call: int | None = None
    kind: str | None = None  # as in `Culprit`
    iteration: int | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Picture:
    """A value at a glance."""

    description: str  # its dtype and shape
    low: float
    high: float
    histogram: tuple[int, ...]  # equal bins from `low` to `high`, over a sample
    # The largest error in each block, with the last axis across. Empty where there is none.
    error_map: tuple[tuple[float, ...], ...] = ()
    # How many of the sample the histogram leaves out, by their kind.
    left_out: tuple[tuple[str, int], ...] = ()
    is_sample: bool = False  # or else all of the elements
    moment: str | None = None  # as in "call 3", where the value was recorded several times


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
    counterpart: Step | None = None  # in the reference, under `compare`
    node: str | None = None  # the name under which its loss is ranked


@dataclass(frozen=True)
class Growth:
    """A place where the relative difference between a run and its reference grows."""

    before: float
    after: float
    factor: float  # `after` over `before`, or over one rounding where that is more
    operation: Operation | None
    cause: Cause = "rounding"
    step: Step | None = None
    # The positions in its audit of findings at this step or at those that it reads.
    fed_by: tuple[int, ...] = ()

    @property
    def is_leap(self) -> bool:
        return self.factor > _LEAP

    @property
    def weight(self) -> float:
        """Ranks a leap by its factor, above any gradual rise, which goes by its size."""
        return self.factor if self.is_leap else self.after - self.before


@dataclass(frozen=True)
class Drift:
    """How far one value is from what a reference run holds, and where that built up."""

    size: int | None  # its number of elements; None for a loss that all later values share
    error: float = 0.0
    growths: tuple[Growth, ...] = ()

    def after_step(
        self, error: float, size: int, roundoff: float, operation: Operation | None, **growth: Any
    ) -> Drift:
        """The drift after one more step. It keeps the leaps and the largest other rise."""
        factor = error / max(self.error, roundoff or FLOAT32_ROUNDOFF)
        found = (*self.growths, Growth(self.error, error, factor, operation, **growth))
        rise = max((x for x in found if not x.is_leap), key=lambda x: x.weight, default=None)
        kept = tuple(x for x in found if x.is_leap or (x is rise and x.weight > 0))
        return Drift(size, error, kept)

    @staticmethod
    def largest(drifts: Iterable[Drift | None]) -> Drift:
        return max(filter(None, drifts), key=lambda drift: drift.error, default=Drift(0))


@dataclass
class Audit:
    """The judgement of the steps of one stage of a compiler, of a second model or of a run."""

    rows: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    divergence: Divergence | None = None
    # The differences that this stage was seen to build up, in the order of the values.
    drifts: list[Drift] = field(default_factory=list)
    overflow: Operation | None = None  # the first whose result is too large for float16
    # For each step, what its settings let it give up, where that may have mattered.
    reduced: list[ReducedPrecision] = field(default_factory=list)
    # Places where a fault could have passed unseen, in words.
    blind_spots: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        """Whether no step is off by more than a faint difference."""
        return not any(finding.mismatch.severity for finding in self.findings)

    @property
    def largest_error(self) -> float:
        """Of the steps that were cleared."""
        return max((row.error or 0.0 for row in self.rows if not row.wrong), default=0.0)
