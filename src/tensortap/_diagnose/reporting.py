"""The report on a decision, for every command."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from tensortap._core.findings import Audit, Divergence, Finding, Row
from tensortap._core.records import Step
from tensortap._diagnose import explain
from tensortap._diagnose.verdict import Decision
from tensortap._report.content import (
    CLEARED,
    Coverage,
    Culprit,
    Evidence,
    coverage_of,
    with_evidence,
)
from tensortap._report.report import Report


def report_on(
    decision: Decision,
    kernels: Sequence[Audit] = (),
    scope: Sequence[str] = (),
    warnings: Sequence[str] = (),
    narrowed: Finding | None = None,
    coverage: Coverage | None = None,
) -> Report:
    """`scope` has sentences on what was judged. `narrowed` is what probing made of the finding.

    `coverage` is for rows that are not one for each step. `scope` must then tell of it.
    """
    rows = tuple(row for audit in kernels for row in audit.rows)
    counted, unchecked = coverage_of(rows)
    covered = (explain.coverage(counted),) if kernels and not coverage else ()
    if decision.divergence:
        culprit, evidence = _on_divergence(decision.divergence)
    elif finding := narrowed or decision.finding:
        culprit, evidence = _on_finding(finding, decision, kernels, rows)
    else:
        culprit, evidence = None, _on_growths(decision, rows)
    told = tuple(dict.fromkeys([*warnings, *_warnings(decision, kernels)]))
    report = Report(
        decision.verdict, decision.cause, None, coverage or counted, unchecked, told, culprit
    )
    report = with_evidence(report, evidence, scope=(*evidence.scope, *covered, *scope), rows=rows)
    return dataclasses.replace(report, calls=1)


def _on_divergence(found: Divergence) -> tuple[Culprit | None, Evidence]:
    theirs = found.counterpart.lines if found.counterpart else ()
    lines = tuple(dict.fromkeys([*found.lines, *theirs]))
    place = found.phase, found.ops, found.values, lines, found.module
    culprit = Culprit(None, None, *place, found.call, found.kind, found.iteration, found.rank)
    evidence = Evidence(
        findings=found.sentences,
        # Where both run the same line, the operations say more.
        lines=() if set(found.lines[:1]) <= set(theirs) else found.lines,
        module=found.module,
        code=found.code,
        step=found.row,
        counterpart=found.counterpart,
    )
    return culprit if found.values or found.call is not None else None, evidence


def _on_finding(
    finding: Finding, decision: Decision, kernels: Sequence[Audit], rows: Sequence[Row]
) -> tuple[Culprit, Evidence]:
    twins = (x for audit in kernels for x in audit.findings if _repeats(x, finding))
    step = _among(finding.step, rows) or next((twin.step for twin in twins), None)
    finding = dataclasses.replace(finding, step=step)
    culprit = explain.culprit(finding)
    return culprit, Evidence(
        findings=(*explain.culprit_sentences(finding), *decision.sentences),
        scope=(explain.stage(finding),),
        lines=culprit.lines,
        module=culprit.module,
        code=tuple(dict.fromkeys(op.code() for op in explain.in_program_order(finding.suspects))),
        step=step.index if step else None,
    )


def _on_growths(decision: Decision, rows: Sequence[Row]) -> Evidence:
    growths = [dataclasses.replace(x, step=_among(x.step, rows)) for x in decision.growths]
    op, step = (growths[0].operation, growths[0].step) if growths else (None, None)
    return Evidence(
        findings=(*decision.sentences, *explain.growths(growths)),
        lines=op.lines[:1] if op else (),
        module=op.module if op else None,
        code=(op.code(),) if op else (),
        step=step.index if step else None,
    )


def _among(step: Step | None, rows: Sequence[Row]) -> Step | None:
    """A step of an earlier stage's program is none of the steps that the report counts."""
    return step if any(row.step is step for row in rows) else None


def _warnings(decision: Decision, kernels: Sequence[Audit]) -> Iterator[str]:
    audits = [*decision.earlier, *kernels]
    yield from (f"Not checked: {spot}" for audit in decision.earlier for spot in audit.blind_spots)
    yield from (warning for audit in audits for warning in audit.warnings)
    others: list[Finding] = []
    for audit in audits:
        told = [decision.finding, *others]
        others += [f for f in audit.findings if not any(_repeats(f, old) for old in told)]
    yield from explain.other_findings(others, decision.verdict not in CLEARED)


def _repeats(finding: Finding, culprit: Finding | None) -> bool:
    """Whether a finding is the culprit, or a later stage's view of the same operation."""
    if culprit is None or finding is culprit:
        return finding is culprit
    return bool(culprit.suspects) and culprit.suspects[0] in finding.suspects
