"""Holding an AOTInductor package to the model that it should have been compiled from."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tensortap._core import progress, registry
from tensortap._core.errors import Error
from tensortap._core.findings import Divergence
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._diagnose import explain, reporting
from tensortap._diagnose.checker import Checker
from tensortap._diagnose.verdict import Decision
from tensortap._numerics.comparison import Comparison
from tensortap._pipeline import choice
from tensortap._report import about
from tensortap._report.content import evidence_of, with_about, with_evidence
from tensortap._report.report import Report

_MOST_WEIGHTS = 4
_NOT_THIS_MODEL = (
    "A new package of the reference is right, so this one comes from other code, other options, "
    "another release of torch, or other weights that were built into its kernels. Give its "
    "inductor_configs and dynamic_shapes as options."
)


def report_on(
    reference: Any,
    package: Any,
    calls: Sequence[Call],
    backend: str | None,
    options: Mapping[str, Any] | None,
    max_error: float | None,
    budget: float,
) -> Report:
    choice.refuse_package(reference := choice.loaded(reference))
    if backend not in (None, "aoti") or choice.format_of(reference) != "PyTorch":
        raise Error(
            "An AOTInductor package runs by itself, and is held to the PyTorch model that it "
            "was compiled from. Give that as the reference, and leave out the backend."
        )
    report = _checked(reference, package, calls, options or {}, budget)
    if max_error and (report.error or 0) > max_error and not report.culprit:
        report = _diverged(report, [], explain.beyond(max_error))
    return with_about(report, about.two_models(reference, package, "AOTInductor", options))


def _checked(
    reference: Any, package: Any, calls: Sequence[Call], options: Mapping[str, Any], budget: float
) -> Report:
    """A package has no graph, so a fault is looked for in a new one that shows it too."""
    checker, given = Checker(0), registry.load(str(registry.COMPILERS["aoti"].precompiled))
    with contextlib.closing(given(reference, package, calls[0], options)) as subject:
        checker.judge_calls(subject, calls)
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
        with contextlib.closing(
            choice.open_subject(reference, calls[0], "aoti", tried, False)
        ) as fresh:
            checker.judge_calls(fresh, calls)
        if (found := checker.report()).verdict == "fault":
            is_same = math.isclose(found.error or 0, report.error or 0, rel_tol=0.1)
            how = "has the same fault" if is_same else "is wrong too, though by another amount"
            kind = " with dynamic shapes" * bool(shapes)
            findings = (f"A new package{kind} {how}.", *evidence_of(found).findings)
            return with_evidence(dataclasses.replace(found, error=report.error), findings=findings)
    return _diverged(report, [], _NOT_THIS_MODEL)


def _on_weights(subject: Any, report: Report) -> Report | None:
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
    call, how_much = report.calls - 1, f" by a relative {report.error:.2g}" if report.error else ""
    differs = f"The results differ from eager PyTorch{how_much}{f' in call {call}' * (call > 0)}."
    found = Divergence((differs, sentence), tuple(weights), module=module, call=call)
    diverged = reporting.report_on(Decision(divergence=found))
    return dataclasses.replace(diverged, calls=report.calls, error=report.error)
