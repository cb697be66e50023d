"""A recording at a glance, for `view`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from rich.text import Text

from tensortap._core.text import counted, printable
from tensortap._report import text, trace
from tensortap._report.content import CLEARED, ReportContent, evidence_of
from tensortap._report.trace import TraceTable

_MOST_ROWS = 40
_MOST_ALARMS = 6
_MOST_DAMAGE = 8


@dataclass(frozen=True)
class RecordedFinding:
    """The report about one call on one rank."""

    call: int
    rank: int
    report: ReportContent
    counts: str = "call"  # what that number is of

    @property
    def is_alarm(self) -> bool:
        return self.report.verdict not in CLEARED

    @property
    def moment(self) -> str:
        return f"{self.counts} {self.call}, rank {self.rank}"

    def __str__(self) -> str:
        word = evidence_of(self.report).headline or self.report.verdict.upper()
        return f"{self.moment}: {word} {text.place(self.report)}".rstrip()


@dataclass
class Period:
    """The statistics of one value over some calls, on all ranks."""

    low: float | None = None
    high: float | None = None
    mean: float | None = None
    means: int = 0  # how many went into `mean`
    nans: int = 0
    infinities: int = 0


@dataclass(frozen=True)
class Summary:
    trace: TraceTable  # each value, with its statistics over the whole recording
    title: str  # of the run
    versions: str
    facts: tuple[str, ...]
    findings: tuple[RecordedFinding, ...]  # the earliest first
    damage: tuple[str, ...]
    first_calls: tuple[int, ...]  # of each period
    histories: tuple[dict[int, Period], ...]  # for each row, by period

    @property
    def alarms(self) -> list[RecordedFinding]:
        """An undecided check must not stand before a fault."""
        alarms = (finding for finding in self.findings if finding.is_alarm)
        return sorted(alarms, key=lambda finding: finding.report.verdict == "inconclusive")

    @property
    def cleared(self) -> list[str]:
        undecided = sum(finding.report.verdict == "inconclusive" for finding in self.findings)
        number = undecided + sum(not finding.is_alarm for finding in self.findings)
        but = f", but {undecided:,} of them were inconclusive" if undecided else ""
        return [f"{counted(number, 'check')} found nothing wrong{but}."] if number else []


def render(summary: Summary, width: int | None = None) -> Iterator[Text]:
    yield Text.assemble(("RECORDING", "bold"), f"  {printable(summary.trace.title)}")
    facts = (summary.title, *summary.facts, f"Recorded with {summary.versions}.", *summary.cleared)
    yield from (Text(printable(fact)) for fact in facts if fact)
    yield from trace.notes(summary.damage[:_MOST_DAMAGE], "Damage")
    if len(summary.damage) > _MOST_DAMAGE:
        yield Text(f"And {len(summary.damage) - _MOST_DAMAGE:,} more, which --html lists.")
    yield from trace.notes(summary.trace.notes)
    if alarms := summary.alarms:
        yield Text()
        yield Text(f"The earliest finding, in {alarms[0].moment}:", "bold")
        yield text.render(alarms[0].report)
        yield from (Text(f"Also in {printable(str(x))}") for x in alarms[1:_MOST_ALARMS])
        if len(alarms) > _MOST_ALARMS:
            yield Text(f"And {len(alarms) - _MOST_ALARMS:,} more.")
    if rows := summary.trace.rows:
        yield Text()
        yield from trace.table(rows[:_MOST_ROWS], width)
        if len(rows) > _MOST_ROWS:
            yield Text(f"And {len(rows) - _MOST_ROWS:,} more, which --html shows.", "dim")
