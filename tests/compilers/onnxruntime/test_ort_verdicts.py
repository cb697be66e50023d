"""What earns a verdict on ONNX Runtime, and what a report may claim."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import tensortap as tt
from tensortap._models.onnx.evaluation import NodeEvaluator
from tensortap._numerics.comparison import Comparison

CLEAR = ("match", "benign")


def parse(text, domains="", **constants):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18{domains}]> m {text}')
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    model.graph.initializer.extend(arrays)
    return model


def normal(*shape, scale=1.0, dtype="float32"):
    return (np.random.default_rng(0).standard_normal(shape) * scale).astype(dtype)


def test_a_runtime_that_is_nearer_to_float64_is_not_at_fault():
    body = "s = Mul(h, h) v = ReduceMean(s) d = Sqrt(v) y = Div(h, d)"
    model = parse(f"(float16[4,8] h) => (float16[4,8] y) {{ {body} }}")
    report = tt.check(model, normal(4, 8, scale=600, dtype="float16"))
    assert report.verdict == "benign" and "In true float16, Mul (s) overflows" in str(report)
    assert not report.warnings


@pytest.mark.parametrize("operator", ["Sigmoid", "Softplus", "Mish"])
def test_the_far_tail_of_a_saturating_function_is_not_held_to_its_own_scale(operator):
    model = parse(f"(float[512] x) => (float[512] y) {{ y = {operator}(x) }}")
    report = tt.check(model, normal(512, scale=4) - 14)
    assert report.verdict in CLEAR and not report.warnings, report


def noisy():
    chain = " ".join(f"h{i + 1} = Tanh(h{i})" for i in range(40))
    draws = "c = Constant<value_float=2.0>() n = RandomNormalLike(x) m = Mul(n, c) y = Add(h40, m)"
    return parse(f"(float[64] x) => (float[64] y) {{ h0 = RandomUniformLike(x) {chain} {draws} }}")


def test_observing_keeps_the_random_draws_of_each_run():
    feed = {"x": np.zeros(64, "float32")}
    session, program = (
        onnxruntime.InferenceSession(noisy().SerializeToString()),
        tt.load(noisy(), feed),
    )
    for _ in range(2):
        program.get_output("n")
        assert np.array_equal(program.run(callback=lambda *_: None)[0], session.run(None, feed)[0])


def test_the_reference_has_the_runtimes_draws():
    report = tt.check(noisy(), np.zeros(64, "float32"))
    assert (report.verdict, report.cause, report.undisturbed) == ("benign", "randomness", True)


def test_a_dropout_is_held_to_its_own_mask():
    body = "h = Relu(x) d = Dropout(h, rate, on) y = Sin(d)"
    model = parse(f"(float[64] x) => (float[64] y) {{ {body} }}", rate=np.float32(0.3), on=True)
    report = tt.check(model, normal(64), options={"optimization_level": "disable"})
    assert (report.verdict, report.cause) == ("benign", "randomness"), report


def test_draws_that_depend_on_the_models_work_are_not_taken_on_trust():
    body = "p = Sigmoid(x) y = Multinomial<sample_size=64>(p)"
    report = tt.check(parse(f"(float[1,8] x) => (int32[1,64] y) {{ {body} }}"), normal(1, 8))
    assert report.verdict == "inconclusive" and "Multinomial (y) cannot be shared" in str(report)


def test_the_maps_of_a_classifier_are_compared_as_one_table():
    body = "s = MatMul(x, w) p = Softmax(s) y = ai.onnx.ml.ZipMap<classlabels_int64s=[3, 7]>(p)"
    signature = "(float[40,64] x) => (seq(map(int64, float)) y)"
    model = parse(f"{signature} {{ {body} }}", ', "ai.onnx.ml" : 1', w=normal(64, 2, scale=2))
    report = tt.check(model, normal(40, 64))
    assert report.verdict in CLEAR and not any("no float64" in x for x in report.warnings), report


def test_an_unstable_model_is_called_so_and_its_amplifier_is_named():
    body = "a = Tanh(x) e = Mul(a, gain) y = Sin(e)"  # the runtime's Tanh is a polynomial
    model = parse(f"(float[512] x) => (float[512] y) {{ {body} }}", gain=np.float32(1e7))
    report = tt.check(model, normal(512))
    assert report.verdict == "benign" and "numerically unstable" in str(report), report
    assert "grows most at Sin" in str(report)


def evaluations(monkeypatch):
    """The operators that the reference is asked for, each with whether in float64."""
    asked, evaluate = [], NodeEvaluator.__call__

    def noting(self, inputs, precise):
        asked.append((self._node.op_type, precise))
        return evaluate(self, inputs, precise)

    monkeypatch.setattr(NodeEvaluator, "__call__", noting)
    return asked


def test_the_rounding_of_a_step_takes_no_further_run_of_the_model(monkeypatch):
    body = "p = MatMul(x, w) y = Neg(p)"
    model = parse(f"(float[128,8192] x) => (float[128,96] y) {{ {body} }}", w=normal(8192, 96))
    asked = evaluations(monkeypatch)
    report = tt.check(model, normal(128, 8192))
    assert asked.count(("Neg", False)) == 2 and ("Neg", True) not in asked
    if report.verdict != "match":  # NumPy may add in the same order
        assert report.verdict == "benign" and "grows most at MatMul" in str(report), report
        assert "estimated from samples" in str(report)


def test_samples_name_the_step_that_a_whole_run_names(monkeypatch):
    body = "a = Tanh(x) e = Mul(a, gain) s = Sin(e) y = Neg(s)"
    model = parse(f"(float[64,512] x) => (float[64,512] y) {{ {body} }}", gain=np.float32(100))
    sampled = str(tt.check(model, normal(64, 512)))
    monkeypatch.setattr("tensortap._numerics.results.is_near", lambda *_: False)
    whole = str(tt.check(model, normal(64, 512)))
    assert "estimated from samples" in sampled and "samples" not in whole
    assert "grows most at Sin" in sampled and "grows most at Sin" in whole


def test_a_far_difference_is_explained_by_elements_that_no_sample_has(monkeypatch):
    monkeypatch.setattr("tensortap._numerics.results.is_near", lambda *_: True)
    monkeypatch.setattr("tensortap._numerics.measure._SAMPLE", 1)
    body = "a = Tanh(x) e = Mul(a, gain) y = Sin(e)"
    model = parse(f"(float[512] x) => (float[512] y) {{ {body} }}", gain=np.float32(1e4))
    x = np.linspace(0, 9, 512, dtype=np.float32) * (np.arange(512) > 400)
    monkeypatch.setattr(Comparison, "is_far", lambda self, found: True)
    report = tt.check(model, x)
    assert report.verdict == "benign" and "grows most at Sin" in str(report), report
    assert "samples" not in str(report)


def test_saturated_gates_inside_an_lstm_are_not_a_fault():
    body = "y = LSTM<hidden_size=32>(x, w, r)"
    weights = {"w": normal(1, 128, 8, scale=8), "r": normal(1, 128, 32)}
    model = parse(f"(float[6,1,8] x) => (float[6,1,1,32] y) {{ {body} }}", **weights)
    report = tt.check(model, normal(6, 1, 8))
    assert report.verdict in CLEAR and not report.warnings, report


def test_a_provider_that_did_not_load_is_an_error(monkeypatch):
    """Where CUDA's libraries are missing, the runtime lists the provider and runs on the CPU."""
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this build has the provider")
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    model = parse("(float[8] x) => (float[8] y) { y = Tanh(x) }")
    with pytest.raises(tt.Error, match="CUDAExecutionProvider but could not load"):
        tt.check(model, normal(8), options={"providers": listed[:1]})
