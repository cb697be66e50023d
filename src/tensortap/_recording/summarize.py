"""Boiling a recording down to a summary, in memory that does not grow with its length."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from tensortap._core.errors import Error
from tensortap._core.findings import Picture
from tensortap._core.text import counted
from tensortap._numerics.picture import picture
from tensortap._observe.statistics import Statistics
from tensortap._recording.part import RecordedEvent
from tensortap._recording.reader import Recording, findings_in, parts_of
from tensortap._report.about import versions
from tensortap._report.summary import Period, Summary
from tensortap._report.trace import TraceRow, TraceTable

_MOST_POINTS = 150_000  # values times periods
_FEWEST_PERIODS, _MOST_PERIODS = 8, 200


def summarize(recording: Recording, with_pictures: bool) -> Summary:
    parts = list(parts_of(recording).values())
    calls = recording.calls
    affordable = _MOST_POINTS // max(len(parts[0].values), 1)
    periods = min(len(calls), _MOST_PERIODS, max(affordable, _FEWEST_PERIODS))
    period_of = {call: place * periods // len(calls) for place, call in enumerate(calls)}
    firsts: dict[object, RecordedEvent] = {}
    histories: dict[object, dict[int, Period]] = {}
    totals: dict[object, Period] = {}
    drawn: dict[object, RecordedEvent] = {}
    damage, findings = list(recording.damage), tuple(findings_in(recording))
    alarms = [(x.call, x.rank) for x in findings if x.is_alarm][:1]

    def interest(event: RecordedEvent) -> tuple[bool, ...]:
        return event.kept, (event.call, event.rank) in alarms, event.statistics.nans > 0

    for event in recording:
        key = (event.name, event.step.phase, event.lines[:1])
        if key not in firsts:
            firsts[key], histories[key], totals[key] = event, {}, Period()
        drawn[key] = max(drawn.get(key, event), event, key=interest)
        try:
            event.require_value()
        except Error as error:
            damage.append(str(error))
        _absorb(totals[key], event.statistics)
        _absorb(histories[key].setdefault(period_of[event.call], Period()), event.statistics)
    rows = tuple(
        _row(event, totals[key], _picture(drawn[key], recording, damage) if with_pictures else None)
        for key, event in firsts.items()
    )
    notes = tuple(dict.fromkeys(note for part in parts for note in part.notes))
    first_calls = {period: call for call, period in reversed(period_of.items())}
    return Summary(
        TraceTable(str(recording.path), rows, notes, parts[0].source),
        parts[0].manifest.title,
        versions(parts[0].manifest.libraries),
        tuple(_facts(recording, len(rows))),
        findings,
        tuple(dict.fromkeys(damage)),
        tuple(sorted(first_calls.values())),
        tuple(histories.values()),
    )


def _absorb(period: Period, found: Statistics) -> None:
    period.nans += found.nans
    period.infinities += found.infinities
    if found.low is not None:
        period.low = found.low if period.low is None else min(period.low, found.low)
    if found.high is not None:
        period.high = found.high if period.high is None else max(period.high, found.high)
    if found.mean is not None:
        period.means += 1
        share = 1 / period.means
        period.mean = (period.mean or 0.0) * (1 - share) + found.mean * share


def _row(event: RecordedEvent, total: Period, drawn: Picture | None) -> TraceRow:
    statistics = dataclasses.replace(
        event.statistics,
        low=total.low,
        high=total.high,
        mean=total.mean,
        nans=total.nans,
        infinities=total.infinities,
    )
    return TraceRow(
        event.step, event.name, event.lines, event.module, statistics, event.recomputed, None, drawn
    )


def _picture(event: RecordedEvent, recording: Recording, damage: list[str]) -> Picture | None:
    moment = f"call {event.call}{f' on rank {event.rank}' * (len(recording.ranks) > 1)}"
    try:
        drawn = picture(event.value) if event.kept else None
        return drawn and dataclasses.replace(drawn, moment=moment)
    except Error as error:
        damage.append(str(error))
        return None


def _facts(recording: Recording, values: int) -> Iterator[str]:
    parts = parts_of(recording).values()
    calls, ranks = len(recording.calls), len(recording.ranks)
    events, kept = sum(x.events_in_all for x in parts), sum(x.events_kept for x in parts)
    if logs := [x.operations for x in parts if x.operations.stretches]:
        yield (
            f"Every operation was recorded, over {counted(logs[0].steps, 'optimizer step')} on "
            f"{counted(ranks, 'rank')}. Give it to tensortap diff."
        )
        if not events:
            return
    yield (
        f"{counted(values, 'value')} in {counted(len(recording.steps), 'step')}, over "
        f"{counted(calls, 'call')} on {counted(ranks, 'rank')}. "
        f"The elements were kept for {kept:,} of {counted(events, 'event')}."
    )
    if calls > 1 or ranks > 1:
        yield "The statistics in the table are over all calls and ranks."
