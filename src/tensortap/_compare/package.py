"""Holding an AOTInductor package to the model that it should have been compiled from."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensortap._compare.culprits import saying
from tensortap._compilers.aoti.given import GivenPackage
from tensortap._compilers.aoti.subject import AotiSubject
from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._diagnose.checker import Checker
from tensortap._numerics.comparison import Comparison
from tensortap._report.content import Culprit, Evidence, with_evidence
from tensortap._report.report import Report

_MOST_WEIGHTS = 4
_NOT_THIS_MODEL = (
    "A new package of the reference is right, so this one comes from other code, other options, "
    "another release of torch, or other weights that were built into its kernels. Give its "
    "inductor_configs and dynamic_shapes as options."
)


def report_on(
    reference: Any, package: Any, calls: Sequence[Call], options: Mapping[str, Any], budget: float
) -> Report:
    """A package has no graph, so a fault is looked for in a new one that shows it too."""
    checker = Checker(0)
    with contextlib.closing(GivenPackage(reference, package, calls[0], options)) as subject:
        later = (calls[at] for at in range(1, len(calls)) if not checker.has_culprit)
        checker.judge_calls(subject, later)
        report = checker.report()
        if checker.crash:
            raise Error(
                f"The package does not run on these inputs: {checker.crash.reason} Give inputs "
                "like those that it was exported with."
            ) from checker.crash
        if report.culprit is None:
            return report
        if other_weights := _on_weights(subject, report):
            return other_weights
    calls = calls[: report.calls]
    # Whether the package has dynamic shapes cannot be read from it.
    for shapes in [options.get("dynamic_shapes")] if "dynamic_shapes" in options else [None, True]:
        progress.announce("compiling a new package of the reference")
        checker, tried = Checker(budget), {**options, "dynamic_shapes": shapes}
        with contextlib.closing(AotiSubject(reference, calls[0], tried, False)) as fresh:
            checker.judge_calls(fresh, calls[1:])
        if (found := checker.report()).verdict == "fault":
            is_same = math.isclose(found.error or 0, report.error or 0, rel_tol=0.1)
            how = "has the same fault" if is_same else "is wrong too, though by another amount"
            kind = " with dynamic shapes" * bool(shapes)
            return saying(
                dataclasses.replace(found, error=report.error), f"A new package{kind} {how}."
            )
    return _diverged(report, [], _NOT_THIS_MODEL)


def _on_weights(subject: GivenPackage, report: Report) -> Report | None:
    progress.announce("trying the reference's weights in the package")
    names = subject.replaceable()
    found = list(itertools.islice(subject.changing(names, subject.plain()), _MOST_WEIGHTS + 1))
    if not found:
        return None
    actual = subject.with_weights(names)
    is_cured = not Comparison(actual, subject.reference_for(actual, subject.reference())).far
    shown = listing(found[:_MOST_WEIGHTS]) + ", and more" * (len(found) > _MOST_WEIGHTS)
    outcome = "it is right" if is_cured else "it still differs"
    sentence = f"The package has other weights: {shown}. With the reference's, {outcome}."
    return _diverged(report, found, sentence)


def _diverged(report: Report, weights: Sequence[str], sentence: str) -> Report:
    module = next((name.rpartition(".")[0] for name in weights), None) or None
    culprit = Culprit(None, None, "forward", (), tuple(weights), (), module, report.calls - 1)
    how_much = f" by a relative {report.error:.2g}" if report.error else ""
    where = f" in call {culprit.call}" if culprit.call else ""
    findings = (f"The results differ from eager PyTorch{how_much}{where}.", sentence)
    diverged = Report("diverged", culprit=culprit, calls=report.calls, error=report.error)
    return with_evidence(diverged, Evidence(findings=findings, module=module))
