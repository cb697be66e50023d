"""Each threshold of the table, from just below and from just above."""

import functools

import ml_dtypes
import numpy as np
import pytest
from compilers.onnxruntime.graphs import model_of, normal
from diagnose.test_verdict import EXACT, RIGHT, WRONG, drift, finding, verdict
from recording.recorded import write

import tensortap as tt
from tensortap._compare.precision import at_a_glance
from tensortap._core.findings import Audit, Severity
from tensortap._core.precision import FLOAT32_ROUNDOFF, TF32_ROUNDOFF
from tensortap._core.records import Anatomy, Step
from tensortap._numerics import thresholds as limit
from tensortap._numerics.allowance import deviation
from tensortap._numerics.matching import conformed
from tensortap._report.content import with_evidence

ONES, BFLOAT16_ROUNDOFF = np.ones(64), 2.0**-8

either_side = pytest.mark.parametrize(("share", "is_over"), [(0.8, False), (1.25, True)])


@either_side
@pytest.mark.parametrize(
    ("roundoff", "margin"),
    [(FLOAT32_ROUNDOFF, limit.FULL_MARGIN), (TF32_ROUNDOFF, limit.HALF_MARGIN)],
)
def test_the_margin_of_a_step(roundoff, margin, share, is_over):
    assert FLOAT32_ROUNDOFF < limit.HALF_ROUNDOFF < TF32_ROUNDOFF
    found = deviation(ONES * (1 + share * margin * roundoff), ONES, reduced=roundoff)
    assert found.is_wrong == is_over


@either_side
def test_the_margin_of_noise(share, is_over):
    actual = ONES * (1 + share * limit.NOISE_MARGIN * 1e-3)
    assert deviation(actual, ONES, ONES.copy(), ONES * 1e-3).is_wrong == is_over


@either_side
def test_a_part_in_a_half_type(share, is_over):
    actual = ONES * (1 + share * limit.part_rounding(BFLOAT16_ROUNDOFF))
    assert at_a_glance(actual, ONES, BFLOAT16_ROUNDOFF).is_wrong == is_over


@pytest.mark.parametrize(("share", "is_over"), [(0.8, False), (1.4, True)])
def test_the_share_of_a_level(share, is_over):
    feed, levels = {"x": normal(4096, 8)}, np.arange(64, dtype="b").reshape(8, 8)
    # The weights are off in the direction in which their lowest bit moves them.
    weights = (levels + share * limit.LEVEL_SHARE * (1 - 2 * (levels % 2))).astype("f") / 64
    reference = model_of("y = MatMul(x, w)", feed, w=weights)
    copy = model_of("w = DequantizeLinear(q, k) y = MatMul(x, w)", feed, q=levels, k=1 / 64)
    report = tt.compare(reference, copy, feed, options={"optimization_level": "disable"})
    assert report.verdict == ("diverged" if is_over else "benign")


@either_side
def test_as_good_as_the_reference(share, is_over):
    """Beyond that, a wrong step is blamed."""
    native, error = (EXACT * (1 + 1e-5)).astype("f"), share * limit.AS_GOOD_AS_REFERENCE * 1e-5
    audit = Audit(findings=[finding(Severity.MAJOR)])
    found = verdict((EXACT * (1 - error)).astype("f"), audit, native=native)
    assert found == ("fault" if is_over else "benign")


@either_side
def test_the_share_that_explains_a_difference(share, is_over):
    audit = Audit(drifts=[drift(error=share * limit.EXPLAINED_SHARE * 0.1)])
    assert verdict(WRONG, audit) == ("benign" if is_over else "inconclusive")


def diffed(folder, errors):
    """Two recordings of a chain of values, which differ by these errors."""

    def events(factors):
        for at, factor in enumerate(factors):
            anatomy = functools.partial(Anatomy, reads=(f"v{at - 1}",) * (at > 0))
            step = Step(at, f"v{at}", (f"v{at}",), ("op",), _anatomy=anatomy)
            yield tt.Event(step.name, RIGHT * np.float32(factor), step, 0)

    a = write(folder / "a", events([1] * len(errors)))
    return tt.diff(a, write(folder / "b", events([1 + error for error in errors]))).verdict


def rising_to(error):
    return [error / 2**times for times in range(int(np.log2(error / 1e-6)), -1, -1)]


@either_side
def test_the_rounding_of_a_whole_model(share, is_over, tmp_path):
    found = diffed(tmp_path, [0, share * limit.most_rounding(FLOAT32_ROUNDOFF)])
    assert found == ("diverged" if is_over else "benign")


@either_side
@pytest.mark.parametrize(
    ("growth", "verdicts"),
    [
        (limit.USUAL_GROWTH, ("benign", "inconclusive")),
        (limit.MOST_GROWTH, ("inconclusive", "diverged")),
    ],
)
def test_the_growth_in_a_recorded_step(growth, verdicts, share, is_over, tmp_path):
    assert diffed(tmp_path, [*rising_to(1e-3), share * growth * 1e-3]) == verdicts[is_over]


@either_side
def test_runs_that_have_drifted_apart(share, is_over, tmp_path):
    errors = rising_to(share * limit.UNRECOGNIZABLE)
    assert diffed(tmp_path, [*errors, errors[-1]]) == ("inconclusive" if is_over else "benign")


@either_side
def test_a_large_error_is_in_the_headline(share, is_over):
    report = tt.Report("benign", "rounding", error=share * limit.LARGE_ERROR)
    headline = str(with_evidence(report, models=("a", "b")))
    assert ("large error" in headline) == is_over
    assert "large error" not in str(report)


@either_side
def test_what_counts_as_a_mask(share, is_over):
    def is_mask(low, beside):
        expected = np.array([-np.inf, beside], ml_dtypes.bfloat16)
        return np.isinf(conformed(np.array([low, beside], "f"), expected)[0])

    assert is_mask(share * limit.MASK_BELOW, 1) == is_over
    assert is_mask(-1e9, share * limit.UNMASKED_WITHIN) != is_over
