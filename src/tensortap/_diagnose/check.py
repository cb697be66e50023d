"""The main job: compare a compiled model with its reference, and explain any difference."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Audit, Finding
from tensortap._core.progress import announce
from tensortap._core.subject import Results, Subject
from tensortap._diagnose import explain, reproduce
from tensortap._diagnose.narrow import Failure
from tensortap._diagnose.probing import Probing
from tensortap._diagnose.verdict import AS_GOOD_AS_REFERENCE, PLAUSIBLE_ROUNDING, Decision, decide
from tensortap._numerics import measure, results
from tensortap._numerics.audit import Auditor
from tensortap._observe.log import logged
from tensortap._report.report import Evidence, Report, coverage_of

_MUCH_NEARER = 10  # times


def check(subject: Subject, budget: float) -> Report:
    return _Check(subject).report(budget)


def _repeats(finding: Finding, culprit: Finding | None) -> bool:
    """Whether a finding is the culprit, or a later stage's view of the same operation."""
    if culprit is None or finding is culprit:
        return finding is culprit
    return bool(culprit.suspects) and culprit.suspects[0] in finding.suspects


class _Check:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._warnings: list[str] = []
        announce(f"running the reference, {subject.reference_name}")
        self._reference = subject.reference()
        announce(f"compiling and running with {subject.name}")
        self._plain = subject.plain()
        announce("judging each step")
        auditor = Auditor()
        self._undisturbed = self._is_undisturbed(subject.observed(logged(auditor)))
        self._kernels = auditor.audit
        self._audits = [auditor.audit]
        self._worst, self._error = results.largest_error(self._plain, self._reference)

    def _is_undisturbed(self, observed: Results) -> bool | None:
        if results.identical(observed, self._plain):
            return True
        repeats = all(results.identical(self._subject.plain(), self._plain) for _ in range(3))
        return False if repeats else None

    @functools.cached_property
    def _exact(self) -> Results | None:
        announce("running the reference in float64")
        try:
            return self._subject.reference(precise=True)
        except Error as error:
            self._warnings.append(f"There was no float64 run to compare with: {first_line(error)}")
            return None

    def _decide(self) -> Decision:
        if not (self._reference or self._plain):
            return Decision("inconclusive")
        if not self._worst:
            return Decision("match")
        excess = results.excess(self._plain, self._reference, self._exact)
        if excess > AS_GOOD_AS_REFERENCE:
            announce("checking the stages before the kernels")
            self._audits[:0] = self._earlier_stages()
        return decide(self._audits, excess, self._error)

    def _earlier_stages(self) -> list[Audit]:
        audits: list[Audit] = []
        try:
            for audit in self._subject.earlier_stages():
                audits.append(audit)  # one by one, to keep those before a failure
        except Exception as error:
            audits.append(
                Audit(blind_spots=[f"the stages before the kernels: {first_line(error)}"])
            )
        return audits

    def _is_right(self, actual: Results) -> bool:
        """Whether the results of a workaround are as good as the reference's."""
        excess = results.excess(actual, self._reference, self._exact)
        cured = results.largest_error(actual, self._reference)[1] < self._error / 10
        return excess <= (PLAUSIBLE_ROUNDING if cured else AS_GOOD_AS_REFERENCE)

    def report(self, budget: float) -> Report:
        decision = self._decide()
        rows = tuple(self._kernels.rows)
        coverage, unchecked = coverage_of(rows)
        scope = (explain.coverage(coverage), explain.undisturbed(self._undisturbed))
        report = Report(decision.verdict, decision.cause, self._undisturbed, coverage, unchecked)
        evidence = Evidence(scope=scope, rows=rows)
        if decision.finding:
            report, evidence = self._with_culprit(report, evidence, decision.finding, budget)
        else:
            evidence = self._without_culprit(evidence, decision)
        others: list[Finding] = []
        for audit in self._audits:
            told = [decision.finding, *others]
            others += [f for f in audit.findings if not any(_repeats(f, old) for old in told)]
        warnings = [
            *self._warnings,
            *(f"Not checked: {spot}" for audit in self._audits[:-1] for spot in audit.blind_spots),
            *(warning for audit in self._audits for warning in audit.warnings),
            *explain.other_findings(others, decision.verdict not in ("match", "benign")),
            *self._subject.notes,
        ]
        distinct = tuple(dict.fromkeys(warnings))
        return dataclasses.replace(report, warnings=distinct, _evidence=evidence)

    def _with_culprit(
        self, report: Report, evidence: Evidence, finding: Finding, budget: float
    ) -> tuple[Report, Evidence]:
        probing = Probing(self._subject, finding, self._is_right)
        probing.run(budget)
        self._warnings.extend(probing.warnings)
        finding = probing.finding
        # A step of an earlier stage's program is none of the steps that the report counts.
        if not any(row.step is finding.step for row in evidence.rows):
            steps = (f.step for f in self._kernels.findings if _repeats(f, finding))
            finding = dataclasses.replace(finding, step=next(steps, None))
        culprit = explain.culprit(finding)
        evidence = dataclasses.replace(
            evidence,
            findings=(explain.fault(finding),),
            scope=(explain.stage(finding), *evidence.scope),
            lines=culprit.lines,
            module=culprit.module,
            code=tuple(dict.fromkeys(op.code() for op in reversed(finding.suspects))),
            step=finding.step.index if finding.step else None,
            save_repro=self._reproducer(probing.failure),
        )
        return dataclasses.replace(report, culprit=culprit, workaround=probing.workaround), evidence

    def _reproducer(self, failure: Failure | None) -> Callable[[Path], None] | None:
        if failure is None:
            return None
        try:
            script = failure.fragments.script(failure.operations, failure.mismatch)
        except Exception as error:
            self._warnings.append(f"No reproducer can be written: {first_line(error)}")
            return None
        return functools.partial(reproduce.save, script)

    def _without_culprit(self, evidence: Evidence, decision: Decision) -> Evidence:
        reference = self._subject.reference_name
        differs = f"{self._worst} differs from {reference} by a relative {self._error:.2g}"
        if decision.verdict == "match":
            sentence = f"The results agree with {reference}."
        elif not self._worst:
            sentence = "The model returns and changes no tensor, so nothing could be compared."
        elif decision.verdict == "inconclusive":
            found = results.first_mismatch(self._plain, self._reference)
            what = f"{found[0]} is wrong {found[1].text}" if found else differs
            sentence = f"No step explains why {what}."
        elif decision.cause == "randomness":
            sentence = f"{differs}, as the compiled model draws its own random numbers."
        else:
            sentence = f"{differs}, but no step is at fault.{self._nearer_to_float64()}"
        growth = decision.growth
        if growth is None:
            return dataclasses.replace(evidence, findings=(sentence,))
        if not any(row.step is growth.step for row in evidence.rows):
            growth = dataclasses.replace(growth, step=None)
        op = growth.operation
        return dataclasses.replace(
            evidence,
            findings=(sentence, explain.growth(growth)),
            lines=op.lines[:1] if op else (),
            module=op.module if op else None,
            code=(op.code(),) if op else (),
            step=growth.step.index if growth.step else None,
        )

    def _nearer_to_float64(self) -> str:
        """A remark for a difference that is the reference's own error, as where it overflows."""
        runs = (self._plain, self._reference, self._exact or {})
        if not all(self._worst in run for run in runs):
            return ""
        *values, exact = (run[self._worst] for run in runs)
        compiled, reference = (measure.relative_error(value, exact) for value in values)
        if reference <= _MUCH_NEARER * compiled:
            return ""
        return f" The compiled result is better: against float64 it errs by {compiled:.2g}."
