import math

import pytest

from tensortap._core.findings import Audit, Finding, Growth, Mismatch, Severity
from tensortap._diagnose.verdict import decide


def finding(severity, stage="codegen"):
    return Finding(stage, Mismatch("", severity), ())


def growth(cause="rounding", fed_by=()):
    return Growth(cause, 1e-7, 0.1, 1e6, None, fed_by=fed_by)


def test_a_difference_that_no_step_built_up_is_inconclusive():
    assert decide([Audit(accumulated=1e-7)], math.inf, 0.1).verdict == "inconclusive"


@pytest.mark.parametrize("audit", [Audit(random=True), Audit(accumulated=0.1, growth=growth())])
def test_nothing_is_benign_beside_a_step_that_could_not_be_judged(audit):
    assert decide([audit], 1e5, 0.1).verdict == "benign"
    assert decide([audit, Audit(blind_spots=["y"])], 1e5, 0.1).verdict == "inconclusive"


def test_the_earliest_stage_is_blamed():
    early, late = finding(Severity.MAJOR, "autograd"), finding(Severity.MAJOR)
    assert decide([Audit(findings=[early]), Audit(findings=[late])], 1e5, 0.1).finding is early


def test_a_wrong_step_is_no_fault_if_the_results_are_as_good_as_the_references():
    assert decide([Audit(findings=[finding(Severity.MAJOR)])], 1.0, 1e-6).verdict == "benign"


@pytest.mark.parametrize(("cause", "verdict"), [("rounding", "fault"), ("tie", "benign")])
def test_a_small_error_is_a_fault_only_where_the_difference_springs_from_it(cause, verdict):
    small = finding(Severity.MINOR)
    audit = Audit(findings=[small], growth=growth(cause, (small,)), accumulated=0.1)
    assert decide([audit], 1e5, 0.1).verdict == verdict
