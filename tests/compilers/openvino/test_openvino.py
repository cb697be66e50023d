import ctypes
import functools
import gc
import multiprocessing
import runpy
import signal
import sys
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

import huggingface_hub
import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import openvino
import pytest
import torch
import transformers
from cli.command import in_own_process, tensortap
from compilers.conformance.plant_openvino import before_compiling, follow_with, of_type
from compilers.onnxruntime.graphs import agree, exit_status, model_of, normal, values_of
from compilers.openvino.plainly import HINT, IN_FLOAT32, run_in_openvino
from openvino import opset13

import tensortap as tt

CASES = Path(__file__).parents[2] / "cases"
FEED = {"x": normal(16, 64)}
WEIGHTS = {name: normal(64, 64, seed=seed) / 8 for seed, name in enumerate("uvw")}
LAYERS = """
    a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) d = Softmax(c) e = Sin(d) f = MatMul(e, w)
    y = Add(f, b)
"""


def check(model, feed=FEED, **keywords):
    return tt.check(model, feed, backend="openvino", **keywords)


def layers():
    return model_of(LAYERS, FEED, **WEIGHTS)


def test_an_operation_that_is_only_fused_with_the_culprit_is_not_named_first():
    def model(x):
        h = x.sin()
        return h.tanh()

    def is_fused(model):
        readers = (x for op in of_type(model, "Sin") for x in op.output(0).get_target_inputs())
        return all(reader.get_node().get_type_name() != "Result" for reader in readers)

    with wrong_sine(is_fused):
        report = check(model, torch.randn(8, 16))
    assert report.culprit.ops == ("Sin", "Tanh"), report
    assert report.culprit.lines[0].line == model.__code__.co_firstlineno + 1, report


def wrong_sine(where):
    """Only in the models that `where` chooses."""

    def tamper(model):
        for op in of_type(model, "Sin") if where(model) else ():
            follow_with(op.output(0), lambda x: opset13.multiply(x, np.float32(1.5)))

    return before_compiling(tamper)


@pytest.mark.parametrize(
    ("name", "value"), [("ort_rms_norm_without_keepdims", "v8"), ("tvm_resize_antialias", "v7")]
)
def test_a_live_fault_is_located(name, value, tmp_path):
    model, feed = runpy.run_path(str(CASES / f"{name}.py"))["build"]()
    # For the first, OpenVINO writes past a buffer, so all runs are in other processes.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        plain = pool.submit(run_in_openvino, model, feed)
    if isinstance(plain.exception(), BrokenProcessPool):
        pytest.skip("this release crashes in place of returning wrong numbers")
    if agree(plain.result(), onnx.reference.ReferenceEvaluator(model).run(None, feed)):
        pytest.skip("this release does not have the bug")
    words = ["--backend", "openvino", "--option", f"config={IN_FLOAT32}", "--json"]
    words += ["--repro", tmp_path / "r.py"]
    report = in_own_process("check", f"{CASES / name}.py:build", *words).json
    values, workaround = report["culprit"]["values"], report["workaround"]
    # OpenVINO 2026.0 fuses the norm only with its scale, which makes six nodes.
    most = 6 if openvino.__version__.startswith("2026.0") else 5
    assert value in values and len(values) <= most, report
    assert (workaround["scope"], workaround["verified"]) == ("operation", True), report
    assert exit_status(tmp_path / "r.py") == 1


def test_a_signal_can_be_handled_after_a_workaround_has_made_cores_of_its_own():
    with wrong_sine(lambda _: True):
        assert check(layers()).workaround.verified
    gc.collect()
    received = []
    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(1))
    signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert received == [1]


@pytest.mark.skipif(sys.platform != "linux", reason="only there does a core set a signal stack")
def test_the_signal_stack_of_a_core_that_is_collected_during_a_check_is_not_left_in_force():
    def stack():
        ctypes.CDLL(None).sigaltstack(None, record := (ctypes.c_size_t * 3)())
        return record[0]

    cores = [openvino.Core()]
    cores[0].get_property("CPU", HINT)
    freed = stack()
    with before_compiling(lambda _: cores.clear()):
        assert check(layers()).verdict == "match"
    assert not cores and not (freed and stack() == freed)


def test_the_report_says_that_outputs_were_added():
    report = check(layers())
    assert (report.verdict, report.coverage.steps > 1) == ("match", True), report
    assert "a copy with more outputs" in str(report)
    assert ("changed no bit" in str(report)) == report.undisturbed


def test_a_fault_that_more_outputs_hide_is_found_by_parts():
    with wrong_sine(lambda model: len(model.outputs) == 1):
        report = check(layers())
    assert (report.verdict, report.undisturbed) == ("fault", False), report
    assert report.culprit.values == ("e",) and report.workaround.verified, report
    assert "judged as one step" in str(report)


def test_a_fault_of_the_copy_alone_is_not_the_programs():
    with wrong_sine(lambda model: len(model.outputs) > 1):
        report = check(layers())
        assert (report.verdict, report.undisturbed) == ("match", False), report
        with pytest.warns(UserWarning, match="more outputs. Its results differ from the real"):
            tt.load(layers(), FEED, backend="openvino")


def test_a_copy_that_does_not_compile_leaves_one_step():
    with before_compiling(lambda model: len(model.outputs) > 1 and 1 / 0):
        report = check(layers())
    assert (report.verdict, report.coverage.steps) == ("match", 1), report
    assert "No step was seen" in report.warnings[0]


HAS_BFLOAT16 = openvino.Core().get_property("CPU", HINT) == openvino.Type.bf16
IN_BFLOAT16 = {"config": {HINT: "bf16"}}
on_bfloat16 = pytest.mark.skipif(not HAS_BFLOAT16, reason="no bfloat16 instructions")
in_each_precision = pytest.mark.parametrize(
    "options", [{}, pytest.param(IN_BFLOAT16, marks=on_bfloat16)], ids=["float32", "bfloat16"]
)


@pytest.fixture(params=["imitated", pytest.param("real", marks=on_bfloat16)])
def check_in_bfloat16(request, monkeypatch):
    """The imitation rounds every weight and every value that is not an output."""

    def rounded(x):
        return opset13.convert(opset13.convert(x, openvino.Type.bf16), openvino.Type.f32)

    def tamper(model):
        outputs = {name for port in model.outputs for name in port.get_names()}
        for op in model.get_ordered_ops():
            is_float = op.get_output_element_type(0) == openvino.Type.f32
            is_inner = op.get_type_name() not in ("Parameter", "Result")
            if is_float and is_inner and not outputs & op.output(0).get_names():
                follow_with(op.output(0), rounded)

    if request.param == "real":
        yield functools.partial(check, options=IN_BFLOAT16)
        return
    monkeypatch.setattr(openvino.CompiledModel, "get_property", lambda *_: openvino.Type.bf16)
    with before_compiling(tamper):
        yield check


def test_a_lower_default_precision_is_benign_and_named(check_in_bfloat16):
    report = check_in_bfloat16(layers())
    assert report.verdict == "benign" and report.error > 1e-3, report
    assert HINT in str(report) and "in bfloat16" in str(report)
    assert not report.warnings


def test_the_steps_count_though_the_copy_rounds_at_other_places(check_in_bfloat16):
    model = model_of(
        "a = MatMul(x, u) b = Sin(a) c = MatMul(b, v) d = Cos(c) y = MatMul(d, w)", FEED, **WEIGHTS
    )
    report = check_in_bfloat16(model)
    assert (report.verdict, report.coverage.steps > 1) == ("benign", True), report


def test_a_fault_is_still_found_at_the_lower_precision(check_in_bfloat16):
    model = model_of("a = MatMul(x, u) e = Sin(a) y = MatMul(e, w)", FEED, **WEIGHTS)
    with wrong_sine(lambda model: True):
        assert check_in_bfloat16(model).culprit.values == ("e",)
    with wrong_sine(lambda model: len(model.outputs) == 1):
        assert check_in_bfloat16(model).culprit.values == ("e",)
    with wrong_sine(lambda model: len(model.outputs) > 1):
        report = check_in_bfloat16(model)
    assert report.verdict == "benign" and "judged as one step" in str(report), report
    assert "MatMul" not in str(report)


@pytest.mark.parametrize("last", ["y = Pow(d, two)", "r = Pow(d, two) y = MatMul(r, w)"])
def test_noise_gets_past_the_square_of_a_negative_number(check_in_bfloat16, last):
    body = f"a = MatMul(x, u) big = Add(a, shift) t = Abs(big) d = Sub(t, shift) {last}"
    model = model_of(body, FEED, shift=100.0, two=2.0, **WEIGHTS)
    with before_compiling(lambda model: len(model.outputs) > 1 and 1 / 0):
        report = check_in_bfloat16(model, budget=0)
    assert report.verdict in ("match", "benign"), report


def test_noise_does_not_clear_a_program_that_errs_far_more_than_its_copy(check_in_bfloat16):
    body = (
        "z = Mul(x, zero) a = Add(z, big) b = Sub(a, big) c = MatMul(x, u) e = Sin(c) y = Add(e, b)"
    )
    model = model_of(body, FEED, zero=0.0, big=100.1, **WEIGHTS)
    with wrong_sine(lambda model: len(model.outputs) == 1):
        report = check_in_bfloat16(model, budget=0)
    assert report.verdict == "inconclusive" and "in float32" in report.warnings[0], report


def test_noise_in_a_mask_does_not_excuse_a_fault(check_in_bfloat16):
    feed = {**FEED, "kept": np.tile(np.float32([1, 1, 1, 0]), (16, 16))}
    body = """
        dropped = Sub(one, kept) mask = Mul(dropped, lowest) a = MatMul(x, u) b = Add(a, mask)
        p = Softmax(b) y = Sin(p)
    """
    model = model_of(body, feed, one=1.0, lowest=-1e30, **WEIGHTS)
    with before_compiling(lambda model: len(model.outputs) > 1 and 1 / 0):
        assert check_in_bfloat16(model, feed, budget=0).cause == "rounding"
        with wrong_sine(lambda model: True):
            assert check_in_bfloat16(model, feed, budget=0).verdict == "fault"


def test_float64_is_computed_in_float32_which_is_benign():
    feed = {"x": normal(8, 8, dtype=np.float64)}
    report = check(model_of("a = MatMul(x, x) y = Sin(a)", feed), feed)
    assert report.verdict == "benign" and "in float32" in str(report), report


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.int64, np.bool_])
def test_values_keep_their_dtype(dtype):
    feed = {"x": normal(2, 3).astype(dtype)}
    values = values_of(tt.load(model_of("y = Transpose(x)", feed), feed, backend="openvino"))
    assert values["y"].dtype == dtype and np.array_equal(values["y"], feed["x"].T)


def test_an_unknown_operator_is_a_crash_at_its_node():
    with pytest.raises(tt.CompileError) as caught:
        check(
            model_of("a = Sin(x) b = Det(a) y = Abs(b)", {"x": normal(3, 3)}), {"x": normal(3, 3)}
        )
    culprit = caught.value.report.culprit
    assert (culprit.stage, culprit.values) == ("conversion", ("b",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "TPU"}, "'TPU'.*The devices here are: CPU"),
        ({"config": {"SPEED": "11"}}, "SPEED"),
        ({"config": "f32"}, "must be a mapping"),
    ],
)
def test_bad_options_are_not_a_crash_of_the_model(options, message):
    with pytest.raises(tt.Error, match=message) as caught:
        check(layers(), options=options)
    assert not isinstance(caught.value, tt.CompileError)


def test_trace_and_get_say_whose_values_they_show(tmp_path):
    onnx.save(layers(), path := tmp_path / "layers.onnx")
    for words in (["trace", path], ["get", path, "d"]):
        assert "a copy with more outputs" in tensortap(*words, "--backend", "openvino").out


@pytest.mark.slow
def test_a_native_crash_is_located(tmp_path, monkeypatch):
    onnx.save(layers(), tmp_path / "layers.onnx")
    (tmp_path / "crash.py").write_text(
        "import os, openvino\n"
        "def tampered(core, model, *args, original=openvino.Core.compile_model):\n"
        "    if any(op.get_type_name() == 'Sin' for op in model.get_ops()):\n"
        "        os.abort()\n"
        "    return original(core, model, *args)\n"
        "openvino.Core.compile_model = tampered\n"
        "def build():\n"
        "    return 'layers.onnx', None\n"
    )
    monkeypatch.chdir(tmp_path)
    report = in_own_process("check", "crash.py:build", "--backend", "openvino", "--json").json
    assert (report["verdict"], report["culprit"]["values"]) == ("crash", ["e"]), report


@pytest.mark.slow
@in_each_precision
def test_minilm_is_cleared(options):
    tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(["A debugger that lies", "is bad"], padding=True, return_tensors="np")
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    report = check(path, tokens, options=options)
    assert report.verdict in ("match", "benign"), report
    assert report.coverage.checked == report.coverage.steps > 1 and not report.warnings, report


@pytest.mark.slow
@in_each_precision
def test_resnet_50_from_pytorch_is_cleared(options):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    report = check(model.eval(), image, options=options)
    assert report.verdict in ("match", "benign") and not report.warnings, report


def test_a_setting_is_verified_though_ties_between_levels_remain():
    feed = {"x": np.abs(normal(32, 256))}
    weights = {
        x: np.random.default_rng(len(x)).integers(-127, 127, (256, 256), np.int8)
        for x in ("u", "vv")
    }
    model = model_of(
        """
        q = QuantizeLinear(x, fine, zero) a = DequantizeLinear(q, fine, zero)
        du = DequantizeLinear(u, tiny) p = MatMul(a, du)
        r = QuantizeLinear(p, fine, middle) b = DequantizeLinear(r, fine, middle)
        dv = DequantizeLinear(vv, tiny) y = MatMul(b, dv)
        """,
        feed,
        opset=19,
        **{"fine": 0.01, "tiny": 0.0005, "zero": np.uint8(0), "middle": np.uint8(128), **weights},
    )
    right = onnx.reference.ReferenceEvaluator(model).run(None, feed)
    if agree(run_in_openvino(model, feed), right, 0.01):
        pytest.skip("8-bit products do not saturate on this processor")
    report = check(model, feed)
    assert report.workaround.text == "config={'LP_TRANSFORMS_MODE': 'NO'}", report
