"""Comparing two models call by call, and the one report on them all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from tensortap._compare import inputs
from tensortap._compare.culprits import beyond, saying
from tensortap._compare.outcome import Outcome
from tensortap._compare.reporting import report_on_call
from tensortap._compare.sides.side import Side, returned
from tensortap._core import lazy, progress, registry
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.results import Results
from tensortap._core.subject import Call, Subject
from tensortap._core.text import counted
from tensortap._diagnose.checker import Checker, checked_budget, rank
from tensortap._numerics import matching
from tensortap._pipeline.choice import format_of, is_package, open_subject, refuse_package
from tensortap._report import about
from tensortap._report.content import evidence_of, with_about, with_evidence
from tensortap._report.report import CompileError, Report

_Run: TypeAlias = Callable[[], Results]
_LOWERED = "tensortap._compare.lowered"  # which needs ONNX Runtime
_AS_WRITTEN = "As written, the other model computes what the reference does."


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
    if options is not None and not isinstance(options, Mapping):
        raise Error(f"options must be a mapping, not {type(options).__name__}.")
    budget = checked_budget(budget)
    if is_package(other):
        refuse_package(reference)
        if backend not in (None, "aoti") or format_of(reference) != "PyTorch":
            raise Error(
                "An AOTInductor package runs by itself, and is held to the PyTorch model that it "
                "was compiled from. Give that as the reference, and leave out the backend."
            )
        on_package = registry.load("tensortap._compare.package:report_on")
        report: Report = on_package(reference, other, calls, options or {}, budget)
        report = with_about(report, about.two_models(reference, other, "AOTInductor", options))
    else:
        with _Comparer(reference, other, backend, options, max_error, budget) as comparer:
            report = comparer.report(calls)
    if (
        max_error
        and (report.error or 0) > max_error
        and report.verdict not in ("diverged", "fault")
    ):
        return saying(
            dataclasses.replace(report, verdict="diverged", cause=None), beyond(max_error)
        )
    return report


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
        self._is_eager = backend is None and format_of(other) == "PyTorch"
        if self._is_eager and options:
            raise Error("Eager PyTorch takes no options. Name the backend that they are for.")
        self._backend, self._options = backend, options
        self._is_on_runtime = backend in (None, "onnxruntime")
        self._max_error, self._budget = max_error, budget
        progress.announce("loading the models")
        self._reference, self._other = (
            self.enter_context(contextlib.closing(Side.of(x))) for x in (reference, other)
        )
        self._subject: Subject | None = None
        self._errors: list[float] = []  # of each call that was made
        self._warnings: dict[str, None] = {}

    def report(self, calls: Sequence[Call]) -> Report:
        reference, other = self._reference, self._other
        both_onnx = {format_of(reference.model), format_of(other.model)} == {"ONNX"}
        is_lowered = both_onnx and other.narrowness > reference.narrowness
        report = self._on_lowered(calls) if is_lowered else self._on_each(calls)
        error = max(self._errors, default=None)
        evidence = evidence_of(report)
        if evidence.counterpart and not other.parameters.is_python:  # its nodes are its code
            report = with_evidence(report, lines=())
        calls_made = f"Compared {counted(len(self._errors), 'call')}." * (len(self._errors) > 1)
        scope = tuple(filter(None, (calls_made, *evidence.scope)))
        report = with_evidence(
            self._with_about(report), scope=scope, models=(reference.title, other.title)
        )
        notes = [*report.warnings, *self._warnings, *reference.notes, *other.notes]
        return dataclasses.replace(
            report,
            warnings=tuple(dict.fromkeys(notes)),
            calls=max(len(self._errors), 1),
            error=error,
        )

    def _with_about(self, report: Report) -> Report:
        unopened = "none, eager PyTorch" if self._is_eager else self._backend or "ONNX Runtime"
        name = self._subject.name if self._subject else unopened
        models = self._reference.model, self._other.model
        return with_about(report, about.two_models(*models, name, self._options))

    def _on_each(self, calls: Sequence[Call]) -> Report:
        worst: Report | None = None
        run_other = self._other.results if self._is_eager else self._compiled_results
        for index, call in enumerate(calls):
            try:
                outcome = self._make(index, call, self._reference.results, run_other)
            except _OtherFails:
                report = report_on_call(self._reference, self._other, None)
                if (
                    report.verdict != "diverged"
                    and report.coverage.checked == report.coverage.steps > 0
                ):
                    report = self._on_back_end(report, "The other model runs as written.")
                if report.culprit is None:
                    raise
                return _in_call(report, index, len(calls))
            if worst and not outcome.differing:
                continue
            report = report_on_call(self._reference, self._other, outcome)
            if report.verdict == "benign" and self._subject:
                report = self._on_back_end(report, _AS_WRITTEN)
            report = _in_call(dataclasses.replace(report, error=outcome.error), index, len(calls))
            worst = max(filter(None, [worst, report]), key=rank)
            if report.verdict in ("diverged", "fault"):
                break
        assert worst is not None
        return worst

    def _on_lowered(self, calls: Sequence[Call]) -> Report:
        with lazy.on_disk(self._in_runtime(calls)) as made:
            worst, reference_call, other_call = max(made, key=lambda entry: entry[0].error)
            self._reference.turn_to(reference_call)
            self._other.turn_to(other_call)
            report, as_written = registry.load(f"{_LOWERED}.reporting:report_on")(
                self._reference,
                self._other,
                lazy.Mapped(lambda entry: (entry[0], entry[1].kwargs), made),
                (self._options or {}) if self._is_on_runtime else {},
                self._max_error,
                self._budget,
            )
        if worst.differing and worst.error > 2 * as_written:
            self._compiled_results()
            written = f"As written, the other model differs by a relative {as_written:.2g}."
            report = self._on_back_end(report, written)
        return _in_call(report, worst.call, len(calls))

    def _in_runtime(self, calls: Sequence[Call]) -> Iterator[tuple[Outcome, Call, Call]]:
        """Ranking is in the runtime, so errors are measured against it, not the specification."""
        in_runtime = registry.load(f"{_LOWERED}.ranking:in_runtime")
        expected = in_runtime(self._reference, {"optimization_level": "disable"})
        actual = (
            in_runtime(self._other, self._options or {})
            if self._is_on_runtime
            else self._compiled_results
        )
        for index, call in enumerate(calls):
            yield self._make(index, call, expected, actual), self._reference.call, self._other.call

    def _make(self, index: int, call: Call, run_reference: _Run, run_other: _Run) -> Outcome:
        reference, other = self._reference, self._other
        progress.announce(f"running both models{f', call {index}' if index else ''}")
        for side in (reference, other) if index else ():
            if side is reference or self._is_eager:
                side.carry_out()
        inputs.give(call, reference, other)
        expected, actual = run_reference(), run_other()
        outcome = Outcome(index, expected, actual, matching.matched(expected, actual))
        self._errors.append(outcome.error)
        self._warnings.update(dict.fromkeys(outcome.warnings()))
        return outcome

    def _compiled_results(self) -> Results:
        other = self._other
        try:
            if self._subject:
                self._subject.turn_to(other.call)
            else:
                opened = open_subject(other.model, other.call, self._backend, self._options, False)
                self._subject = self.enter_context(contextlib.closing(opened))
            found = self._subject.plain()
        except Crash as crash:
            raise _OtherFails(f"{other.title} does not run. {crash}") from crash
        return returned(found) if other.parameters.is_python else found

    def _on_back_end(self, report: Report, as_written: str) -> Report:
        """The report of `check` on the other model, if its back end is not in the clear."""
        assert self._subject is not None
        checker = Checker(self._budget)
        checker.judge(self._subject)
        checked = checker.report()
        if checked.verdict in ("match", "benign"):
            return dataclasses.replace(report, warnings=(*report.warnings, *self._subject.notes))
        what = "is at fault" if checked.culprit else "may be at fault"
        checked = saying(checked, f"{as_written} {self._subject.name} {what}.")
        if checked.verdict == "crash":
            raise CompileError(self._with_about(checked)) from checker.crash
        return dataclasses.replace(checked, losses=report.losses)


class _OtherFails(Error):
    """The back end cannot run the other model."""


def _in_call(report: Report, index: int, calls: int) -> Report:
    if report.culprit:
        report = dataclasses.replace(
            report, culprit=dataclasses.replace(report.culprit, call=index)
        )
    if calls == 1 or report.verdict == "match":
        return report
    which = f"In call {index}." if report.culprit else f"The worst is call {index}."
    return with_evidence(report, scope=(which, *evidence_of(report).scope))
