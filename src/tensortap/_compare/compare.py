"""Comparing two models call by call, and the one report on them all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensortap._compare import inputs, package, padding, tokens
from tensortap._compare.auditing import PairedParts, parts_of
from tensortap._compare.back_end import BackEnd, DoesNotRun
from tensortap._compare.lowered.choice import mix_for
from tensortap._compare.lowered.compared import Compared
from tensortap._compare.lowered.ranking import Ranking
from tensortap._core import lazy, progress
from tensortap._core.errors import Error
from tensortap._core.findings import Drift
from tensortap._core.precision import FLOAT32_ROUNDOFF, ON_LEVELS
from tensortap._core.subject import Call
from tensortap._core.text import counted, listing
from tensortap._diagnose import verdict
from tensortap._diagnose.checker import checked_budget, rank
from tensortap._diagnose.reporting import report_on
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import LARGEST_ERROR, Matched
from tensortap._numerics.thresholds import AS_GOOD_AS_REFERENCE, most_rounding
from tensortap._pipeline import choice
from tensortap._report import about
from tensortap._report.content import CLEARED, evidence_of, saying, with_about, with_evidence
from tensortap._report.report import CompileError, Report

_REFERENCE = "the reference"
_AS_WRITTEN = "As written, the other model computes what the reference does."
_RUNS_AS_WRITTEN = "The other model runs as written."
_ADAPT = "If that is meant, wrap the reference in a function that returns what both have."


def compare(
    reference: Any,
    other: Any,
    calls: Sequence[Call],
    backend: str | None,
    options: Mapping[str, Any] | None,
    max_error: float | None,
    budget: float,
) -> Report:
    is_number = isinstance(max_error, numbers.Real) and not isinstance(max_error, bool)
    if max_error is not None and not (is_number and 0 < max_error < math.inf):
        raise Error(f"max_error must be a relative error above 0, such as 0.05, not {max_error!r}.")
    budget = checked_budget(budget)
    if options is not None and not isinstance(options, Mapping):
        raise Error(f"options must be a mapping, not {type(options).__name__}.")
    if choice.is_package(other):
        return package.report_on(reference, other, calls, backend, options, max_error, budget)
    with _Comparer(reference, other, backend, options, max_error, budget) as comparer:
        return comparer.report(calls)


class _Judged(NamedTuple):
    """One call, with the report on it."""

    report: Report
    call: int
    matched: Matched
    parts: PairedParts


class _Comparer(contextlib.ExitStack):
    """Two models, and the back end that runs the second."""

    def __init__(
        self,
        reference: Any,
        other: Any,
        backend: str | None,
        options: Mapping[str, Any] | None,
        max_error: float | None,
        budget: float,
    ) -> None:
        super().__init__()
        self._back_end, self._options = BackEnd(other, backend, options), options
        self._is_eager = self._back_end.is_eager
        self._backend = backend
        self._max_error, self._budget = max_error, budget
        progress.announce("loading the models")
        self._reference, self._other = (
            self.enter_context(contextlib.closing(choice.open_side(*x)))
            for x in ((reference, None), (other, options))
        )
        self.callback(self._back_end.close)
        self._errors: list[float] = []  # of each call that was made
        self._kept: Sequence[Matched] = ()

    def report(self, calls: Sequence[Call]) -> Report:
        reference, other = self._reference, self._other
        report = self._on_each(calls)
        error = max(self._errors, default=None)
        evidence = evidence_of(report)
        if evidence.counterpart and not other.parameters.is_python:  # its nodes are its code
            report = with_evidence(report, lines=())
        calls_made = f"Compared {counted(len(self._errors), 'call')}." * (len(self._errors) > 1)
        scope = tuple(filter(None, (calls_made, *evidence.scope)))
        report = with_evidence(
            self._with_about(report), scope=scope, models=(reference.title, other.title)
        )
        notes = [*report.warnings, *reference.notes, *other.notes]
        return dataclasses.replace(
            report,
            warnings=tuple(dict.fromkeys(notes)),
            calls=max(len(self._errors), 1),
            error=error if error != LARGEST_ERROR else None,
        )

    def _with_about(self, report: Report) -> Report:
        models = self._reference.model, self._other.model
        return with_about(report, about.two_models(*models, self._back_end.name, self._options))

    def _on_each(self, calls: Sequence[Call]) -> Report:
        worst: _Judged | None = None
        reference, other = self._reference, self._other
        try:
            for index, matched in self._to_judge(calls):
                if len(self._errors) == len(calls) and not other.parameters.is_python:
                    self._back_end.close()  # its copy of the weights makes room for the walk
                comparison = matched.comparison(_REFERENCE, reference.results)
                if worst and not (comparison.differing or matched.lacking):
                    continue
                parts = parts_of(reference, other, matched, comparison)
                judged = _Judged(self._on_call(matched, comparison, parts), index, matched, parts)
                worst = max(filter(None, [worst, judged]), key=lambda x: rank(x.report))
                if judged.report.verdict == "fault" or parts.audit.divergence:
                    break
        except DoesNotRun:
            if (report := self._on_failure()).culprit is None:
                raise
            return _in_call(report, len(self._errors), len(calls))
        assert worst is not None
        report = self._ranked(worst, calls)
        if report.verdict != "match":
            report = saying(report, *tokens.sentences(worst.matched, reference))
        return _in_call(report, worst.call, len(calls))

    def _to_judge(self, calls: Sequence[Call]) -> Iterator[tuple[int, Matched]]:
        """The calls whose steps are due, each while it is the current one.

        A lowered file differs on every sample, and has no state, so only its worst is due.
        """
        made = (self._make(index, call) for index, call in enumerate(calls))
        reference, other = self._reference, self._other
        has_state = reference.parameters.is_python or other.parameters.is_python
        if has_state or other.narrowness <= reference.narrowness:
            yield from enumerate(made)
            return
        self._kept = self.enter_context(lazy.on_disk(made))
        index = self._errors.index(max(self._errors))
        inputs.give(calls[index], reference, other)
        yield index, self._kept[index]

    def _on_call(self, matched: Matched, comparison: Comparison, parts: PairedParts) -> Report:
        most = math.inf if ON_LEVELS in parts.audit.reduced else most_rounding(FLOAT32_ROUNDOFF)
        # The back end is checked unless the model as it is written loses about as much.
        is_due = not self._is_eager and any(
            not 0
            < matched.errors[x]
            <= min(most, AS_GOOD_AS_REFERENCE * parts.as_written.get(x, 0))
            for x in comparison.differing
        )
        report = self._decided(matched, comparison, parts, _AS_WRITTEN * is_due)
        return dataclasses.replace(report, error=matched.error)

    def _ranked(self, worst: _Judged, calls: Sequence[Call]) -> Report:
        """With the losses and the repair, if the other model has a lower precision."""
        report, matched, parts = worst.report, worst.matched, worst.parts
        if report.verdict in ("match", "fault") or not (self._budget or self._max_error):
            return report
        sides, setup = (self._reference, self._other), (self._backend, self._options or {})
        compared = Compared(*sides, *setup, calls, self._kept, worst.call, matched, parts)
        with mix_for(compared) as mix:
            if mix is None:
                return report
            ranking = Ranking(mix, self._max_error, self._budget)
            if self._max_error:
                ranking.repair()
        if report.verdict == "diverged" and not parts.audit.divergence:
            for place in list(ranking.effects)[:1]:
                parts.audit.divergence = mix.culprit_at(place, evidence_of(report).findings)
                report = self._on_call(matched, matched.comparison(_REFERENCE), parts)
        return ranking.completed(report)

    def _on_failure(self) -> Report:
        """The report on a call that the back end fails on: the model's fault, or its own."""
        nothing = Matched({}, {}, {})
        comparison = nothing.comparison(_REFERENCE)
        parts = parts_of(self._reference, self._other, nothing, comparison)
        is_due = parts.coverage.checked == parts.coverage.steps > 0
        return self._decided(nothing, comparison, parts, _RUNS_AS_WRITTEN * is_due)

    def _decided(
        self, matched: Matched, comparison: Comparison, parts: PairedParts, as_written: str
    ) -> Report:
        """Given the sentence `as_written`, the back end is checked unless a part has diverged."""
        audit, gaps = parts.audit, list[str]()
        if as_written and not audit.divergence:
            checked = self._on_back_end(as_written)
            if checked.verdict not in CLEARED:
                return checked
            audit.drifts.append(Drift(None, checked.error or 0.0))
        if names := listing(matched.lacking, most=4):
            told = audit.warnings if matched.offers_a_part else gaps
            told.append(f"Not compared: only the reference returns {names}.")
        if names := listing(matched.surplus, most=4):
            audit.warnings.append(f"Not compared: only the other model returns {names}.")
        reference = comparison.reference.with_declared_precision([audit])
        comparison = Comparison(comparison.actual, reference)
        gaps += [_ADAPT] * bool(gaps)
        decision = verdict.decide(comparison, [audit], gaps=gaps, max_error=self._max_error)
        return report_on(decision, [audit], parts.scope, coverage=parts.coverage)

    def _make(self, index: int, call: Call) -> Matched:
        reference, other = self._reference, self._other
        progress.announce(f"running both models{f', call {index}' if index else ''}")
        for side in (reference, other) if index else ():
            if side is reference or self._is_eager:
                side.carry_out()
        inputs.give(call, reference, other)
        expected = reference.results()
        actual = other.results() if self._is_eager else self._back_end.results(other)
        if not (matched := Matched.of(expected, actual)).names:
            raise matched.refusal()
        matched = padding.left_out(matched, reference)
        self._errors.append(matched.error)
        return matched

    def _on_back_end(self, as_written: str) -> Report:
        try:
            return self._back_end.checked(self._other, as_written, self._budget)
        except CompileError as error:
            error.report = self._with_about(error.report)
            raise


def _in_call(report: Report, index: int, calls: int) -> Report:
    if report.culprit:
        report = dataclasses.replace(
            report, culprit=dataclasses.replace(report.culprit, call=index)
        )
    if calls == 1 or report.verdict == "match":
        return report
    which = f"In call {index}." if report.culprit else f"The worst is call {index}."
    return with_evidence(report, scope=(which, *evidence_of(report).scope))
