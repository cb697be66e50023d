"""The main job: compare a compiled model with its reference, and explain any difference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from tensortap._core.errors import first_line
from tensortap._core.progress import announce
from tensortap._core.results import Results
from tensortap._core.subject import Subject
from tensortap._diagnose import explain, verdict
from tensortap._diagnose.narrow import Failure
from tensortap._diagnose.probing import Probing
from tensortap._diagnose.reporting import report_on
from tensortap._diagnose.reproducer import Reproducer
from tensortap._nonfinite import shared
from tensortap._numerics import results
from tensortap._numerics.audit import Auditor
from tensortap._numerics.comparison import Comparison
from tensortap._observe.log import logged
from tensortap._report.content import with_evidence
from tensortap._report.report import Report

_REPEATS = 3


def check(subject: Subject, budget: float) -> Report:
    return _Check(subject).report(budget)


class _Check:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._warnings: list[str] = []
        announce(f"running the reference, {subject.reference_name}")
        self._own = subject.reference()
        announce(f"compiling and running with {subject.name}")
        plain = subject.plain()
        announce("judging each step")
        auditor = Auditor(subject.kernel_stage)
        observed = subject.observed(logged(auditor))
        self._kernels = [auditor.audit]
        reference = subject.reference_for(observed, self._own).allowing(self._kernels)
        self._comparison = Comparison(plain, reference)
        self._undisturbed = self._is_undisturbed(observed)
        if self._undisturbed is None:  # only this run is known to have had the reference's draws
            self._comparison = Comparison(observed, reference)

    def _is_undisturbed(self, observed: Results) -> bool | None:
        def is_as_before(run: Results) -> bool:
            return results.identical(self._comparison.written(run), self._comparison.actual)

        if is_as_before(observed):
            return True
        return False if all(is_as_before(self._subject.plain()) for _ in range(_REPEATS)) else None

    def _decide(self) -> verdict.Decision:
        if reason := self._subject.why_uncompiled:
            return verdict.not_compared(reason)
        stages = functools.partial(self._subject.earlier_stages, self._comparison.reference)
        return verdict.decide(self._comparison, self._kernels, stages)

    def _is_right(self, actual: Results) -> bool:
        reference = self._subject.reference_for(actual, self._own).allowing(self._kernels)
        return verdict.is_cure(Comparison(actual, reference), self._comparison)

    def report(self, budget: float) -> Report:
        decision = self._decide()
        comparison, probing, save_repro = self._comparison, None, None
        if decision.finding:
            probing = Probing(self._subject, decision.finding, self._is_right)
            probing.run(budget)
            self._warnings.extend(probing.warnings)
            save_repro = self._reproducer(probing.failure)
        warnings = [
            *self._warnings,
            *shared.warnings(comparison, self._subject.observed),
            *comparison.warnings(),
            *self._subject.notes,
        ]
        scope = [explain.undisturbed(self._undisturbed)]
        narrowed = probing.finding if probing else None
        report = report_on(decision, self._kernels, scope, warnings, narrowed)
        return dataclasses.replace(
            with_evidence(report, save_repro=save_repro),
            undisturbed=self._undisturbed,
            workaround=probing.workaround if probing else None,
        )

    def _reproducer(self, failure: Failure | None) -> Callable[[Path], None] | None:
        if failure is None:
            return None
        try:
            return Reproducer.of(failure.wrong).save
        except Exception as error:
            self._warnings.append(f"No reproducer can be written: {first_line(error)}")
            return None
