"""Comparing two recordings, call by call and rank by rank."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from tensortap._core import progress
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.findings import Audit, Cause, Divergence, Drift, Growth, Picture, Row
from tensortap._core.graph import as_operation
from tensortap._core.precision import FLOAT32_ROUNDOFF, QUANTIZED, ReducedPrecision
from tensortap._core.text import counted, listing
from tensortap._diagnose import explain, verdict
from tensortap._diagnose.reporting import report_on
from tensortap._diagnose.verdict import Decision
from tensortap._diff import difference
from tensortap._diff.divergence import CallComparison, CarriedError, Judged
from tensortap._diff.eager import diff as eager
from tensortap._diff.eager.run import has_operations
from tensortap._diff.edits import find_edit
from tensortap._diff.flow import Flow
from tensortap._diff.revision import Revision
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import LARGEST_ERROR, Matched
from tensortap._numerics.picture import picture
from tensortap._numerics.thresholds import UNRECOGNIZABLE, most_rounding
from tensortap._recording.layout import files_in
from tensortap._recording.reader import Recording, first_part, parts_of
from tensortap._report.about import About, versions
from tensortap._report.content import (
    Coverage,
    Unchecked,
    saying,
    with_evidence,
)
from tensortap._report.report import Report

_ACCUMULATES = "Differences accumulate here: unlike check, diff does not judge each step alone."
_RANKING = "To learn where precision is lost, run tensortap compare on the two models."
_ONLY_IN = ("in A, but not aligned with B", "in B, but not aligned with A")


def diff(
    a: Recording | str | os.PathLike[str],
    b: Recording | str | os.PathLike[str],
    *,
    exact: bool = False,
) -> Report:
    """Align two recorded runs, and name the first place where they part beyond rounding.

    Args:
        a: The run that counts as right: a recording, or its folder.
        b: The other. The culprit's lines and names are from this one.
        exact: Whether the first bit that differs and reaches a result counts. It needs
            recordings that were made with `eager`.

    Returns:
        A `Report`. If its verdict is "diverged", the `culprit` has the line, the `iteration`,
        the `rank`, and the `kind` of the difference.

    Raises:
        Error: A folder is not a recording.

    >>> for folder, rate in [("a", 0.1), ("b", 0.2)]:
    ...     with tt.watch(eager=True, record=folder):
    ...         weight = torch.ones(8, requires_grad=True)
    ...         weight.square().sum().backward()
    ...         _ = torch.optim.SGD([weight], rate).step()
    >>> "lr is 0.2, and 0.1 in A" in str(tt.diff("a", "b"))
    True
    """
    with progress.shown_on_terminal():
        progress.announce("reading the recordings")
        first, second = (x if isinstance(x, Recording) else Recording(x) for x in (a, b))
        progress.announce("comparing the recordings")
        read = (*files_in(first.path), *files_in(second.path))
        if has_operations(first) and has_operations(second):
            report = eager.report(first, second, exact)
        elif exact:
            raise Error(
                "Only recordings of every operation hold the bits of each value. Make both with "
                "tensortap run --eager --record, or leave out --exact."
            )
        else:
            report = _Diff(first, second).report()
        return with_evidence(report, inputs=read, about=_about(first, second), is_diff=True)


class _Diff:
    """Two recordings side by side. It holds only the call that it will show."""

    def __init__(self, a: Recording, b: Recording) -> None:
        self._a, self._b = a, b
        self._shown: CallComparison | None = None
        self._calls = 0
        self._compared: dict[str, bool] = {}  # whether its elements were always kept
        self._unchecked: dict[Unchecked, None] = {}
        self._gaps: dict[str, None] = {}  # why agreement would prove too little
        self._warnings: dict[str, None] = {}
        self._returned: Matched | None = None  # only `trace` records what a call returns
        try:
            first, second = first_part(a).results(), first_part(b).results()
            if first is not None and second is not None:
                self._returned = Matched.of(first, second)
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
        if comparison.judged and (self._shown is None or _rank(comparison) > _rank(self._shown)):
            self._shown = comparison
        for judged in comparison.judged:
            a, b = comparison.a.events[judged.pair.a], comparison.b.events[judged.pair.b]
            name = b.name
            self._compared[name] = self._compared.get(name, True) and a.kept and b.kept
            if judged.heals and comparison.first is None:
                self._warnings[f"{name} differs, but what is computed from it agrees."] = None
        flows = (comparison.a, comparison.b)
        for flow, positions, reason in zip(flows, comparison.unpaired(), _ONLY_IN, strict=True):
            self._unchecked.update(
                {Unchecked(flow.events[x].name, reason): None for x in positions}
            )
        self._gaps.update(dict.fromkeys(comparison.damage))
        if self._returned:
            alone = {"A": self._returned.lacking, "B": self._returned.surplus}
            told = (f"Only {side} returns {listing(x, most=4)}." for side, x in alone.items() if x)
            self._gaps.update(dict.fromkeys(told))
        elif comparison.first is None and (results := comparison.uncompared_results()):
            self._gaps[f"Nothing in the other recording corresponds to {listing(results)}."] = None

    def report(self) -> Report:
        gaps, shown = [*self._gaps, *_missing(self._a, self._b)], self._shown
        audit = Audit(_rows(shown) if shown else [])
        if shown is None:
            decision = Decision(["The recordings have no value in common to compare."])
        elif _quantizes(self._a) != _quantizes(self._b):
            decision = Decision([f"Only one is quantized, so nearly all values differ. {_RANKING}"])
        else:
            decision = self._decided(shown, audit, bool(gaps))
        checked = len(self._compared)
        coverage = Coverage(checked + len(self._unchecked), checked)
        warnings = (*gaps, *self._remarks(), *self._warnings)
        report = report_on(
            decision, [audit], (self._coverage(), _ACCUMULATES), warnings, None, coverage
        )
        if shown and decision.cause and _dtypes(shown.a) != _dtypes(shown.b):
            report = saying(report, _RANKING)
        error = self._returned.error if self._returned else LARGEST_ERROR
        return with_evidence(
            dataclasses.replace(
                report,
                unchecked=tuple(self._unchecked),
                calls=self._calls,
                error=error if error < LARGEST_ERROR else None,
            ),
            source=(shown.b.part if shown else first_part(self._b)).source,
            caption=tuple(self._caption(shown)) if shown else (),
        )

    def _decided(self, shown: CallComparison, audit: Audit, has_gaps: bool) -> Decision:
        matched = self._returned if self._returned and self._returned.names else _ends(shown)
        comparison = matched.comparison("A")
        roundoff = max(judged.found.roundoff for judged in shown.judged)
        audit.reduced.append(ReducedPrecision(operand_roundoff=roundoff))
        audit.drifts.append(_drift(shown, audit.rows))
        if shown.first and (comparison.differing or matched is not self._returned or has_gaps):
            audit.divergence = self._diverged(shown, shown.first)
        elif shown.first:
            name = shown.b.events[shown.first.pair.b].name
            self._warnings[f"{name} differs, but the results agree."] = None
        elif matched is self._returned:
            audit.divergence = _returns_another(shown, matched, comparison)
        steep = [x for x in shown.judged if x.is_steep and matched.error > most_rounding(roundoff)]
        if min(_last_error(shown), shown.judged[-1].incoming) > UNRECOGNIZABLE:
            audit.blind_spots.append("The runs have drifted too far apart to show a jump.")
        elif steep:
            audit.blind_spots.append(
                f"The difference grows from {steep[0].incoming:.1g} to {steep[0].found.error:.1g} "
                f"at {self._where(shown, steep[0])}. Only a replay could tell if that is rounding."
            )
        comparison = Comparison(
            comparison.actual, comparison.reference.with_declared_precision([audit])
        )
        gaps = [*["Not everything could be compared."] * has_gaps, *audit.blind_spots]
        return verdict.decide(comparison, [audit], gaps=gaps)

    def _coverage(self) -> str:
        values = counted(len(self._compared), "value")
        calls = f" over {counted(self._calls, 'call')}" if self._calls > 1 else ""
        unseen = "" if self._returned else " Which of them are returned was not recorded."
        return f"{values} compared{calls}, {len(self._unchecked):,} not aligned.{unseen}"

    def _caption(self, shown: CallComparison) -> Iterator[str]:
        if errors := self._returned and self._returned.errors:
            worst = max(errors, key=errors.__getitem__)
            which = f"The worst result, {worst}," if len(errors) > 1 else "The result"
            differs = f"{which} differs by a relative {_capped(errors[worst])}."
            yield differs if errors[worst] else "The results that both return are equal."
        peak = max(shown.judged, key=lambda judged: judged.found.error)
        if error := peak.found.error:
            yield f"The difference peaks at {_capped(error)}, in {self._where(shown, peak)}."
        is_one_of_many = len(self._b.calls) > 1 or len(self._b.ranks) > 1
        moment = f", in call {shown.b.call} on rank {shown.b.part.rank}" * is_one_of_many
        yield f"The code, names and histograms are those of B{moment}."

    def _remarks(self) -> Iterator[str]:
        if has_operations(self._a) or has_operations(self._b):
            yield "Only one was recorded with --eager, so only compiled code was compared."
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

    def _diverged(self, comparison: CallComparison, judged: Judged) -> Divergence:
        a, b = comparison.a.events[judged.pair.a], comparison.b.events[judged.pair.b]
        edit = find_edit(comparison, judged.pair)
        event = comparison.b.events[edit.position]
        lines, step = (
            tuple(dict.fromkeys([*edit.lines, *event.lines, *event.step.lines])),
            event.step,
        )
        what = f"{self._where(comparison, judged)} {difference.describe(a, b, judged.found)}"
        sentences = (f"{what}. The values compared before it agree.", edit.sentence)
        module = event.module if not lines or lines[0] in event.lines else None
        place = lines, module, step.phase, judged.pair.b
        return Divergence(sentences, (event.name,), step.ops, (str(step),), *place)


def _ends(comparison: CallComparison) -> Matched:
    """What stands for the results: the last values, or their range and mean if that is all."""
    found: tuple[dict[str, Array], dict[str, Array]] = {}, {}
    for judged in comparison.ends:
        a, b = comparison.a.events[judged.pair.a], comparison.b.events[judged.pair.b]
        for side, event in zip(found, (a, a if judged.found.same else b), strict=True):
            numbers = event.statistics.low, event.statistics.high, event.statistics.mean
            value = event.value if judged.found.by_value else [x or 0.0 for x in numbers]
            side[b.name] = np.asarray(value).ravel()
    return Matched(*found, {name: name for name in found[0]})


def _returns_another(
    shown: CallComparison, matched: Matched, comparison: Comparison
) -> Divergence | None:
    """A result is a compared value, or is made from such without a step."""
    allowance = max(max(x.allowance, 2 * x.found.error) for x in shown.judged)
    for found in comparison.differences:
        if matched.errors[found.name] > max(allowance, most_rounding(comparison.roundoff(found))):
            edited = [line for line, change in shown.b.revised.items() if change.b == line]
            cause = "All compared values agree, so B returns a different or an unrecorded value."
            sentences = explain.result(comparison, found), cause
            return Divergence(sentences, (matched.names[found.name],), lines=tuple(edited[::-1]))
    return None


def _drift(comparison: CallComparison, rows: Sequence[Row]) -> Drift:
    """How large the difference became, and where it grew most."""
    sound = [judged for judged in comparison.judged if not judged.heals] or comparison.judged
    steepest = max(sound, key=_growth)
    step, found = rows[steepest.pair.b].step, steepest.found
    operation = as_operation("".join(step.ops[-1:]) or step.name, step.lines, step.module)
    operation = dataclasses.replace(operation, code=lambda: str(step))
    cause: Cause = "rounding" if found.roundoff else "tie"
    growth = Growth(steepest.incoming, found.error, _growth(steepest), operation, cause, step)
    return Drift(None, min(max(x.found.error for x in sound), 1.0), (growth,) * (found.error > 0))


def _capped(error: float) -> str:
    return f"{error:.2g}" if error < LARGEST_ERROR else f"{LARGEST_ERROR:g} or more"


def _about(a: Recording, b: Recording) -> About:
    about, used = {}, {}
    for label, recording in (("A", a), ("B", b)):
        manifest = first_part(recording).manifest
        about[label] = ", of ".join(filter(None, [str(recording.path), manifest.title]))
        used[f"Versions of {label}"] = versions(manifest.libraries)
    first, second = used.values()
    return about | ({"Versions": first} if first == second else used)


def _quantizes(recording: Recording) -> bool:
    return any(QUANTIZED.search(op) for step in first_part(recording).steps for op in step.ops)


def _dtypes(flow: Flow) -> set[str]:
    return {x.statistics.dtype for x in flow.events if "float" in x.statistics.dtype}


def _growth(judged: Judged) -> float:
    return judged.found.error / max(judged.incoming, judged.found.roundoff, FLOAT32_ROUNDOFF)


def _rank(comparison: CallComparison) -> tuple[bool, float]:
    return not all(judged.found.same for judged in comparison.ends), _last_error(comparison)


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


def _rows(comparison: CallComparison) -> list[Row]:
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
            error, wrong = min(judged.found.error, LARGEST_ERROR), judged.parts
            drawn = _picture(comparison, judged) if judged.found.by_value else None
            # An allowance that follows a difference from its birth says nothing any more.
            allowance = None if position > divergence and error and not wrong else judged.allowance
            rows.append(Row(step, reads, error, allowance, wrong=wrong, picture=drawn))
    return rows


def _picture(comparison: CallComparison, judged: Judged) -> Picture | None:
    reference = comparison.a.events[judged.pair.a].value if judged.found.error else None
    return picture(comparison.b.events[judged.pair.b].value, reference)
