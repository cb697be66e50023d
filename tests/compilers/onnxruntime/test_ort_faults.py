"""Live bugs of ONNX Runtime and planted ones: blame, workarounds and reproducers."""

import numpy as np
import onnxruntime
import pytest
from compilers.onnxruntime.graphs import (
    agree,
    exit_status,
    model_of,
    normal,
    planted,
    printed_workaround,
    run_plainly,
    skip_unless_it_runs,
)

import tensortap as tt

X = normal(8, 8)
IMAGE = normal(1, 8, 8, 8)
WAVE = model_of("p = MatMul(x, w) s = Sin(p) a = Add(s, x) y = Tanh(a)", {"x": X}, w=X / 3)
RIGHT_WAVE = [np.tanh(np.sin(X @ X / 3) + X)]

# The optimizer at fault, the nodes from `h` to `o`, the input and the constants.
LIVE_BUGS = {
    "MatmulTransposeFusion": ("t = Transpose<perm = [1, 0]>(h) o = MatMul(t, v)", X, {"v": X[0]}),
    "SkipLayerNormFusion": (
        "a = Add(h, skip) o = LayerNormalization<axis = 1>(a, gain, gain)",
        IMAGE[0],
        {"skip": IMAGE[0].T, "gain": X[0]},
    ),
    "NchwcTransformer": (
        "c = Conv(h, w) o = Resize<mode = 'linear', axes = [0, 1, 3, 2]>(c, , scales)",
        IMAGE,
        {"w": normal(8, 8, 3, 3), "scales": [1.0, 1.0, 2.0, 3.0]},
    ),
    "ReluQuantRewrite": (
        "r = Relu(h) q = QuantizeLinear(r, scale, zero) o = DequantizeLinear(q, scale, zero)",
        X,
        {"scale": -0.05, "zero": np.uint8(0)},
    ),
}


def live_bug(optimizer):
    body, x, constants = LIVE_BUGS[optimizer]
    feed = {"x": x}
    model = model_of(f"h = Sin(x) {body} y = Tanh(o)".replace("'", '"'), feed, **constants)
    skip_unless_it_runs(model, feed, optimized=False)
    right = run_plainly(model, feed, optimized=False)
    if agree(run_plainly(model, feed), right):
        pytest.skip("this runtime does not have the bug")
    return model, feed, right


@pytest.mark.parametrize("optimizer", LIVE_BUGS)
def test_a_faulty_optimizer_is_named_and_turned_off(optimizer):
    model, feed, right = live_bug(optimizer)
    report = tt.check(model, feed)
    assert (report.verdict, report.undisturbed) == ("fault", True), report
    assert (report.culprit.stage, report.culprit.pass_name) == ("graph-pass", optimizer)
    assert len(report.culprit.values) == 2 and not {"h", "y"} & {*report.culprit.values}
    assert report.workaround.scope == "pass"
    keywords = eval(f"dict({printed_workaround(report)})")
    assert agree(run_plainly(model, feed, **keywords), right)
    assert tt.check(model, feed, options=keywords).verdict == "match"


def test_a_lower_level_is_the_last_resort(monkeypatch):
    model, feed, right = live_bug("MatmulTransposeFusion")
    # As for an optimizer of a newer runtime, on nodes that onnx.reference cannot run.
    monkeypatch.setattr(
        "tensortap._compilers.onnxruntime.compiler.OPTIMIZERS", ("ConstantFolding",)
    )
    monkeypatch.delattr("onnx.reference.ReferenceEvaluator")
    report = tt.check(model, feed)
    assert (report.culprit.stage, report.culprit.pass_name) == ("graph-pass", None)
    assert report.workaround.scope == "backend"
    options = onnxruntime.SessionOptions()
    exec(printed_workaround(report), {"onnxruntime": onnxruntime, "options": options})
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert agree(session.run(None, feed), right)


def test_a_faulty_kernel_is_left_to_the_reference(capfd):
    with planted("s", "Sin", "Cos"):
        report = tt.check(WAVE, X)
        assert (report.culprit.stage, report.culprit.values) == ("codegen", ("s",)), report
        assert report.workaround.scope == "operation"
        names = {"model": WAVE}
        exec(printed_workaround(report), names)
        assert agree(names["run"]({"x": X}), RIGHT_WAVE)
        assert agree(names["run"]({"x": X[:, ::-1] * 0}), [X * 0])
    assert not capfd.readouterr().err


def test_faulty_automatic_padding_is_spelled_out():
    feed = {"x": IMAGE[:, :3]}
    pool = "y = AveragePool<kernel_shape = [2, 2], dilations = [2, 2], {}>(x)"
    model = model_of(pool.format('auto_pad = "SAME_UPPER"'), feed, 19)
    right = run_plainly(model_of(pool.format("pads = [1, 1, 1, 1]"), feed, 19), feed)
    if agree(run_plainly(model, feed), right):
        pytest.skip("this runtime does not have the bug")
    report = tt.check(model, feed)
    assert (report.culprit.stage, report.workaround.scope) == ("codegen", "operation"), report
    exec(printed_workaround(report), {"model": model})
    assert agree(run_plainly(model, feed), right)


def test_a_fault_in_a_folded_constant_is_located():
    model = model_of("k = Sin(w) y = Add(x, k)", {"x": X}, outputs=["y", "k"], w=X.T)
    with planted("k", "Sin", "Cos"):
        assert tt.check(model, X).culprit.values == ("k",)


def test_a_fault_that_the_results_do_not_show_is_a_warning():
    model = model_of("s = Sin(x) y = Greater(s, low)", {"x": X}, low=-2.0)
    with planted("s", "Sin", "Cos"):
        report = tt.check(model, X)
    assert report.verdict == "match" and "Sin is wrong" in report.warnings[0]


def test_a_reproducer_exits_0_once_the_fault_is_gone(tmp_path, monkeypatch, capsys):
    model, feed, _ = live_bug("SkipLayerNormFusion")
    script = tmp_path / "repro.py"
    tt.check(model, feed).save_repro(script)
    text = script.read_text()
    assert "LayerNormalization" in text and onnxruntime.__version__ in text
    assert not any(word in text for word in ("tensortap", "Sin", "Tanh"))
    assert exit_status(script) == 1 and "MISMATCH" in capsys.readouterr().out

    session = onnxruntime.InferenceSession
    fixed = {"disabled_optimizers": ["SkipLayerNormFusion"]}
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: session(*a, **k, **fixed))
    assert exit_status(script) == 0 and "MISMATCH" not in capsys.readouterr().out


def test_no_reproducer_is_written_for_a_fault_that_a_fresh_process_lacks(tmp_path):
    with planted("s", "Sin", "Cos"), pytest.raises(tt.Error, match="does not reproduce"):
        tt.check(WAVE, X).save_repro(tmp_path / "repro.py")
    assert not list(tmp_path.iterdir())
