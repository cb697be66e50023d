"""Judging a closed program, whose steps are seen only in a stand-in that may compute otherwise."""

from __future__ import annotations

import dataclasses

from tensortap._core import arrays
from tensortap._core.findings import Audit, Severity
from tensortap._core.progress import announce
from tensortap._core.results import Results
from tensortap._core.subject import Subject
from tensortap._numerics import measure, results
from tensortap._numerics.audit import Auditor
from tensortap._numerics.comparison import AS_GOOD_AS_REFERENCE, Comparison

_SAME_SHARE = 0.1  # of a result's difference, which the stand-in need not show


def audit_whole(subject: Subject) -> Audit:
    """The real program as one step. Its operations are no more suspect than each other."""
    announce("judging the whole program as one step")
    auditor = Auditor(subject.kernel_stage)
    subject.as_one_step(auditor)
    audit = auditor.audit
    findings = [dataclasses.replace(x, suspects=(), result="a result") for x in audit.findings]
    return dataclasses.replace(audit, findings=findings)


def audit_that_counts(
    subject: Subject, steps: Audit, observed: Results, comparison: Comparison
) -> Audit:
    """`steps` are the stand-in's. They neither clear nor blame a program that errs otherwise."""
    observed = comparison.written(observed)
    doubtful = [found.name for found in comparison.beyond(AS_GOOD_AS_REFERENCE)]
    if all(_shows(name, observed, comparison) for name in doubtful):
        return steps
    whole = audit_whole(subject)
    if not whole.rows:
        return steps
    # A kernel that reads stray memory is wrong in both, by other amounts.
    if whole.findings and any(x.mismatch.severity is Severity.MAJOR for x in steps.findings):
        far = {found.name for found in Comparison(observed, comparison.reference).far}
        if far.intersection(doubtful):
            return steps
    return whole


def _shows(name: str, observed: Results, comparison: Comparison) -> bool:
    seen, real, right = (x.get(name) for x in (observed, comparison.actual, comparison.expected))
    if not all(map(arrays.is_array, (seen, real, right))):
        return seen is real or (results.has_fact(seen, real) and results.agree(seen, real))
    return measure.relative_error(seen, real) <= _SAME_SHARE * measure.relative_error(real, right)
