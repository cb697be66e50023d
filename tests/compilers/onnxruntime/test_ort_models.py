"""Every kind of ONNX model is observed under its own names, and cleared."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from compilers.onnxruntime.graphs import agree, model_of, normal, planted, run_plainly, values_of

import tensortap as tt
from tensortap._compilers.onnxruntime.sessions import Session

X = normal(4, 32)
W = normal(32, 32) / 6


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18, "local": 1]> {text}')


def layer():
    return model_of("p = MatMul(x, w) s = Add(p, b) y = Tanh(s)", {"x": X}, w=W, b=W[0])


def assert_cleared(model, inputs, verdicts=("match",), **keywords):
    report = tt.check(model, inputs, **keywords)
    assert report.verdict in verdicts and report.undisturbed, report
    assert report.coverage.checked == report.coverage.steps > 0, report
    return report


BRANCHES = """main (bool up, float[4, 32] x) => (float[4, 32] y) {
    h = Tanh(x)
    chosen = If(up) <
        then_branch = a () => (float[4, 32] high) { high = Exp(h) },
        else_branch = b () => (float[4, 32] low) { low = Sub(h, x) }
    >
    y = Neg(chosen)
}"""


@pytest.mark.parametrize("up", [True, False])
def test_an_if_is_one_step(up):
    model, inputs = parsed(BRANCHES), (np.array(up), X)
    assert_cleared(model, inputs)
    program = tt.load(model, inputs)
    assert [step.ops for step in program.steps] == [("Tanh",), ("If",), ("Neg",)]
    expected = np.exp(np.tanh(X)) if up else np.tanh(X) - X
    np.testing.assert_allclose(program.get_output("chosen"), expected, atol=1e-5)


@pytest.mark.parametrize("trips", [0, 3])
def test_a_loop_is_one_step(trips):
    model = parsed("""main (int64 trips, float[4, 32] x) => (float[4, 32] y) {
        y, history = Loop(trips, , x) <
            body = b (int64 i, bool on, float[4, 32] sum)
                    => (bool still, float[4, 32] more, float[4, 32] seen) {
                still = Identity(on)
                more = Add(sum, x)
                seen = Neg(more)
            }
        >
    }""")
    inputs = np.array(trips), X
    assert_cleared(model, inputs)
    program = tt.load(model, inputs)
    assert [step.values for step in program.steps] == [("y", "history")]
    expected = -X * np.arange(2, trips + 2).reshape(-1, 1, 1)
    np.testing.assert_allclose(program.get_output("history"), expected, atol=1e-5)


def test_a_local_function_is_opened_up():
    model = parsed("""main (float[4, 32] x) => (float[4, 32] y) {
        h = local.Wave<slope = 0.5>(x)
        y = local.Wave<slope = 0.25>(h)
    }
    <domain: "local", opset_import: ["": 18]>
    Wave <slope> (given) => (result) {
        sine = Sin(given)
        result = LeakyRelu<alpha: float = @slope>(sine)
    }""")
    assert_cleared(model, X)
    program = tt.load(model, X)
    assert [step.ops for step in program.steps] == [("Sin",), ("LeakyRelu",)] * 2
    expected = np.maximum(np.sin(X), np.sin(X) / 2)
    np.testing.assert_allclose(program.get_output("h"), expected, atol=1e-6)


def test_an_input_with_a_default_may_be_left_out():
    model = model_of("y = Mul(x, gain)", {"x": X, "gain": X[0]}, gain=W[0])
    program = tt.load(model, X)
    np.testing.assert_array_equal(program.run()[0], X * W[0])
    np.testing.assert_array_equal(program.run({"x": X, "gain": W[1]})[0], X * W[1])
    assert_cleared(model, X)
    assert_cleared(model, (X, W[1]))


@pytest.mark.parametrize("shift", [None, W[0]], ids=["absent", "present"])
def test_an_input_of_an_optional_type(shift):
    model = parsed("""main (float[4, 32] x, optional(float[32]) shift) => (float[4, 32] y) {
        given = OptionalHasElement(shift)
        y = If(given) <
            then_branch = a () => (float[4, 32] moved) {
                amount = OptionalGetElement(shift)
                moved = Add(x, amount)
            },
            else_branch = b () => (float[4, 32] same) { same = Identity(x) }
        >
    }""")
    inputs = {"x": X} if shift is None else {"x": X, "shift": shift}
    assert_cleared(model, inputs)
    np.testing.assert_array_equal(tt.load(model, inputs).run()[0], X + inputs.get("shift", 0))


def test_a_symbolic_dimension_takes_any_size():
    model = layer()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    program = tt.load(model, X)
    for rows in (0, 1, 9):
        x = normal(rows, 32)
        np.testing.assert_array_equal(program.run(x)[0], run_plainly(model, {"x": x})[0])
        np.testing.assert_allclose(program.get_output("p", x), x @ W, atol=1e-5)
        assert_cleared(model, x)
    with pytest.raises(tt.Error, match=r"'x' has shape \[4, 5\].*\[batch, 32\]"):
        program.run(normal(4, 5))


@pytest.fixture
def with_external_data(tmp_path):
    path = tmp_path / "a modèl.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_external_data(with_external_data):
    assert_cleared(with_external_data, X)
    np.testing.assert_allclose(tt.load(with_external_data, X).get_output("p"), X @ W, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b"\0" * 100), "is truncated"),
        (lambda path: path.write_text("version https://git-lfs"), "Git LFS pointer"),
    ],
)
def test_damaged_external_data_is_named(with_external_data, damage, cause):
    damage(with_external_data.with_name("weights.bin"))
    with pytest.raises(tt.Error, match=rf"weights\.bin.*{cause}"):
        tt.check(with_external_data, X)


def test_external_data_that_was_not_loaded_is_named(with_external_data):
    with pytest.raises(tt.Error, match=r"weights\.bin.*Give the path"):
        tt.check(onnx.load(with_external_data, load_external_data=False), X)


def test_float16_values_are_shown_in_float16():
    feed = {"x": X.astype(np.float16)}
    model = model_of("p = MatMul(x, w) s = Sin(p) y = Tanh(s)", feed, w=W.astype(np.float16))
    assert_cleared(model, feed, ("match", "benign"))
    values = values_of(tt.load(model, feed))
    assert {values[name].dtype.name for name in ("p", "s", "y")} == {"float16"}
    np.testing.assert_allclose(values["s"], np.sin(X @ W), atol=1e-2)


def test_activations_that_the_runtime_quantizes_on_purpose_are_benign():
    weights = {"q": (W * 12).astype(ml_dtypes.int4), "s": np.abs(W[:1])}
    body = "w = DequantizeLinear<axis = 0, block_size = 32>(q, s) y = MatMul(x, w)"
    model = model_of(body, {"x": X}, 21, **weights)
    if agree(run_plainly(model, {"x": X}), run_plainly(model, {"x": X}, optimized=False), 1e-5):
        pytest.skip("this runtime keeps the activations in float32")
    report = assert_cleared(model, X, ("benign",))
    assert report.cause == "quantization"
    key, value = report.warnings[0].partition("setting ")[2].split()[0].split("=")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(key, value)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": X})
    np.testing.assert_allclose(y, X @ (weights["q"].astype(np.float32) * weights["s"]), atol=1e-5)


def test_a_broadcast_between_blocked_buffers():
    feed = {"x": normal(1, 16, 8, 8)}
    body = "a = Conv(x, w) p = GlobalAveragePool(a) b = Conv(p, w) c = Add(a, b) y = Conv(c, w)"
    model = model_of(body, feed, w=normal(16, 16, 1, 1) / 4)
    assert tt.check(model, feed).verdict == "match"
    values = values_of(tt.load(model, feed), include_fused=True)
    np.testing.assert_allclose(values["c"], values["a"] + values["b"], atol=1e-6)


@pytest.mark.parametrize("channels", [16, 20])
@pytest.mark.parametrize("open_axes", [(), (0,), (0, 2, 3)])
def test_blocked_buffers_keep_their_values_through_a_deep_residual_network(channels, open_axes):
    block = "a{0} = Conv(r{0}, w) b{0} = Relu(a{0}) c{0} = Conv(b{0}, w) r{1} = Add(c{0}, r{0})"
    body = " ".join(block.format(i, i + 1) for i in range(21))
    feed, w = {"r0": normal(2, channels, 5, 7)}, normal(channels, channels, 1, 1) / 16
    model = model_of(body, feed, outputs=("r21",), w=w)
    for axis in open_axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"axis{axis}"
    assert_cleared(model, feed)
    program = tt.load(model, feed)
    values = values_of(program)
    for i in range(1, 21):
        expected = np.einsum("oi,nihw->nohw", w[..., 0, 0], values[f"r{i}"]).clip(min=0)
        np.testing.assert_allclose(values[f"b{i}"], expected, atol=1e-4)
    np.testing.assert_array_equal(program.get_output("r9"), values["r9"])


def test_get_output_runs_no_later_node():
    feed = {"x": X, "i": np.array([0])}
    program = tt.load(model_of("s = Sin(x) y = Gather(s, i)", feed), feed)
    out_of_range = {"x": X, "i": np.array([99])}
    np.testing.assert_allclose(program.get_output("s", out_of_range), np.sin(X), atol=1e-6)
    with pytest.raises(tt.Error, match="out of data bounds"):
        program.get_output("y", out_of_range)


def test_options_choose_the_kernels():
    def steps(**options):
        return [step.ops for step in tt.load(layer(), X, options=options).steps]

    apart = [("MatMul",), ("Add",), ("Tanh",)]
    assert steps() == [("MatMul", "Add", "Tanh")]
    assert steps(optimization_level="basic") == [("MatMul", "Add"), ("Tanh",)]
    assert steps(optimization_level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL) == apart
    assert steps(disabled_optimizers=["MatMulAddFusion"], providers="CPUExecutionProvider") == apart


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"disabled_optimizers": ["MatmulAddFusion"]}, "closest are: MatMulAddFusion"),
        ({"optimization_level": "fastest"}, "ORT_ENABLE_BASIC"),
        ({"providers": ["AbacusExecutionProvider"]}, "Choose: .*CPUExecutionProvider"),
    ],
)
def test_a_wrong_option_is_an_error(options, remedy):
    with pytest.raises(tt.Error, match=remedy):
        tt.check(layer(), X, options=options)


def test_the_model_and_its_inputs_are_left_alone():
    model, x = layer(), X.copy()
    before = model.SerializeToString()
    tt.check(model, x)
    tt.load(model, x).run(callback=lambda name, value: value.fill(0))
    assert model.SerializeToString() == before and np.array_equal(x, X)


def test_a_long_chain_needs_no_recursion():
    count = sys.getrecursionlimit() + 500
    body = " ".join(f"v{i + 1} = {'Sin' if i % 2 else 'Atan'}(v{i})" for i in range(count))
    model = model_of(body, {"v0": X[0]}, outputs=[f"v{count}"])
    with planted("v1200", "Sin", "Cos"):
        report = tt.check(model, X[0])
    assert report.culprit.values == ("v1200",) and report.coverage.checked == count


def test_two_threads_get_their_own_answers():
    healthy = layer()
    faulty = model_of("p = MatMul(x, w) wave = Sin(p) y = Tanh(wave)", {"x": X}, w=W)
    with planted("wave", "Sin", "Cos"), ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda model: tt.check(model, X), [healthy, faulty] * 4))
    assert [report.verdict for report in reports] == ["match", "fault"] * 4
    assert {report.culprit.values for report in reports[1::2]} == {("wave",)}


def test_it_works_without_torch(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    hide = "import runpy, sys; sys.modules.update(torch=None, onnxscript=None, tvm=None); "
    run = "runpy.run_module('tensortap', run_name='__main__')"
    command = [sys.executable, "-c", hide + run, "check", "model.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "MATCH" in done.stdout, done.stderr


def test_a_check_holds_the_weights_of_one_segment_at_a_time(monkeypatch):
    alive, most, opening = weakref.WeakSet(), [0], Session.__init__

    def counted(self, *args, **kwargs):
        opening(self, *args, **kwargs)
        alive.add(self)
        most[0] = max(most[0], len(alive))

    monkeypatch.setattr(Session, "__init__", counted)
    text = " ".join(f"m{i} = MatMul(h{i}, w) h{i + 1} = Sin(m{i})" for i in range(32))
    feed = {"h0": normal(2, 640)}
    model = model_of(f"{text} y = Tanh(h32)", feed, w=normal(640, 640) / 32)
    assert tt.check(model, feed).undisturbed and most == [2]  # the last has no weights, and stays
    program = tt.load(model, feed)
    assert len(alive) > 4 and program.steps
