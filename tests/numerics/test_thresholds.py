"""Each threshold of the table, from just below and from just above."""

import functools

import ml_dtypes
import numpy as np
import pytest
from compilers.onnxruntime.graphs import model_of, normal
from diagnose.test_verdict import EXACT, RIGHT, WRONG, drift, finding, verdict
from recording.recorded import write

import tensortap as tt
from tensortap._compare.levels import Probe, if_within_levels
from tensortap._compare.precision import at_a_glance
from tensortap._core.dataflow import constant
from tensortap._core.findings import Audit, Drift, Growth, Severity
from tensortap._core.levels import OnLevels
from tensortap._core.precision import FLOAT32_ROUNDOFF, TF32_ROUNDOFF
from tensortap._core.records import Anatomy, Step
from tensortap._core.results import Reference
from tensortap._diagnose import stand_in
from tensortap._diagnose.verdict import is_cure
from tensortap._diff.eager.allowance import Standing
from tensortap._numerics import thresholds as limit
from tensortap._numerics.allowance import deviation
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.difference import difference
from tensortap._numerics.matching import conformed
from tensortap._numerics.usual import Usual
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


@either_side
def test_the_growth_that_makes_a_small_error_the_source(share, is_over):
    factor = share * limit.SPRINGING_GROWTH
    growth = Growth(0.1 / factor, 0.1, factor, None, "rounding", fed_by=(0,))
    audit = Audit(findings=[finding(Severity.MINOR)], drifts=[Drift(RIGHT.size, 0.1, (growth,))])
    assert verdict(WRONG, audit) == ("fault" if is_over else "benign")


def compared(actual, native=RIGHT, exact=EXACT, usual=None, **traits):
    def run(precise):
        return {"y": exact if precise else native}

    return Comparison({"y": actual}, Reference("it", run(False), run, **traits), usual)


def off(error):
    return (EXACT * (1 + error)).astype("f")


@either_side
def test_what_a_cure_may_leave(share, is_over):
    fixed = compared(off(share * limit.MOST_AFTER_CURE * 1e-5), off(1e-5))
    assert is_cure(fixed, compared(WRONG)) != is_over


@either_side
def test_a_result_that_is_zero_but_for_cancellation(share, is_over):
    def excess(size, times):
        noise = RIGHT * np.float32(size)
        return difference("y", -times * noise, noise, EXACT, 0.0, True).excess

    assert (excess(1 + share * limit.CANCELLED, 1) < 1) == is_over
    assert (excess(1000, share * limit.CANCELLED_MARGIN) > 1) == is_over


@either_side
def test_what_jitter_vouches_for(share, is_over):
    def is_usual(error, moved):
        return compared(off(error), usual=Usual(), jittered=lambda _: {"y": off(moved)}).is_usual

    assert is_usual(share * limit.JITTER_SHARE * limit.FULL_MARGIN * 1e-4, 1e-4) != is_over
    assert is_usual(share * limit.ILL_CONDITIONED, limit.ILL_CONDITIONED / 2) != is_over


@either_side
def test_the_growth_from_one_call_to_the_next(share, is_over):
    usual, native = Usual(), off(1e-5)
    assert not compared(off(-1e-5), native, usual=usual).far
    later = off(1e-5 - share * limit.GROWTH_BETWEEN_CALLS * 2e-5)
    assert compared(later, native, usual=usual).is_usual != is_over


@either_side
def test_what_an_observed_run_must_show(share, is_over):
    comparison = compared(WRONG)
    assert stand_in.shows_all({"y": off(0.1 / limit.LIKE_ERROR / share)}, comparison) != is_over
    observed = {"y": off(0.1 * (1 + share * limit.UNSHOWN_SHARE))}
    assert stand_in._shows("y", observed, comparison) != is_over


@either_side
@pytest.mark.parametrize("threshold", ["LEAST_GAIN", "GAIN_SHARE", "GAIN_MARGIN"])
def test_a_wrong_scale_among_few_levels(threshold, share, is_over):
    """A weight of ones, which its levels move by 1 in no direction and by `in_scale` in scale."""
    gain, rest, in_scale = 0.3, 0.0, 0.0
    if threshold == "LEAST_GAIN":
        gain, moves = share * limit.LEAST_GAIN, 0.3
    elif threshold == "GAIN_SHARE":
        rest, moves = gain * np.sqrt((share * limit.GAIN_SHARE) ** -2 - 1), 1.1
    else:
        in_scale, moves = (gain - 0.09) / limit.GAIN_MARGIN / share, 0.6
    ones = np.ones(1 << 16)
    signs = np.resize([1.0, -1.0], ones.size)
    value = ones * (1 + gain) + rest * signs
    weight = constant("w", lambda _: value)
    levels = {weight: OnLevels(lambda *_: [value * (1 + in_scale) + moves * np.sort(signs)])}
    real, zeros = Probe(lambda run: run(weight, [])[0], ones), Probe(lambda _: 0 * ones, 0 * ones)
    assert (if_within_levels(real, lambda: zeros, levels, 0.0) is None) == is_over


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
def test_what_an_eager_operation_may_add(share, is_over):
    same = Standing(error=1e-6).allowance(is_same_operation=True)
    assert (share * limit.SAME_OPERATION_GROWTH * 1e-6 > same) == is_over
    deep = Standing(roundoff=FLOAT32_ROUNDOFF, depth=10_000).allowance()
    assert (share * limit.DEEP_ROUNDING > deep) == is_over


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
