import numpy as np
import onnx
import pytest
from compilers.onnxruntime.graphs import (
    agree,
    model_of,
    planted,
    run_plainly,
    skip_unless_it_runs,
    values_of,
)
from compilers.onnxruntime.random_graphs import quantized, random_model

import tensortap as tt
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._numerics.judge import judge

MISTAKES = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Max": "Min", "Erf": "Tanh"}
MISTAKES |= {"Elu": "Selu", "Relu": "Abs", "Sigmoid": "Tanh", "Tanh": "Softsign"}


def assert_cleared(model, feed, **options):
    report = tt.check(model, feed, options=options)
    assert report.verdict in ("match", "benign") and report.undisturbed, report
    assert not any("is wrong" in warning for warning in report.warnings), report


def products_of_bytes_saturate():
    """On x86 without VNNI, the runtime adds pairs of products in 16 bits."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        product (uint8[4, 4] a, int8[4, 4] b) => (int32[4, 4] y) { y = MatMulInteger(a, b) }
    """)
    feed = {"a": np.full((4, 4), 255, np.uint8), "b": np.full((4, 4), 127, np.int8)}
    return run_plainly(model, feed)[0][0, 0] != 4 * 255 * 127


def resizing_bytes_truncates():
    """Older releases interpolate the quantized numbers themselves, and do not round them."""
    feed = {"x": np.uint8([[[[0, 1]]]])}
    body = """r = DequantizeLinear(x, one, zero) s = Resize<mode = "linear">(r, , scales)
        y = QuantizeLinear(s, one, zero)"""
    model = model_of(body, feed, one=1.0, zero=np.uint8(0), scales=[1.0, 1.0, 1.0, 2.0])
    return run_plainly(model, feed)[0].ravel().tolist() != [0, 0, 1, 1]


def fused_norms_lose_a_half_epsilon():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 17]>
        norm (float16[1, 2] x, float16[2] gain, float16[2] bias) => (float16[1, 2] y)
        <float16 two = {16384}, float16 one = {15360}> {
            mean = ReduceMean <axes = [-1]> (x)
            centred = Sub(x, mean)
            squares = Pow(centred, two)
            variance = ReduceMean <axes = [-1]> (squares)
            padded = Add(variance, one)
            deviation = Sqrt(padded)
            unit = Div(centred, deviation)
            scaled = Mul(unit, gain)
            y = Add(scaled, bias)
        }
    """)
    feed = {"x": np.float16([[-1, 1]]), "gain": np.float16([1, 1]), "bias": np.float16([0, 0])}
    return not agree(run_plainly(model, feed), run_plainly(model, feed, optimized=False), 1e-2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("seed", range(16))
def test_a_healthy_model_is_cleared(seed, dtype):
    if dtype == np.float16 and fused_norms_lose_a_half_epsilon():
        pytest.skip("this runtime's fused norms are really wrong in float16")
    assert_cleared(*random_model(seed, dtype))


@pytest.mark.parametrize("style", ["dynamic", "operators", "signed", "unsigned"])
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 11])
def test_a_healthy_quantized_model_is_cleared(seed, style, tmp_path):
    if style == "signed" and products_of_bytes_saturate():
        pytest.skip("on this processor, the runtime's signed products are really wrong")
    model, feed = random_model(seed)
    resizes = any(node.op_type == "Resize" for node in model.graph.node)
    if resizes and style.endswith("signed") and resizing_bytes_truncates():
        pytest.skip("this runtime's quantized Resize is really wrong")
    model = quantized(model, feed, style, tmp_path)
    skip_unless_it_runs(model, feed)
    # This optimizer merges two grids into one, which does change results.
    assert_cleared(model, feed, disabled_optimizers=["DoubleQDQPairsRemover"])


def test_an_interpolated_value_between_two_levels_may_round_either_way():
    feed = {"x": np.float32([[[[0, 2, 0, 2]]]])}
    body = 's = Resize<mode = "linear">(x, , scales) y = QuantizeLinear(s, one)'
    source = OnnxGraph(model_of(body, feed, one=1.0, scales=[1.0, 1.0, 1.0, 2.0])).source

    def is_wrong(*levels):
        observed = {"y": np.uint8([[[levels]]])}
        return judge(source.operations, feed, observed).deviations["y"].is_wrong

    assert not is_wrong(0, 1, 1, 1, 1, 1, 1, 2) and is_wrong(0, 1, 1, 1, 1, 1, 1, 1)


@pytest.mark.parametrize("seed", range(16))
def test_values_have_their_original_names_and_layouts(seed):
    model, feed = random_model(seed)
    program = tt.load(model, feed)
    np.testing.assert_array_equal(program.run()[0], run_plainly(model, feed)[0])
    values = values_of(program, include_fused=True)

    names = [node.output[0] for node in model.graph.node if node.input]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    for name, expected in zip(names, run_plainly(model, feed, optimized=False), strict=True):
        assert agree([values[name]], [expected], 1e-3), name


@pytest.mark.parametrize("seed", range(16))
def test_a_fault_planted_at_a_random_step_is_located(seed):
    model, feed = random_model(seed)
    right = run_plainly(model, feed)
    candidates = [node for node in model.graph.node if node.op_type in MISTAKES]
    for position in np.random.default_rng(seed).permutation(len(candidates)):
        node = candidates[position]
        with planted(node.output[0], node.op_type, MISTAKES[node.op_type]):
            if agree(run_plainly(model, feed), right):
                continue  # such as Abs for Relu, after another Relu
            report = tt.check(model, feed)
        assert report.verdict == "fault", report
        assert (report.culprit.stage, report.culprit.values) == ("codegen", (node.output[0],))
        assert report.workaround.scope == "operation"
        return
    pytest.fail("no planted fault changed the output")
