import ml_dtypes
import numpy as np
import pytest

from tensortap._core.findings import Severity
from tensortap._core.graph import Operation
from tensortap._numerics.judge import judge

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal(4096).astype(np.float32)


def chain(*functions, **traits):
    """Operations that lead from v0 to the last v."""
    return [
        Operation("op", (f"v{i}",), (f"v{i + 1}",), lambda x, _, f=f: [f(x[0])], str, **traits)
        for i, f in enumerate(functions)
    ]


def mismatch(operations, given, observed):
    name = operations[-1].outputs[0]
    return judge(operations, {"v0": given}, {name: np.asarray(observed)}).deviations[name].mismatch


def test_a_few_roundings_are_allowed():
    assert mismatch(chain(np.tanh), X, np.tanh(X) * np.float32(1 + 5e-7)) is None


def test_a_small_bias_is_found():
    assert mismatch(chain(np.tanh), X, np.tanh(X) * np.float32(1.0001)).severity == Severity.MAJOR


def test_one_wrong_bfloat16_element_in_many_is_found():
    x = RANDOM.standard_normal(500_000).astype(ml_dtypes.bfloat16)
    observed = x + x
    observed[1234] += ml_dtypes.bfloat16(0.5)
    found = mismatch(chain(lambda v: v + v), x, observed)
    assert found.text.startswith("in 1 of 500,000 elements: [1234] is")


@pytest.mark.parametrize(("sums", "is_excused"), [("reduction", True), (None, False)])
def test_a_long_sum_may_be_taken_in_any_order(sums, is_excused):
    terms = np.full(100_000, 1.1, np.float32)
    one_by_one = np.cumsum(terms)[-1]
    assert (mismatch(chain(np.sum, sums=sums), terms, one_by_one) is None) == is_excused


def test_a_sum_that_drops_terms_is_found():
    terms = np.full(100_000, 1.1, np.float32)
    assert mismatch(chain(np.sum, sums="reduction"), terms, terms[:-1000].sum())


def test_a_flip_after_a_rounded_value_is_a_tie():
    x = np.arange(1, 200, dtype=np.float32) * np.float32(0.1)
    operations = chain(lambda v: v / np.float32(0.1), np.floor)
    below = np.floor(np.nextafter(x / np.float32(0.1), np.float32(0)))
    exact = x.astype(np.float64) / np.float64(np.float32(0.1))
    observed = np.where(exact == np.rint(exact), exact, below).astype(np.float32)
    found = judge(operations, {"v0": x}, {"v2": observed})
    assert found.deviations["v2"].mismatch is None
    assert found.flipped is operations[1]


def test_a_flip_on_the_steps_own_inputs_is_no_tie():
    ones = np.ones(4, np.float32)
    assert mismatch(chain(np.ravel, lambda v: v // np.float32(0.1)), ones, ones * 10)


def test_integers_are_compared_exactly():
    x = np.array([2**60, 5])
    assert "should be 1152921504606846977" in mismatch(chain(lambda v: v + 1), x, [2**60, 6]).text


def test_a_nan_is_a_fault_and_an_avoided_overflow_is_not():
    x = np.array([300, 2], np.float16)
    operations = chain(np.square, np.sqrt)
    assert mismatch(operations, x, x) is None
    assert "is nan" in mismatch(operations, x, np.array([np.inf, np.nan], np.float16)).text


@pytest.mark.parametrize("mask", [-1e9, np.finfo(np.float32).min, -np.inf])
def test_a_mask_does_not_hide_the_other_values(mask):
    x = np.where(X > 0, X, np.float32(mask))
    assert mismatch(chain(np.copy), x, np.where(X > 0, X * np.float32(1.001), x))


def test_shapes_and_dtypes_are_compared():
    assert "in shape" in mismatch(chain(np.copy), X, X[:5]).text
    assert mismatch(chain(np.copy), X, X.astype(np.float64)).severity == Severity.DTYPE


def test_the_sign_of_a_zero_is_noted_but_faint():
    zeros = np.zeros(3, np.float32)
    assert mismatch(chain(np.copy), zeros, -zeros).severity == Severity.FAINT


def test_what_follows_a_random_draw_is_judged_from_the_observed_draw():
    draw = Operation("rand", (), ("v0",), lambda x, _: [], str, nature="random")
    found = judge([draw, *chain(np.negative)], {}, {"v0": X, "v1": X})
    assert found.native.gaps == {"v0": "draws random numbers"}
    assert found.deviations["v1"].is_wrong


def test_a_reference_that_fails_judges_nothing_and_says_why():
    found = judge(chain(lambda v: v.no_such_method()), {"v0": X}, {"v1": X})
    assert not found.deviations
    assert "AttributeError" in found.native.gaps["v1"]


@pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e-15, 1e20, 1e37])
def test_a_small_bias_is_found_and_rounding_is_not_at_any_magnitude(scale):
    x = X * np.float32(scale)
    assert mismatch(chain(np.abs), x, np.abs(x) * np.float32(1 + 2e-7)) is None
    assert mismatch(chain(np.abs), x, np.abs(x) * np.float32(1 + 3e-6)) is not None


def test_a_doubt_that_float64_has_no_memory_to_settle_is_left_open():
    def hungry(x):
        if x.dtype == np.float64:
            raise MemoryError
        return x

    found = judge(chain(hungry), {"v0": X}, {"v1": X * np.float32(1.001)})
    assert not found.deviations and "not enough memory" in found.native.gaps["v1"]


def test_a_reference_that_does_not_repeat_blames_nothing():
    found = judge(chain(RANDOM.permutation), {"v0": np.arange(99)}, {"v1": np.arange(99)})
    assert not found.deviations and "different numbers each time" in found.native.gaps["v1"]
