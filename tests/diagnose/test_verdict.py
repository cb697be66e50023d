"""The rule of the verdict, on made-up numbers."""

import ml_dtypes
import numpy as np
import pytest

from tensortap._core.findings import Audit, Drift, Finding, Growth, Mismatch, Severity
from tensortap._core.results import Fact, Reference
from tensortap._diagnose.verdict import decide
from tensortap._numerics.comparison import Comparison

EXACT = np.random.default_rng(0).standard_normal(512)
RIGHT = EXACT.astype(np.float32)
WRONG = RIGHT * np.float32(1.1)


def decision(actual, *audits, native=RIGHT, exact=EXACT, **traits):
    """The last audit is the kernels'."""
    reference = Reference(
        "it", {"y": native}, lambda precise: {"y": exact if precise else native}, **traits
    )
    *earlier, kernels = audits or [Audit()]
    return decide(Comparison({"y": actual}, reference), [kernels], lambda wrong: earlier)


def verdict(*args, **keywords):
    return decision(*args, **keywords).verdict


def finding(severity, stage="codegen"):
    return Finding(stage, Mismatch("", severity), ())


def drift(cause="rounding", fed_by=(), size=RIGHT.size, error=0.1):
    return Drift(size, error, (Growth(1e-7, error, error / 1e-7, None, cause, fed_by=fed_by),))


def test_a_difference_that_no_step_built_up_is_inconclusive():
    assert verdict(WRONG, Audit(drifts=[drift(error=1e-7)])) == "inconclusive"


def test_the_drift_of_another_value_explains_nothing():
    assert verdict(WRONG, Audit(drifts=[drift(size=8), drift(error=1e-7)])) == "inconclusive"


def test_nothing_is_benign_beside_a_step_that_could_not_be_judged():
    audit = Audit(drifts=[drift()])
    assert verdict(WRONG, audit) == "benign"
    assert verdict(WRONG, Audit(blind_spots=["y"]), audit) == "inconclusive"


def test_the_earliest_stage_is_blamed():
    early, late = finding(Severity.MAJOR, "autograd"), finding(Severity.MAJOR)
    assert decision(WRONG, Audit(findings=[early]), Audit(findings=[late])).finding is early


@pytest.mark.parametrize(("cause", "expected"), [("rounding", "fault"), ("tie", "benign")])
def test_a_small_error_is_a_fault_only_where_the_difference_springs_from_it(cause, expected):
    audit = Audit(findings=[finding(Severity.MINOR)], drifts=[drift(cause, fed_by=(0,))])
    assert verdict(WRONG, audit) == expected


@pytest.mark.parametrize("share", [0.0, 0.3, 0.8])
def test_a_result_that_is_nearer_to_float64_is_never_a_fault(share):
    nearer = (EXACT * (1 + 0.1 * share)).astype(np.float32)
    assert verdict(nearer, Audit(findings=[finding(Severity.MAJOR)]), native=WRONG) != "fault"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("scale", [1e-20, 1e-7, 1.0, 1e7])
@pytest.mark.parametrize(("large", "count"), [(0.0, 0), (-1e9, 1), (-1e4, 500), (1e6, 256)])
def test_no_scale_and_no_large_element_clears_a_wrong_result(dtype, scale, large, count):
    def result(numbers):
        return np.concatenate([numbers[count:], np.full(count, large)]) * scale

    references = {"native": result(EXACT).astype(dtype), "exact": result(EXACT)}
    assert verdict(result(EXACT * 1.1).astype(dtype), **references) == "inconclusive"
    assert verdict(result(EXACT * (1 + 1e-7)).astype(dtype), **references) in ("match", "benign")


@pytest.mark.parametrize("factor", [1e-7, 1e7])
def test_a_float64_run_that_takes_another_path_excuses_nothing(factor):
    wrong = Audit(findings=[finding(Severity.MAJOR)])
    for actual in (WRONG, RIGHT * np.float32(0.95)):
        assert verdict(actual, wrong, exact=EXACT * factor) == "fault"


def test_a_mask_lends_no_scale_to_the_zeros_beside_it():
    mask = np.where(EXACT > 0, 0, -1e9).astype(np.float32)
    assert verdict(mask + np.float32(1e-6), native=mask, exact=mask.astype(float)) == "inconclusive"


@pytest.mark.parametrize("signal", [8, 256])
def test_what_cancels_to_zero_is_harmless_until_it_outgrows_rounding(signal):
    def result(noise):
        return np.concatenate([EXACT[:signal], noise[signal:]])

    references = {"native": result(EXACT * 1e-8).astype(np.float32), "exact": result(EXACT * 1e-17)}
    found = decision(result(EXACT[::-1] * 2e-8).astype(np.float32), **references)
    assert found.verdict == "benign" and "unstable" not in " ".join(found.sentences)
    assert verdict(result(EXACT * 1e-4).astype(np.float32), **references) == "inconclusive"


def test_a_large_harmless_error_is_called_unstable_with_its_amplifiers():
    leaps = [(1e-7, 1e-5), (1e-5, 1e-3), (1e-3, 0.01), (0.01, 0.1)]
    growths = tuple(Growth(a, b, b / a, None) for a, b in leaps)
    found = decision(WRONG, Audit(drifts=[Drift(RIGHT.size, 0.1, growths)]))
    assert found.verdict == "benign" and "numerically unstable" in " ".join(found.sentences)
    assert len(found.growths) == 3 and {x.after for x in found.growths[:2]} == {0.01, 0.1}


def test_draws_that_are_not_shared_excuse_nothing_but_the_numbers():
    audit, unshared = Audit(drifts=[drift()]), {"unshared": "they differ"}
    assert verdict(WRONG, audit, **unshared) == "inconclusive"
    for malformed in (RIGHT[:5], RIGHT.astype(np.float16), RIGHT * np.float32("nan")):
        assert verdict(malformed, audit, **unshared) == "fault"


def test_rounding_never_explains_a_fact():
    assert verdict(Fact("None"), Audit(drifts=[drift()])) == "fault"
