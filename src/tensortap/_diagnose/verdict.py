"""Deciding what a difference in the results comes from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tensortap._core.findings import Audit, Cause, Finding, Growth, Severity

# In multiples of the reference's own distance from float64.
AS_GOOD_AS_REFERENCE = 2.0
PLAUSIBLE_ROUNDING = 32.0
# The steps must have been seen to build up this share of the difference, to be its explanation.
_EXPLAINED_SHARE = 0.02


@dataclass(frozen=True)
class Decision:
    verdict: Literal["match", "benign", "fault", "inconclusive"]
    cause: Cause | None = None
    finding: Finding | None = None
    growth: Growth | None = None


def decide(audits: Sequence[Audit], excess: float, error: float) -> Decision:
    """Explain results that differ by the relative `error`, which is `excess` times the reference's.

    `audits` come earliest stage first.
    """
    growths = [audit.growth for audit in audits if audit.growth]
    # A stage whose differences stay tiny cannot be where those of the results grow.
    large = [growth for growth in growths if growth.after >= _EXPLAINED_SHARE * error]
    growth = max(large or growths, key=lambda growth: growth.weight, default=None)
    cause = growth.cause if growth else "rounding"
    if excess <= AS_GOOD_AS_REFERENCE:
        return Decision("benign", cause, growth=growth)

    findings = [finding for audit in audits for finding in audit.findings]
    if major := _first(findings, Severity.MAJOR):
        return Decision("fault", finding=major)
    blind = any(audit.blind_spots for audit in audits)
    if any(audit.random for audit in audits):
        return Decision("inconclusive") if blind else Decision("benign", "randomness")
    if excess <= PLAUSIBLE_ROUNDING:
        return Decision("benign", cause, growth=growth)

    # A small error is the culprit only where the difference is seen to spring from it.
    if growth and growth.fed_by and cause == "rounding" and growth.factor > PLAUSIBLE_ROUNDING:
        return Decision("fault", finding=growth.fed_by[0])
    if not blind and error and max(a.accumulated for a in audits) >= _EXPLAINED_SHARE * error:
        return Decision("benign", cause, growth=growth)
    if mistyped := _first(findings, Severity.DTYPE):
        return Decision("fault", finding=mistyped)
    return Decision("inconclusive")


def _first(findings: Sequence[Finding], severity: Severity) -> Finding | None:
    return next((finding for finding in findings if finding.mismatch.severity == severity), None)
