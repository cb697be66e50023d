"""Pieces, the one-pass kernel and parts, each held to the plain test of a whole value."""

import ml_dtypes
import numpy as np
import pytest
import torch
from compilers.onnxruntime.graphs import model_of
from torch.fx.experimental.proxy_tensor import make_fx

from tensortap._compilers.inductor.tabulating import tabulate
from tensortap._core import arrays
from tensortap._core.dataflow import in_float64
from tensortap._core.replay import replay
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.pytorch.translation import Translation
from tensortap._numerics import allowance, binades, judge, measure, results
from tensortap._numerics.bands import bands_of
from tensortap._numerics.difference import relative_distance
from tensortap._numerics.parts import part_of

SHAPE = (3, 20, 33)
FORMS = [
    lambda x, few, r: x,
    lambda x, few, r: x * np.exp(r.normal(0, 3, SHAPE)),
    lambda x, few, r: x * r.choice([1e-30, 1e-6, 1e20]),
    lambda x, few, r: np.where(few, x * 1e4, x),
    lambda x, few, r: np.where(x < 0, r.choice([0, -1e9, -3.4e38, -np.inf, np.inf, np.nan]), x),
]
FAULTS = [
    lambda x, few, r, rounding: x,
    lambda x, few, r, rounding: x * (1 + rounding * r.choice([3, 25, 45])),
    lambda x, few, r, rounding: np.where(few, x * (1 + rounding * r.choice([8, 70, 1e3])), x),
    lambda x, few, r, rounding: np.where(few, r.choice([np.nan, np.inf, -np.inf, 0]), x),
    lambda x, few, r, rounding: np.where(abs(x) < 1e-6, -0.0, x),
]


def pairs():
    r = np.random.default_rng(0)
    for dtype in [np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64] * 4:
        rounding = measure.roundoff(np.dtype(dtype))
        for form in FORMS:
            for fault in FAULTS:
                x = form(r.normal(size=SHAPE), r.random(SHAPE) < 0.002, r)
                y = x * (1 + rounding * r.normal(0, r.choice([0, 1, 8]), SHAPE))
                y = fault(y, r.random(SHAPE) < 0.002, r, rounding)
                yield y.astype(dtype, r.choice([*"CCF"])), x.astype(dtype, r.choice([*"CCF"]))


def plainly(actual, expected):
    """The wrong elements, whether there are faint ones, the distance, and the agreement."""
    dtype, x, y = expected.dtype, measure.as_real(actual), measure.as_real(expected)
    agrees = all(
        np.allclose(x[inside], y[inside], *measure.usual_tolerance(dtype, band.scale), True)
        for band in bands_of(expected)
        for inside in [band.holds(np.nan_to_num(abs(y)))]
    )
    classes = measure.special_class(x, dtype), measure.special_class(y, dtype)
    wrong = classes[0] != classes[1]
    distance = np.inf if wrong.any() else 0.0
    x, y = (np.where(classes[0] | classes[1], 0, v) for v in (x, y))
    rounding, step = measure.roundoff(dtype), float(ml_dtypes.finfo(dtype).smallest_subnormal)
    margin, rms = allowance.margin_for(rounding), measure.rms
    for band in bands_of(y.astype(dtype)):
        inside = band.holds(abs(y))
        error, size = abs(x - y)[inside], abs(y)[inside]
        floor = margin * (rounding * rms(size) + step)
        far = error > margin * rounding * size + floor
        wrong[inside] |= far if far.any() or rms(error) <= floor else error > floor
        if error.any():
            ratios = np.divide([rms(error), error.max() / 2], [rms(size), size.max()])
            distance = max(distance, *ratios)
    is_faint = ((x == 0) & ((y != 0) | (np.signbit(x) != np.signbit(y)))).any()
    return wrong.sum(), is_faint, distance, agrees


@pytest.mark.parametrize("kernels", [set(), {tabulate}], ids=["pieces", "one pass"])
@np.errstate(all="ignore")
def test_a_value_is_judged_as_if_whole(kernels, monkeypatch):
    cases = [(*pair, plainly(*pair)) for pair in pairs()]
    monkeypatch.setattr(arrays, "_PIECE", 500)
    monkeypatch.setattr("tensortap._numerics.bands._WORTH_PAIRING", 400)
    monkeypatch.setattr(binades, "_SMALLEST", 1)
    monkeypatch.setattr(binades, "kernels", kernels)
    assert any(binades.in_one_pass(x, y, 0.0) for x, y, _ in cases) == bool(kernels)
    for actual, expected, (wrong, is_faint, distance, agrees) in cases:
        found = allowance.deviation(actual, expected)
        assert found.wrong_elements == wrong
        assert wrong or (found.mismatch is not None) == is_faint
        assert results.agree(actual, expected) == agrees
        if measure.is_ordinary(expected, expected.dtype) or distance == np.inf:
            assert relative_distance(actual, expected) == pytest.approx(distance, 1e-3, 0)


def softmax_gradient(x, y):
    p = (4 * x).softmax(-1)
    return p * y - p * (p * y).sum(-1, keepdim=True)


def normalized(x, y):
    variance, mean = torch.var_mean(x + 300 * (y[..., :1] > 2), -1, keepdim=True)
    return (x + 300 * (y[..., :1] > 2) - mean) * variance.rsqrt()


def scattered(x, y):
    rows = torch.arange(48).expand(48, 48) % 5  # as long as the axis that is cut
    return x.new_zeros(9, 48).index_put((rows,), (x * y)[:1].expand(48, 48, 48), accumulate=True)


CONVOLVED = (1, 48, 9, 48), (48, 48, 3, 3), (48,)
PROGRAMS = [
    softmax_gradient,
    normalized,
    scattered,
    lambda x, y: (1 - (2 * x).tanh() ** 2) * (3 * y).exp(),
    lambda x, y: (9 * x - (9 * x).amax(-1, keepdim=True)).exp().sum(-1, keepdim=True).log(),
    lambda x, y: (x * y).cumsum(1).transpose(1, 2) * y[0, 0] - x.sum(1)[:, None],
    lambda x, y: (x.exp() * y).sum(0, keepdim=True) - (x.exp() * y).sum((0, 1), keepdim=True),
]


# In ONNX, with the shapes of x, w and b. Axes of one length would hide a cut along the wrong one.
PROGRAMS += [
    ("p = MatMul(x, w) s = Add(p, b) y = Relu(s)", (3, 48, 48), (48, 48), (48,)),
    ("e = Exp(x) p = MatMul(e, w) y = Mul(p, b)", (3, 1, 48, 48), (4, 48, 48), (48, 1)),
    ("p = Gemm<transA=1>(x, w, b) y = Sub(p, x)", (48, 48), (48, 48), (48, 1)),
    ("y = Gemm<transB=1, beta=2.0>(x, w, b)", (48, 48), (48, 48), (48,)),
    ("c = Conv<strides=[1, 1], pads=[1, 1, 1, 1]>(x, w, b) y = Add(c, x)", *CONVOLVED),
    ("p = MatMul(x, x) s = Add(p, b) y = Mul(s, w)", (48, 48), (48, 48), (48,)),
]


def translated(program, seed):
    """Its operations, their inputs, and the name of the result."""
    if isinstance(program, tuple):
        r, (body, *shapes) = np.random.default_rng(seed), program
        inputs = {
            name: r.standard_normal(x, np.float32) for name, x in zip("xwb", shapes, strict=True)
        }
        return OnnxGraph(model_of(body, inputs)).source.behind(["y"]), inputs, "y"
    given = list(torch.randn(2, 3, 48, 48, generator=torch.Generator().manual_seed(seed)))
    translation = Translation(make_fx(program)(*given).graph)
    (name,) = translation.outputs
    inputs = dict(zip(translation.inputs, given, strict=True))
    return translation.source.behind([name]), inputs, name


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_part_has_the_elements_of_the_whole(program):
    operations, inputs, name = translated(program, 0)
    whole = replay(operations, inputs, {}).values[name]
    for count in (1, 3, 20):
        positions = np.random.default_rng(count).choice(len(whole.ravel()), count)
        part = part_of(operations, {**inputs, name: whole}, name, positions)
        found = replay(part.operations, part.inputs, {}).values[name]
        assert found.shape == part.shape != whole.shape
        torch.testing.assert_close(
            found[part.index], whole.ravel()[positions], rtol=1e-4, atol=1e-3
        )


@pytest.mark.parametrize("shapes", [[(48,), (48, 48, 48)], [(48, 48), (48,)]])
def test_a_product_with_a_vector_is_judged_whole(shapes):
    operations, inputs, name = translated(("y = MatMul(x, w)", *shapes, ()), 0)
    values = replay(operations, inputs, {}).values
    assert judge._at(operations, values, name, np.array([5, 40]), 0) is None


def test_a_part_clears_nothing_that_the_whole_would_blame(monkeypatch):
    r, cleared, blamed = np.random.default_rng(0), 0, 0
    for seed, program in enumerate(PROGRAMS * 3):
        operations, inputs, name = translated(program, seed)
        honest = arrays.to_numpy(replay(operations, inputs, {}, in_float64).values[name])
        for fault in FAULTS[:4]:
            value = fault(honest, r.random(honest.shape) < 0.002, r, 2.0**-24 * r.choice([1, 4]))
            observed = {name: arrays.like(value.astype(np.float32), next(iter(inputs.values())))}
            monkeypatch.setattr(judge, "_WORTH_CUTTING", np.inf)
            whole = judge.judge(operations, inputs, observed).deviations[name]
            monkeypatch.setattr(judge, "_WORTH_CUTTING", 0)
            assert (
                judge.judge(operations, inputs, observed).deviations[name].is_wrong
                == whole.is_wrong
            )
            tests = judge._Tests(operations, inputs, observed, judge.full_precision)
            cleared += tests._in_part(name) is not None
            blamed += whole.is_wrong
    assert cleared > 10 and blamed > 10


@pytest.mark.parametrize("special", [1.0, np.nan, -np.inf, np.finfo(np.float32).min])
def test_the_errors_of_rows_are_those_of_each_row_alone(special):
    expected = np.random.default_rng(0).standard_normal((5, 48)).astype(np.float32)
    expected[1, 3], expected[4] = special, 0
    actual = expected + np.array([[0], [1e-3], [0.5], [9], [1]], np.float32)
    alone = [measure.relative_error(a, e, 2.0) for a, e in zip(actual, expected, strict=True)]
    assert list(measure.errors_of_rows(actual, expected, 2.0)) == pytest.approx(alone, 1e-5)
