"""Judging a closed program, whose steps are seen only in a stand-in that may compute otherwise."""

from __future__ import annotations

import dataclasses
import math

from tensortap._core import arrays
from tensortap._core.findings import Audit, Drift, Severity
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.progress import announce
from tensortap._core.results import Results
from tensortap._core.subject import Subject
from tensortap._numerics import measure, results
from tensortap._numerics.audit import Auditor
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.difference import Difference
from tensortap._numerics.thresholds import AS_GOOD_AS_REFERENCE, LIKE_ERROR, UNSHOWN_SHARE

_TOO_COARSE = (
    "The program errs far more than its stand-in. In a half type, one step cannot tell whether "
    "that is rounding. Check it in float32."
)


def audit_whole(subject: Subject) -> Audit:
    """The real program as one step. Its operations are no more suspect than each other."""
    announce("judging the whole program as one step")
    auditor = Auditor(subject.kernel_stage)
    subject.as_one_step(auditor)
    audit = auditor.audit
    findings = [dataclasses.replace(x, suspects=(), result="a result") for x in audit.findings]
    return dataclasses.replace(audit, findings=findings, drifts=list(map(_unplaced, audit.drifts)))


def _unplaced(drift: Drift) -> Drift:
    growths = (
        dataclasses.replace(x, operation=None) if x.cause == "rounding" else x
        for x in drift.growths
    )
    return dataclasses.replace(drift, growths=tuple(growths))


def choose_audit(
    subject: Subject, steps: Audit, observed: Results, comparison: Comparison
) -> Audit:
    """The stand-in's audit, `steps`, if it shows the real error, else one of the whole program."""
    observed = comparison.comparable(observed)
    doubtful = comparison.beyond(AS_GOOD_AS_REFERENCE)
    is_blamed = any(x.mismatch.severity is Severity.MAJOR for x in steps.findings)
    if all(
        _shows(found.name, observed, comparison)
        or _rounds_alike(found, observed, comparison, is_blamed)
        for found in doubtful
    ):
        return steps
    whole = audit_whole(subject)
    if not whole.rows:
        return steps
    # A kernel that reads stray memory is wrong in both, by other amounts.
    if whole.findings and is_blamed:
        far = {found.name for found in Comparison(observed, comparison.reference).far}
        if any(found.name in far for found in doubtful):
            return steps
    # Noise of a half type in every operation of a deep model would excuse nearly anything.
    if not whole.findings and any(_errs_far_more(x, observed, comparison) for x in doubtful):
        whole.blind_spots.append(_TOO_COARSE)
        whole.warnings.append(_TOO_COARSE)
    return whole


def shows_all(observed: Results, comparison: Comparison) -> bool:
    """Whether the observed run errs about as much as the plain one, in each result that is far."""

    def shows(name: str) -> bool:
        values = [x.get(name) for x in (observed, comparison.actual, comparison.expected)]
        if not all(map(arrays.is_array, values)):
            return _shows(name, observed, comparison)
        seen, real = (measure.relative_error(x, values[2]) for x in values[:2])
        return real <= LIKE_ERROR * seen

    observed = comparison.comparable(observed)
    return all(shows(found.name) for found in comparison.far)


def _shows(name: str, observed: Results, comparison: Comparison) -> bool:
    seen, real, right = (x.get(name) for x in (observed, comparison.actual, comparison.expected))
    if not all(map(arrays.is_array, (seen, real, right))):
        return seen is real or (results.has_fact(seen, real) and results.agree(seen, real))
    return measure.relative_error(seen, real) <= UNSHOWN_SHARE * measure.relative_error(real, right)


def _rounds_alike(
    found: Difference, observed: Results, comparison: Comparison, is_blamed: bool
) -> bool:
    """In a half type, two programs round at other places. Only the size of their errors agrees."""
    values = [x.get(found.name) for x in (observed, comparison.actual, comparison.expected)]
    is_coarse = comparison.roundoff(found) > FLOAT32_ROUNDOFF
    if not (is_coarse and all(map(arrays.is_inexact, values))):
        return False
    seen, real, right = map(arrays.on_device, values)
    if len({(x.shape, x.dtype) for x in (seen, real, right)}) > 1:
        return False
    pairs = zip(*(measure.distance(x, right, right.dtype) for x in (seen, real)), strict=True)
    # A stand-in that errs by more may still clear the program, but its faults are its own.
    return all(
        error <= LIKE_ERROR * shown < math.inf and not (is_blamed and shown > LIKE_ERROR * error)
        for shown, error in pairs
    )


def _errs_far_more(found: Difference, observed: Results, comparison: Comparison) -> bool:
    roundoff = comparison.roundoff(found)
    shown = comparison.measured(found.name, observed.get(found.name)).error
    return roundoff > FLOAT32_ROUNDOFF and found.error > LIKE_ERROR * max(shown, roundoff)
