"""The one rule for every verdict. `docs/judging.md` has it as a table."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tensortap._core import errors
from tensortap._core.crashes import Crash
from tensortap._core.findings import (
    Audit,
    Cause,
    Divergence,
    Drift,
    Finding,
    Growth,
    Mismatch,
    Severity,
)
from tensortap._core.precision import ON_LEVELS
from tensortap._core.progress import announce
from tensortap._diagnose import explain
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.difference import Difference
from tensortap._numerics.thresholds import (
    AS_GOOD_AS_REFERENCE,
    EXPLAINED_SHARE,
    MOST_AFTER_CURE,
    SPRINGING_GROWTH,
)
from tensortap._report.content import Verdict

_MOST_AMPLIFIERS = 3

# Judges the stages before the kernels, earliest first, by the results of these names.
EarlierStages = Callable[[tuple[str, ...]], Iterable[Audit]]


@dataclass(frozen=True)
class Decision:
    """What a comparison has established, and the sentences that say so. By default, nothing."""

    sentences: Sequence[str] = ()
    finding: Finding | None = None
    divergence: Divergence | None = None
    is_cleared: bool = False
    cause: Cause | None = None  # of a harmless difference
    growths: Sequence[Growth] = ()  # of that difference, largest first
    earlier: Sequence[Audit] = field(default=(), compare=False)  # the stages that were judged

    @property
    def verdict(self) -> Verdict:
        if self.finding:
            return "crash" if self.finding.crash else "fault"
        if self.divergence:
            return "diverged"
        if not self.is_cleared:
            return "inconclusive"
        return "benign" if self.cause else "match"


def decide(
    comparison: Comparison | None,
    steps: Sequence[Audit],
    stages: EarlierStages = lambda _: (),
    gaps: Sequence[str] = (),
    max_error: float | None = None,
) -> Decision:
    """Nothing is cleared by default: each result must agree, or have its difference explained.

    `gaps` are sentences on what should have been compared, and was not. Without a `comparison`,
    the results are among the steps, and have been judged as such.
    """
    if divergence := next(filter(None, (audit.divergence for audit in steps)), None):
        return Decision(divergence=divergence)
    decision = _on_results(comparison, steps, stages) if comparison else _on_steps(steps)
    if decision.finding or decision.divergence:
        return decision
    error = comparison.largest_error if comparison and comparison.differing else 0.0
    if max_error is not None and (error is None or error > max_error):
        return Decision(divergence=Divergence((explain.beyond(max_error), *decision.sentences)))
    return Decision([*decision.sentences, *gaps], earlier=decision.earlier) if gaps else decision


def _on_steps(steps: Sequence[Audit]) -> Decision:
    if major := _first(steps, Severity.MAJOR):
        return Decision(finding=major)
    if all(row.unchecked for audit in steps for row in audit.rows):
        return not_compared("no step has a reference")
    drift = Drift.largest(x for audit in steps for x in audit.drifts)
    growths = sorted(drift.growths, key=lambda growth: growth.weight)[-1:]
    cause = next((growth.cause for growth in growths), "rounding" if drift.error else None)
    return Decision(is_cleared=True, cause=cause, growths=growths)


def _on_results(
    comparison: Comparison, kernels: Sequence[Audit], stages: EarlierStages
) -> Decision:
    if comparison.is_empty:
        return not_compared(
            "the model neither returns nor changes a tensor that can be compared", kernels
        )
    if not comparison.differing:
        cause: Cause | None = "randomness" if comparison.reference.shares_draws else None
        return Decision([explain.agreement(comparison)], is_cleared=True, cause=cause)
    doubtful = comparison.beyond(AS_GOOD_AS_REFERENCE)
    if not doubtful:
        # Float64 can vouch for a large difference only if the reference repeats.
        large = list(filter(comparison.is_large, comparison.differences))
        if large and comparison.doubt:
            return Decision([explain.unexplained(comparison, large)])
        return _benign(comparison, kernels, ())
    # A stage can be blamed only for what is far, or for what a kernel would be blamed for.
    is_due = comparison.far or _first(kernels, Severity.MAJOR)
    earlier = list(stages(tuple(found.name for found in doubtful))) if is_due else []
    decision = _explained(comparison, kernels, earlier)
    if decision.finding and all(found.is_nearer for found in doubtful):
        sentences = [explain.differs(comparison, doubtful[0]), explain.NEARER_THOUGH_OFF]
        return Decision(sentences, earlier=earlier)
    return decision


def before_the_kernels(comparison: Comparison, stages: EarlierStages) -> Decision | None:
    """The fault that `decide` would find in an earlier stage, whatever the kernels do."""
    if not comparison.is_gross:  # the float64 results would take memory beside the observed run
        return None
    doubtful = comparison.beyond(AS_GOOD_AS_REFERENCE)
    if not comparison.far or all(found.is_nearer for found in doubtful):
        return None
    earlier = list(stages(tuple(found.name for found in doubtful)))
    major = _first(earlier, Severity.MAJOR)
    return Decision(finding=major, earlier=earlier) if major else None


def on_crash(crash: Crash) -> Decision:
    suspects = (crash.operation,) if crash.operation else ()
    lines = (crash.line,) if crash.line else ()
    finding = Finding(
        crash.stage, Mismatch(crash.reason), suspects, crash.phase, lines=lines, crash=crash
    )
    return Decision(finding=finding)


def on_finding(finding: Finding, *sentences: str) -> Decision:
    """For a fault that is known to reach a result, and that lies in no step."""
    return Decision(sentences, finding=finding)


def not_compared(reason: str, kernels: Sequence[Audit] = ()) -> Decision:
    """For a run without a reference. A step has one of its own, and may still be found wrong."""
    if major := _first(kernels, Severity.MAJOR):
        return Decision(finding=major)
    return Decision([f"The results were not compared, since {reason}."])


def is_cure(fixed: Comparison, faulty: Comparison | None) -> bool:
    """Whether the results with a workaround are as good as the reference's.

    `faulty` has those without it, unless that run crashed.
    """
    if not fixed.beyond(AS_GOOD_AS_REFERENCE):
        return not fixed.is_empty
    before = max((x.error for x in faulty.differences), default=0.0) if faulty else math.inf
    is_better = max(x.error for x in fixed.differences) < before / 10
    return all(map(fixed.is_allowed, fixed.beyond(MOST_AFTER_CURE))) and is_better


def _explained(
    comparison: Comparison, kernels: Sequence[Audit], earlier: Sequence[Audit]
) -> Decision:
    def fault(finding: Finding) -> Decision:
        return Decision(finding=finding, earlier=earlier)

    audits, far = [*earlier, *kernels], comparison.far
    if major := _first(audits, Severity.MAJOR):
        return fault(major)
    if not far:
        return _benign(comparison, kernels, earlier)
    if comparison.doubt:
        unexplained = far
    else:
        if source := _small_source(far[0], audits):
            return fault(source)
        # Between two models, nothing but rounding is harmless, and that makes no infinity.
        is_lost = comparison.largest_error is None and not comparison.reference.is_compiled
        is_blind = is_lost or any(audit.blind_spots for audit in audits)
        unexplained = [found for found in far if is_blind or not _is_built_up(found, audits)]
        if not unexplained:
            return _benign(comparison, kernels, earlier)
        if mistyped := _first(audits, Severity.DTYPE):
            return fault(mistyped)
    for found in comparison.malformed():
        if found in unexplained and comparison.reference.is_compiled:
            return fault(Finding(None, comparison.mismatch(found), (), result=found.name))
        if found in unexplained:
            return Decision(divergence=Divergence((explain.result(comparison, found),)))
    return Decision([explain.unexplained(comparison, unexplained)], earlier=earlier)


def _benign(comparison: Comparison, kernels: Sequence[Audit], earlier: Sequence[Audit]) -> Decision:
    worst = max(comparison.differences, key=lambda found: found.error)
    growths = [growth for _, growth in _growths(worst, [*earlier, *kernels])]
    overflow = next(filter(None, (audit.overflow for audit in kernels)), None)
    sentences = [*explain.harmless(comparison, worst, overflow), *explain.settings(kernels)]
    cause = growths[0].cause if growths else "rounding"
    shown = growths[:1]
    if any(ON_LEVELS in audit.reduced for audit in kernels):
        cause, shown = "quantization", []  # it grows at every level, and a ranking says more
    elif explain.is_unstable(comparison, worst):
        shown = growths[:_MOST_AMPLIFIERS]
    elif comparison.reference.shares_draws:  # beside which the rest is not what a user sees
        cause, shown = "randomness", []
    return Decision(sentences, is_cleared=True, cause=cause, growths=shown, earlier=earlier)


def judged_once(stages: EarlierStages) -> EarlierStages:
    """The same stages, for `decide`. A failure is a blind spot."""

    @functools.cache
    def audits(wrong: tuple[str, ...]) -> list[Audit]:
        announce("checking the stages before the kernels")
        found: list[Audit] = []
        try:
            for audit in stages(wrong):
                found.append(audit)  # one by one, to keep those before a failure
        except Exception as error:
            found.append(
                Audit(blind_spots=[f"the stages before the kernels: {errors.reason(error)}"])
            )
        return found

    return audits


def _first(audits: Sequence[Audit], severity: Severity) -> Finding | None:
    findings = (finding for audit in audits for finding in audit.findings)
    return next((finding for finding in findings if finding.mismatch.severity == severity), None)


def _drifts_of_same_size(found: Difference, audit: Audit) -> list[Drift]:
    """The drifts of the values as large as this result, or all if there is none."""
    if found.as_whole is None:
        return []
    alike = [drift for drift in audit.drifts if drift.size in (found.as_whole[0], None)]
    return alike or audit.drifts


def _is_built_up(found: Difference, audits: Sequence[Audit]) -> bool:
    least = EXPLAINED_SHARE * found.as_whole[1] if found.as_whole else math.inf
    return any(
        drift.error >= least > 0 for audit in audits for drift in _drifts_of_same_size(found, audit)
    )


def _growths(found: Difference, audits: Sequence[Audit]) -> list[tuple[Audit, Growth]]:
    """Where the difference grew on its way to this result, largest first."""
    error = found.as_whole[1] if found.as_whole else 0.0
    growths: list[tuple[Audit, Growth]] = []
    for audit in audits:
        drifts = [
            drift for drift in reversed(_drifts_of_same_size(found, audit)) if drift.error and error
        ]
        nearest = min(drifts, key=lambda x: abs(math.log(x.error / error)), default=Drift(0))
        growths += [(audit, growth) for growth in nearest.growths]
    # A place where the difference is still tiny cannot be what made it large.
    return sorted(
        growths, key=lambda x: (x[1].after >= EXPLAINED_SHARE * error, x[1].weight), reverse=True
    )


def _small_source(found: Difference, audits: Sequence[Audit]) -> Finding | None:
    """A slightly wrong step is the culprit only where the difference is seen to spring from it."""
    for audit, growth in _growths(found, audits)[:1]:
        if growth.fed_by and growth.cause == "rounding" and growth.factor > SPRINGING_GROWTH:
            return audit.findings[growth.fed_by[0]]
    return None
