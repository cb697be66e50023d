"""Comparing two recordings, call by call and rank by rank."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator

from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._core.findings import Cause, Picture, Row
from tensortap._core.precision import QUANTIZED
from tensortap._core.text import counted, listing
from tensortap._diff import difference
from tensortap._diff.divergence import CallComparison, CarriedError, Judged
from tensortap._diff.edits import find_edit
from tensortap._diff.flow import Flow
from tensortap._diff.returned import MOST_ERROR, Returned, capped
from tensortap._diff.revision import Revision
from tensortap._numerics.picture import picture
from tensortap._recording.layout import files_in
from tensortap._recording.reader import Recording, first_part, parts_of
from tensortap._report.about import About, versions
from tensortap._report.content import (
    Coverage,
    Culprit,
    Evidence,
    Unchecked,
    with_evidence,
)
from tensortap._report.report import Report

_ACCUMULATES = "Differences accumulate here: unlike check, diff does not judge each step alone."
_RANKING = "To learn where precision is lost, run tensortap compare on the two models."
_UNRECOGNIZABLE = 0.3  # a relative difference beyond which nothing can be called the same
_ONLY_IN = ("in A, but not aligned with B", "in B, but not aligned with A")


def diff(a: Recording | str | os.PathLike[str], b: Recording | str | os.PathLike[str]) -> Report:
    """Align two recordings, and name the first step where they part beyond rounding.

    The culprit's lines and names are those of `b`.
    """
    with progress.shown_on_terminal():
        progress.announce("reading the recordings")
        first, second = (x if isinstance(x, Recording) else Recording(x) for x in (a, b))
        progress.announce("comparing the recordings")
        read = (*files_in(first.path), *files_in(second.path))
        return with_evidence(_Diff(first, second).report(), inputs=read)


class _Diff:
    """Holds only the comparison that it will show, however many calls there are."""

    def __init__(self, a: Recording, b: Recording) -> None:
        self._a, self._b = a, b
        self._shown: CallComparison | None = None
        self._calls = 0
        self._all_same = True
        self._compared: dict[str, bool] = {}  # whether its elements were always kept
        self._unchecked: dict[Unchecked, None] = {}
        self._gaps: dict[str, None] = {}  # why agreement would prove too little
        self._warnings: dict[str, None] = {}
        self._returned: Returned | None = None
        try:
            self._returned = Returned.of(first_part(a), first_part(b))
        except Error as error:
            self._gaps[str(error)] = None
        for comparisons in self._by_call():
            self._calls += 1
            for comparison in comparisons:
                self._tally(comparison)
            if parted := [(x.first.pair.b, x) for x in comparisons if x.first]:
                self._shown = min(parted, key=lambda entry: entry[0])[1]
                break

    def _by_call(self) -> Iterator[list[CallComparison]]:
        drifts: defaultdict[int, CarriedError] = defaultdict(CarriedError)
        ranks = [rank for rank in self._a.ranks if rank in self._b.ranks]
        parts = [(parts_of(self._a)[rank], parts_of(self._b)[rank]) for rank in ranks]
        revisions = [Revision(a, b) for a, b in parts]
        for call in sorted(set(self._a.calls).intersection(self._b.calls)):
            yield [
                CallComparison(
                    Flow(a, call, edited.in_a), Flow(b, call, edited.in_b), drifts[b.rank]
                )
                for (a, b), edited in zip(parts, revisions, strict=True)
                if call in a.spans and call in b.spans
            ]

    def _tally(self, comparison: CallComparison) -> None:
        if comparison.judged and (
            self._shown is None or _last_error(comparison) > _last_error(self._shown)
        ):
            self._shown = comparison
        for judged in comparison.judged:
            a, b = comparison.a.events[judged.pair.a], comparison.b.events[judged.pair.b]
            name = b.name
            self._compared[name] = self._compared.get(name, True) and a.kept and b.kept
            self._all_same &= judged.found.same
            if judged.heals and comparison.first is None:
                self._warnings[f"{name} differs, but what is computed from it agrees."] = None
        flows = (comparison.a, comparison.b)
        for flow, positions, reason in zip(flows, comparison.unpaired(), _ONLY_IN, strict=True):
            self._unchecked.update(
                {Unchecked(flow.events[x].name, reason): None for x in positions}
            )
        self._gaps.update(dict.fromkeys(comparison.damage))
        if comparison.first is None and self._returned:
            self._gaps.update(dict.fromkeys(self._returned.gaps()))
        elif comparison.first is None and (results := comparison.uncompared_results()):
            self._gaps[f"Nothing in the other recording corresponds to {listing(results)}."] = None

    def report(self) -> Report:
        gaps = [*self._gaps, *_missing(self._a, self._b)]
        checked = len(self._compared)
        report = Report(
            "inconclusive",
            coverage=Coverage(checked + len(self._unchecked), checked),
            unchecked=tuple(self._unchecked),
        )
        evidence = Evidence(
            scope=(self._coverage(), _ACCUMULATES),
            rows=_rows(self._shown) if self._shown else (),
            source=(self._shown.b.part if self._shown else first_part(self._b)).source,
            about=_about(self._a, self._b),
            caption=tuple(self._caption(self._shown)) if self._shown else (),
            is_diff=True,
        )
        report = with_evidence(report, evidence)
        if self._shown is None or not checked:
            report = _saying(report, "The recordings have no value in common to compare.")
        elif _quantizes(self._a) != _quantizes(self._b):
            report = _saying(
                report, f"Only one is quantized, so nearly all values differ. {_RANKING}"
            )
        elif self._shown.first:
            report = self._diverged(report, self._shown, self._shown.first)
        elif other := self._returned and self._returned.beyond(_allowance(self._shown)):
            report = self._returns_another(report, self._shown, *other)
        elif min(_last_error(self._shown), self._shown.judged[-1].incoming) > _UNRECOGNIZABLE:
            report = self._drifted(report, self._shown)
        elif gaps:
            report = _saying(report, "The compared values agree, but some could not be compared.")
        elif self._all_same:
            report = _saying(dataclasses.replace(report, verdict="match"), "The recordings agree.")
        else:
            report = self._drifted(dataclasses.replace(report, verdict="benign"), self._shown)
        return dataclasses.replace(report, warnings=(*gaps, *self._remarks(), *self._warnings))

    def _coverage(self) -> str:
        values = counted(len(self._compared), "value")
        calls = f" over {counted(self._calls, 'call')}" if self._calls > 1 else ""
        unseen = "" if self._returned else " Which of them are returned was not recorded."
        return f"{values} compared{calls}, {len(self._unchecked):,} not aligned.{unseen}"

    def _caption(self, shown: CallComparison) -> Iterator[str]:
        if self._returned:
            yield self._returned.sentence()
        peak = max(shown.judged, key=lambda judged: judged.found.error)
        if error := peak.found.error:
            yield f"The difference peaks at {capped(error)}, in {self._where(shown, peak)}."
        is_one_of_many = len(self._b.calls) > 1 or len(self._b.ranks) > 1
        moment = f", in call {shown.b.call} on rank {shown.b.part.rank}" * is_one_of_many
        yield f"The code, names and histograms are those of B{moment}."

    def _remarks(self) -> Iterator[str]:
        if by_statistics := sum(not by_value for by_value in self._compared.values()):
            yield (
                f"Only the range and the mean of {counted(by_statistics, 'value')} were compared, "
                "since their elements were not kept."
            )
        a, b = first_part(self._a).manifest.libraries, first_part(self._b).manifest.libraries
        if changed := [f"{x} {a[x]} and {b[x]}" for x in a if a[x] != b.get(x, a[x])]:
            yield f"A and B were recorded with {listing(changed)}."

    def _where(self, comparison: CallComparison, judged: Judged) -> str:
        event = comparison.b.events[judged.pair.b]
        call = f" of call {event.call}" if len(self._b.calls) > 1 else ""
        rank = f" on rank {event.rank}" if len(self._b.ranks) > 1 else ""
        phase = ", backward" if event.step.phase == "backward" else ""
        return f"{event.name} (step {event.step.index}{call}{rank}{phase})"

    def _diverged(self, report: Report, comparison: CallComparison, judged: Judged) -> Report:
        a, b = comparison.a.events[judged.pair.a], comparison.b.events[judged.pair.b]
        edit = find_edit(comparison, judged.pair)
        event = comparison.b.events[edit.position]
        lines = tuple(dict.fromkeys([*edit.lines, *event.lines, *event.step.lines]))
        module = event.module if not lines or lines[0] in event.lines else None
        step = event.step
        what = f"{self._where(comparison, judged)} {difference.describe(a, b, judged.found)}"
        report = with_evidence(
            report,
            findings=(f"{what}. The values compared before it agree.", edit.sentence),
            lines=edit.lines or lines,
            module=module,
            code=(str(step),),
            step=judged.pair.b,
        )
        culprit = Culprit(None, None, step.phase, step.ops, (event.name,), lines, module)
        return dataclasses.replace(report, verdict="diverged", culprit=culprit)

    def _returns_another(
        self, report: Report, comparison: CallComparison, name: str, sentence: str
    ) -> Report:
        edits = comparison.b.revised.items()
        lines = tuple(reversed([line for line, change in edits if change.b == line]))
        cause = "All compared values agree, so B returns a different or an unrecorded value."
        report = with_evidence(report, findings=(f"The result {sentence}", cause), lines=lines)
        culprit = Culprit(None, None, "forward", (), (name,), lines, None)
        return dataclasses.replace(report, verdict="diverged", culprit=culprit)

    def _drifted(self, report: Report, comparison: CallComparison) -> Report:
        """Say how large a difference without a jump became, and where it grew most."""
        sound = [judged for judged in comparison.judged if not judged.heals] or comparison.judged
        steepest = max(sound, key=_growth)
        event = comparison.b.events[steepest.pair.b]
        cause: Cause = "tie" if steepest.found.error and not steepest.found.roundoff else "rounding"
        errors = (x.found.error for x in reversed(sound) if x.found.roundoff and x.found.error)
        ending = f"Toward the end, the values differ by a relative {next(errors, 0.0):.1g}"
        if report.verdict == "benign":
            findings = [f"{ending}, and no step adds more than rounding explains."]
        else:
            findings = [f"{ending}, but no single step explains it."]
        if steepest.found.error:
            findings.append(
                f"The difference grows most at {self._where(comparison, steepest)}, "
                f"from {steepest.incoming:.1g} to {steepest.found.error:.1g}."
            )
        if _dtypes(comparison.a) != _dtypes(comparison.b):
            findings.append(_RANKING)
        report = with_evidence(
            report,
            findings=tuple(findings),
            lines=event.lines[:1],
            module=event.module,
            code=(str(event.step),),
            step=steepest.pair.b,
        )
        benign = report.verdict == "benign"
        return dataclasses.replace(report, cause=cause if benign else None)


def _about(a: Recording, b: Recording) -> About:
    about, used = {}, {}
    for label, recording in (("A", a), ("B", b)):
        manifest = first_part(recording).manifest
        about[label] = ", of ".join(filter(None, [str(recording.path), manifest.title]))
        used[f"Versions of {label}"] = versions(manifest.libraries)
    first, second = used.values()
    return about | ({"Versions": first} if first == second else used)


def _saying(report: Report, sentence: str) -> Report:
    return with_evidence(report, findings=(sentence,))


def _allowance(comparison: CallComparison) -> float:
    """For a result, which is a compared value or is made from such without a step."""
    return max(max(x.allowance, 2 * x.found.error) for x in comparison.judged)


def _quantizes(recording: Recording) -> bool:
    return any(QUANTIZED.search(op) for step in first_part(recording).steps for op in step.ops)


def _dtypes(flow: Flow) -> set[str]:
    return {x.statistics.dtype for x in flow.events if "float" in x.statistics.dtype}


def _growth(judged: Judged) -> float:
    return judged.found.error / max(judged.incoming, judged.found.roundoff, 2.0**-24)


def _last_error(comparison: CallComparison) -> float:
    """Integers, like the choices of an argmax, say little about how far a run has drifted."""
    inexact = (x for x in reversed(comparison.judged) if x.found.roundoff)
    return next(inexact, comparison.judged[-1]).found.error


def _missing(a: Recording, b: Recording) -> Iterator[str]:
    for label, recording, other in [("A", a, b), ("B", b, a)]:
        yield from recording.damage
        if not recording.calls:
            yield f"{label} holds no value. `tensortap view {recording.path}` may say why."
        if any(not part.is_whole for part in parts_of(recording).values()) and not recording.damage:
            yield f"{label} stops before the end of its run."
        if ranks := [str(rank) for rank in recording.ranks if rank not in other.ranks]:
            yield f"Only {label} has rank {listing(ranks)}."
        if calls := sorted(set(recording.calls).difference(other.calls)):
            yield f"Only {label} has call {listing([str(call) for call in calls], most=3)}."


def _rows(comparison: CallComparison) -> tuple[Row, ...]:
    """One for each of B's values."""
    by_position = {judged.pair.b: judged for judged in comparison.judged}
    divergence = comparison.first.pair.b if comparison.first else len(comparison.b.events)
    rows = []
    for position, event in enumerate(comparison.b.events):
        step = dataclasses.replace(
            event.step,
            name=event.name,
            values=(event.name,),
            module=event.module,
            lines=tuple(dict.fromkeys([*event.lines, *event.step.lines])),
        )
        reads = tuple(comparison.b.events[x].name for x in sorted(comparison.b.parents[position]))
        judged = by_position.get(position)
        if judged is None:
            rows.append(Row(step, reads, unchecked=_ONLY_IN[1]))
        else:
            error, wrong = min(judged.found.error, MOST_ERROR), judged.parts
            drawn = _picture(comparison, judged) if judged.found.by_value else None
            # An allowance that follows a difference from its birth says nothing any more.
            allowance = None if position > divergence and error and not wrong else judged.allowance
            rows.append(Row(step, reads, error, allowance, wrong=wrong, picture=drawn))
    return tuple(rows)


def _picture(comparison: CallComparison, judged: Judged) -> Picture | None:
    reference = comparison.a.events[judged.pair.a].value if judged.found.error else None
    return picture(comparison.b.events[judged.pair.b].value, reference)
