"""A provider that compiles. `test_installs.py` runs these where onnxruntime-openvino is."""

import multiprocessing
import runpy
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx.reference
import pytest
from cli.command import in_own_process
from compilers.onnxruntime.graphs import (
    agree,
    exit_status,
    model_of,
    normal,
    planted,
    run_plainly,
    values_of,
)

import tensortap as tt

CASES = Path(__file__).parents[2] / "cases"
OPTIONS = {"providers": [("OpenVINOExecutionProvider", {"precision": "FP32"})]}
FEED = {"x": normal(4, 8)}
# The provider leaves Det to the CPU, and so has a partition on either side of it.
SPLIT = model_of(
    """
    a = Relu(x) b = Sin(a) t = Transpose(b) m = MatMul(b, t) c = Det(m)
    d = Tanh(b) e = Mul(d, c) y = Add(e, b)
    """,
    FEED,
)


def test_each_partition_is_one_step():
    program = tt.load(SPLIT, FEED, options=OPTIONS)
    assert [step.ops[-1] for step in program.steps][1:] == ["Det", "Add"]
    right = onnx.reference.ReferenceEvaluator(SPLIT).run(["m", "a"], FEED)
    assert agree([values_of(program)["m"], program.get_output("a")], right)
    report = tt.check(SPLIT, FEED, options=OPTIONS)
    assert (report.verdict, report.coverage.checked) == ("match", 3), report
    assert "a copy with more outputs" in str(report)


def test_a_model_of_one_partition_is_observed_as_it_is():
    report = tt.check(model_of("a = Sin(x) y = Tanh(a)", FEED), FEED, options=OPTIONS)
    assert (report.verdict, report.coverage.steps, report.undisturbed) == ("match", 1, True)
    assert "more outputs" not in str(report)


def test_a_fault_inside_a_partition_is_narrowed():
    with planted("b", "Sin", "Cos"):
        report = tt.check(SPLIT, FEED, options=OPTIONS)
    assert report.culprit.values == ("b",), report
    assert (report.workaround.scope, report.workaround.verified) == ("operation", True)


@pytest.mark.parametrize(
    ("name", "value"), [("ort_rms_norm_without_keepdims", "v8"), ("tvm_resize_antialias", "v7")]
)
def test_a_live_fault_is_located(name, value, tmp_path):
    """The first reads stray memory, which crashes on some processors."""
    model, feed = runpy.run_path(str(CASES / f"{name}.py"))["build"]()
    right = onnx.reference.ReferenceEvaluator(model).run(None, feed)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        plain = pool.submit(run_plainly, model, feed, **OPTIONS)
    if not plain.exception() and np.allclose(plain.result(), right, atol=1e-4):
        pytest.skip("this release does not have the bug")
    option, script = f"providers={OPTIONS['providers']}", tmp_path / "repro.py"
    words = CASES / f"{name}.py:build", "--option", option, "--repro", script, "--json"
    report = in_own_process("check", *words).json
    assert value in report["culprit"]["values"] and report["workaround"]["verified"], report
    assert exit_status(script) == 1
