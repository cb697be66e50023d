"""The main job: compare one call of a compiled model with its reference, and explain it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from pathlib import Path

from tensortap._core import errors, progress
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import Failure, WrongResult
from tensortap._core.findings import Audit
from tensortap._core.progress import announce
from tensortap._core.results import Results
from tensortap._core.subject import Subject
from tensortap._diagnose import explain, stand_in, verdict
from tensortap._diagnose.probing import Probing
from tensortap._diagnose.reporting import report_on
from tensortap._diagnose.reproducer import Reproducer
from tensortap._nonfinite import shared
from tensortap._numerics import results
from tensortap._numerics.audit import Auditor
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.usual import Usual
from tensortap._observe.log import logged
from tensortap._report.content import CLEARED, with_evidence
from tensortap._report.report import Report

_REPEATS = 3


class CallCheck:
    """The verdict on a subject's example call, and the experiments that may follow it."""

    def __init__(self, subject: Subject) -> None:
        self.crash: Crash | None = None
        self._subject = subject
        self._kernels: list[Audit] = []
        self._scope: list[str] = []
        self._warnings: list[str] = []
        self._comparison: Comparison | None = None
        self._stages: verdict.EarlierStages
        self._unobserved: Results | None = None  # the plain run, while its kernels wait
        self._undisturbed: bool | None = None
        self._probing: Probing | None = None
        self._save_repro: Callable[[Path], None] | None = None
        announce(f"running the reference, {subject.reference_name}")
        self._own = subject.reference()
        try:
            announce(f"compiling and running with {subject.name}")
            plain = subject.plain()
        except Crash as crash:
            self.crash, self._decision = crash, verdict.on_crash(crash)
        else:
            self._decision = self._judge(plain, self._own)

    def _judge(self, plain: Results, own: Results) -> verdict.Decision:
        """To observe takes a compile, which a fault in an earlier stage need not wait for."""
        subject = self._subject
        if subject.kernels_can_wait:
            self._compare(Comparison(plain, subject.reference_for(plain, own)))
            assert self._comparison is not None
            if decision := verdict.before_the_kernels(self._comparison, self._stages):
                self._unobserved = plain
                return decision
        comparison = self._judge_kernels(plain, own)
        if subject.why_uncompiled:
            return verdict.not_compared(subject.why_uncompiled)
        if comparison.reference.lacking:
            return verdict.not_compared(comparison.reference.lacking, self._kernels)
        return verdict.decide(comparison, self._kernels, self._stages)

    def _compare(self, comparison: Comparison) -> None:
        stages = functools.partial(self._subject.earlier_stages, comparison.reference)
        self._comparison, self._stages = comparison, verdict.judged_once(stages)

    def _judge_kernels(self, plain: Results, own: Results) -> Comparison:
        subject, early = self._subject, self._comparison
        differing = results.differing(plain, own)
        # The steps are followed only to explain a difference. For a slight one, samples will do.
        are_near = (results.is_near(plain.get(name), own.get(name)) for name in differing)
        samples = subject.samples if subject.samples and all(are_near) else {}
        observed = self._observe(bool(differing or subject.stand_in), samples)
        if early and not subject.stand_in:
            reference = early.reference.with_declared_precision(self._kernels)
        else:
            run = plain if observed is None else observed
            reference = subject.reference_for(run, own).with_declared_precision(self._kernels)
        if early and early.reference is reference:
            comparison = early
        elif samples and (steps := self._kernels[0]).is_sound and not steps.blind_spots:
            # No other stage has a part in the difference, so float64 could blame nothing.
            comparison = Comparison(plain, reference, Usual(), steps.largest_error)
        else:
            comparison = Comparison(plain, reference)
        if samples and comparison.far:  # a sample may miss the elements that explain it
            observed = self._observe(follows=True)
        if observed is not None:
            comparison = self._reconcile_runs(observed, comparison)
            self._warnings += shared.warnings(comparison, subject.observed)
        if samples and differing and not comparison.far:
            self._scope += explain.sampled(self._kernels[0])
        if comparison is not early:
            self._compare(comparison)
        return comparison

    def _observe(self, follows: bool, samples: Results | None = None) -> Results | None:
        """Judge the steps. None where a closed program runs and its stand-in does not."""
        subject, auditor = self._subject, Auditor(self._subject.kernel_stage, follows, samples)
        announce("judging each step")
        self._kernels = [auditor.audit]
        try:
            return subject.observed(logged(auditor))
        except Crash as crash:
            if not subject.stand_in:
                raise
            self._kernels = [stand_in.audit_whole(subject)]
            self._warnings.append(
                f"No step was seen, since {subject.stand_in} fails: {crash.reason}"
            )
            return None

    def _reconcile_runs(self, observed: Results, comparison: Comparison) -> Comparison:
        """Compare the observed run with the plain one, and choose which to judge."""
        subject, reference = self._subject, comparison.reference
        self._undisturbed = self._is_undisturbed(observed, comparison)
        self._scope = [explain.undisturbed(self._undisturbed, subject.stand_in)]
        if self._undisturbed:
            return comparison
        if not subject.stand_in:
            # Of a program that does not repeat, only that run had the reference's draws.
            has_draws = self._undisturbed is None and (reference.shares_draws or reference.unshared)
            if has_draws or stand_in.shows_all(observed, comparison):
                return Comparison(observed, reference) if self._undisturbed is None else comparison
            self._kernels[0].blind_spots.append(explain.ONLY_UNOBSERVED)
            self._warnings.append(explain.ONLY_UNOBSERVED)
            return comparison
        if reference.shares_draws and results.differing(
            comparison.comparable(observed), comparison.actual
        ):
            unshared = f"the random numbers can be read only in {subject.stand_in}"
            comparison = Comparison(
                comparison.actual, dataclasses.replace(reference, unshared=unshared)
            )
        (steps,) = self._kernels
        self._kernels = [stand_in.choose_audit(subject, steps, observed, comparison)]
        if self._kernels[0] is not steps:
            self._scope = [explain.as_one_step(subject.stand_in)]
        return comparison

    def _is_undisturbed(self, observed: Results, comparison: Comparison) -> bool | None:
        def is_as_before(run: Results) -> bool:
            return results.identical(comparison.comparable(run), comparison.actual)

        if is_as_before(observed):
            return True
        return False if all(is_as_before(self._subject.plain()) for _ in range(_REPEATS)) else None

    def _is_right(self, actual: Results, subject: Callable[[], Subject] | None) -> bool:
        reference = self._subject.reference_for(actual, self._own).with_declared_precision(
            self._kernels
        )
        fixed, faulty = Comparison(actual, reference), self._comparison
        if verdict.is_cure(fixed, faulty):
            return True
        if not (subject and faulty and (fixed.largest_error or 1) < (faulty.largest_error or 1)):
            return False
        # What is left may be ties, as between the levels of a quantized model. The steps tell.
        with progress.hidden(), contextlib.closing(subject()) as changed:
            return CallCheck(changed).report().verdict in CLEARED

    def probed(self, budget: float) -> Generator[Report, None, None]:
        """Probe the fault. Before each experiment, this gives the report so far."""
        assert self._decision.finding is not None
        self._probing = probing = Probing(self._subject, self._decision.finding, self._is_right)
        for _ in probing.experiments(budget):
            yield self.report()
        if self._unobserved is not None:
            yield self.report()
            self._judge_kernels(self._unobserved, self._own)
        if probing.failure:
            self._save_repro = self._reproducer(probing.failure)

    def report(self) -> Report:
        probing, comparison = self._probing, self._comparison
        warnings = [*(probing.warnings if probing else ()), *self._warnings]
        warnings += [*comparison.warnings(), *self._subject.notes] if comparison else []
        narrowed = probing.finding if probing else None
        report = report_on(self._decision, self._kernels, self._scope, warnings, narrowed)
        return dataclasses.replace(
            with_evidence(report, save_repro=self._save_repro),
            undisturbed=self._undisturbed,
            workaround=probing.workaround if probing else None,
            error=comparison.largest_error if comparison else None,
        )

    def _reproducer(self, failure: Failure) -> Callable[[Path], None] | None:
        try:
            return Reproducer.of(_preferred(failure.wrong)).save
        except Exception as error:
            self._warnings.append(f"No reproducer can be written: {errors.reason(error)}")
            return None


def _preferred(wrong: WrongResult) -> WrongResult:
    with contextlib.suppress(Error):  # the reproducer says which compiler it is for
        return wrong.preferred() or wrong
    return wrong
