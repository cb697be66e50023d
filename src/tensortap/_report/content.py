"""What a report says."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

from tensortap._core.experiments import Scope
from tensortap._core.findings import Cause, Counterpart, Row
from tensortap._core.lines import Listing, is_users, source_text
from tensortap._core.records import Line, Phase, Stage
from tensortap._report.about import About

Verdict: TypeAlias = Literal["match", "benign", "fault", "crash", "diverged", "inconclusive"]
CLEARED: tuple[Verdict, ...] = ("match", "benign")
BEST_FIRST: tuple[Verdict, ...] = ("match", "benign", "inconclusive", "diverged", "crash", "fault")
_FOREMOST = 3


class _Keyed:
    """Lets a record be read like its JSON object."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass(frozen=True)
class Coverage(_Keyed):
    """How many steps the program runs, and how many were compared with a reference."""

    steps: int
    checked: int


@dataclass(frozen=True)
class Unchecked(_Keyed):
    """A step that was not compared with a reference."""

    step: str
    reason: str


@dataclass(frozen=True)
class Workaround(_Keyed):
    """A change that makes the results right, as text to paste."""

    scope: Scope
    text: str
    verified: bool


@dataclass(frozen=True)
class Culprit:
    """The place where a program first goes wrong.

    Attributes:
        lines: Each a `Line`, the likeliest first.
        module: The path of the module that runs the first of them.
        ops: The kinds of the operations at fault, and `values` the names of what they yield.
        phase: "forward" or "backward".
        stage: The compiler's stage that is at fault, and `pass_name` its pass, where known.
        call: The call that shows it, counted from 0.
        kind: What differs first in two runs, or the variation under `invariance`.
        iteration: In two runs, the optimizer steps before it. `rank` is the process.
    """

    stage: Stage | None
    pass_name: str | None
    phase: Phase
    ops: tuple[str, ...]
    values: tuple[str, ...]
    lines: tuple[Line, ...]
    module: str | None
    call: int | None = field(default=None, compare=False)
    kind: str | None = None
    iteration: int | None = field(default=None, compare=False)
    rank: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Loss(_Keyed):
    """A node of the reference, and the results' error when it alone has lower precision."""

    node: str
    module: str | None
    effect: float


@dataclass(frozen=True)
class Distance:
    """How far two runs are apart in one iteration: a relative error for each kind of result."""

    iteration: int
    errors: dict[str, float]


@dataclass(frozen=True)
class Evidence:
    """What the views show beyond the JSON keys."""

    # Sentences that say what was found, most important first.
    findings: tuple[str, ...] = ()
    # Sentences that say how far that can be trusted, on one line.
    scope: tuple[str, ...] = ()
    # The place to show: the culprit's, or where a harmless difference grows.
    lines: tuple[Line, ...] = ()
    module: str | None = None
    code: tuple[str, ...] = ()  # its operations, for a model without source lines
    step: int | None = None  # the index of its row
    rows: tuple[Row, ...] = ()
    headline: str | None = None  # in place of the verdict
    # The code on a line. A recording brings its own, since the files that it names are not read.
    source: Callable[[Line], str] = source_text
    about: About = field(default_factory=dict)
    caption: tuple[str, ...] = ()  # sentences on the rows, which only a page shows
    is_diff: bool = False
    distances: tuple[Distance, ...] = ()
    models: tuple[str, ...] = ()  # the reference and the other, under `compare`
    counterpart: Counterpart | None = None
    inputs: tuple[Path, ...] = ()  # the files that no output may replace
    save_repaired: Callable[[Path], None] | None = None
    # Verifies a reproducer and writes it, or raises.
    save_repro: Callable[[Path], None] | None = None

    def foremost_lines(self) -> list[Line]:
        """The first three, and a library's own if they are all the user's, who only calls it."""
        first = self.lines[:_FOREMOST]
        in_library = [x for x in self.lines if not is_users(x.file)][:1]
        return list(dict.fromkeys([*first, *in_library]))

    def indented(self, line: Line) -> str | None:
        """The code on a line, with its indentation. A recording has only the lines that ran."""
        if isinstance(self.source, Listing):
            return self.source.lines.get(line)
        return linecache.getline(line.file, line.line)


@dataclass(frozen=True)
class ReportContent:
    """All of a `Report` but its views, which are made from this."""

    verdict: Verdict
    cause: Cause | None = None
    undisturbed: bool | None = None
    coverage: Coverage = Coverage(0, 0)
    unchecked: tuple[Unchecked, ...] = ()
    warnings: tuple[str, ...] = ()
    culprit: Culprit | None = None
    workaround: Workaround | None = None
    schema: int = 1
    calls: int = field(default=0, kw_only=True)
    error: float | None = field(default=None, kw_only=True)
    losses: tuple[Loss, ...] = field(default=(), kw_only=True)
    keep: tuple[str, ...] | None = field(default=None, kw_only=True)
    _evidence: Evidence = field(default=Evidence(), repr=False, compare=False)


_Content = TypeVar("_Content", bound=ReportContent)


def evidence_of(report: ReportContent) -> Evidence:
    """It is private to users, and so not an attribute."""
    return report._evidence


def with_evidence(report: _Content, evidence: Evidence | None = None, **changes: Any) -> _Content:
    """A copy of the report with other evidence, or with changes to its own."""
    changed = dataclasses.replace(evidence or report._evidence, **changes)
    return dataclasses.replace(report, _evidence=changed)


def saying(report: _Content, *sentences: str) -> _Content:
    """A copy of the report whose findings end with these sentences."""
    return with_evidence(report, findings=(*report._evidence.findings, *sentences))


def with_about(report: _Content, first: About) -> _Content:
    return with_evidence(report, about={**first, **report._evidence.about})


def coverage_of(rows: tuple[Row, ...]) -> tuple[Coverage, tuple[Unchecked, ...]]:
    unchecked = tuple(Unchecked(row.step.name, row.unchecked) for row in rows if row.unchecked)
    return Coverage(len(rows), len(rows) - len(unchecked)), unchecked
