import json
import os
from pathlib import Path

import pytest
import torch
from compilers.conformance.models import Block, Counter, Net, Structured, line_of, net_inputs
from compilers.onnxruntime.graphs import model_of, normal
from gpu.device import DEVICE, IS_INTERPRETED

import tensortap as tt
from tensortap._core import registry
from tensortap.testing import assert_compiles_correctly


def test_a_healthy_model_matches(backend):
    report = assert_compiles_correctly(Net(), net_inputs(), backend=backend)
    assert (report.verdict, report.undisturbed, report.culprit) == ("match", True, None)
    assert report.coverage.checked == report.coverage.steps > 0
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["schema"] == 1


def test_keyword_inputs_and_nested_outputs_are_compared(backend):
    inputs = {"x": torch.randn(2, 4, device=DEVICE), "shift": torch.randn(4, device=DEVICE)}
    assert tt.check(Structured(), inputs, backend=backend).verdict == "match"


def test_a_planted_fault_is_located(backend, plant):
    with plant.wrong_sine() as options:
        report = tt.check(Net(), net_inputs(), backend=backend, options=options)
    assert report.verdict == "fault", report
    assert report.culprit.lines[0].line == line_of(Block, "torch.sin"), report
    assert report.culprit.module == "block"
    assert "wave = torch.sin(projected)" in str(report)
    assert (report.workaround.scope, report.workaround.verified) == ("operation", True), report


@pytest.mark.parametrize("given", ["PyTorch", "ONNX"])
def test_a_faulty_pass_is_named_and_turned_off(backend, plant, given):
    if not (hasattr(plant, "wrong_pass") and registry.COMPILERS[backend].takes(given)):
        pytest.skip("it has no passes, or does not take such a model")
    feed = {"x": normal(4, 8)}
    graph = model_of("h = Relu(x) s = Sin(h) y = Tanh(s)", feed)
    model, inputs = (graph, feed) if given == "ONNX" else (Net(), net_inputs())
    with plant.wrong_pass() as (options, name):
        report = tt.check(model, inputs, backend=backend, options=options)
    assert (report.culprit.stage, report.culprit.pass_name) == ("graph-pass", name), report
    assert "sin" in [op.lower() for op in report.culprit.ops], report
    assert (report.workaround.scope, report.workaround.verified) == ("pass", True), report
    assert name in report.workaround.text


def crashed(backend):
    with pytest.raises(tt.CompileError, match="out of sines") as caught:
        tt.check(Net(), net_inputs(), backend=backend)
    return caught.value.report


def test_a_planted_crash_is_located(backend, plant):
    with plant.crashing_sine():
        report = crashed(backend)
    assert (report.verdict, report.culprit.call) == ("crash", 0), report
    assert report.culprit.lines[0].line == line_of(Block, "torch.sin"), report
    assert (report.workaround.scope, report.workaround.verified) == ("operation", True), report


def test_calls_may_differ_in_shape(backend):
    calls = tt.Calls(net_inputs(), net_inputs(seed=2), net_inputs(rows=3))
    report = tt.check(Net(), calls, backend=backend)
    assert (report.verdict, report.calls) == ("match", 3), report
    assert 0 <= report.error < 1e-5


def test_the_call_that_goes_wrong_is_named(backend, plant):
    class Wave(torch.nn.Module):
        def forward(self, x):
            return torch.sin(x) + x

    zeros, (x,) = torch.zeros(5, 4, device=DEVICE), net_inputs()
    with plant.wrong_sine() as options:
        calls = tt.Calls(zeros, x, zeros)
        report = tt.check(Wave().eval(), calls, backend=backend, options=options, budget=0)
    assert (report.verdict, report.culprit.call, report.calls) == ("fault", 1, 2), report
    assert "In call 1." in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong_sine", "crashing_sine"])
@pytest.mark.sampled(every=6)
def test_a_reproducer_fails_while_the_fault_is_there_and_only_then(
    backend, plant, fault, tmp_path, monkeypatch
):
    with getattr(plant, fault)() as options:
        if fault == "crashing_sine":
            report = crashed(backend)
        else:
            report = tt.check(Net(), net_inputs(), backend=backend, options=options)
    script, tests = tmp_path / "new" / "repro.py", Path(__file__).parents[2]
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{tests}")
    # Python imports this at start-up, which sets up the device of the tests in other processes.
    (tmp_path / "sitecustomize.py").write_text("import gpu.device\n" * IS_INTERPRETED)
    with pytest.raises(tt.Error, match="does not reproduce"):
        report.save_repro(script)
    assert not script.parent.exists()

    planting = f"from {plant.__name__} import {fault}\n(fault := {fault}()).__enter__()\n"
    (tmp_path / "sitecustomize.py").write_text(planting)
    report.save_repro(script)
    text = script.read_text().lower()
    assert "sin(" in text.replace("sin.default", "sin").replace("sin (", "sin(")
    assert "tanh" not in text and "tensortap" not in text
    assert list(script.parent.iterdir()) == [script]  # its data are small


def test_a_fault_fails_an_assertion_even_without_a_budget(backend, plant):
    with plant.wrong_sine() as options, pytest.raises(AssertionError, match="FAULT"):
        assert_compiles_correctly(Net(), net_inputs(), backend=backend, options=options, budget=0)


def test_a_nan_on_both_sides_is_told_with_its_birthplace(backend):
    class Root(torch.nn.Module):
        def forward(self, x):
            root = torch.sqrt(x)
            return root * 2

    report = tt.check(Root().eval(), -torch.ones(2, 4, device=DEVICE), backend=backend)
    assert report.verdict == "match"
    (warning,) = report.warnings
    assert "NaN in output" in warning and f"py:{line_of(Root, 'torch.sqrt')})" in warning


def test_a_check_leaves_the_state_alone(backend):
    model, x = Counter(), torch.ones(2, 4, device=DEVICE)
    random_state = torch.get_rng_state()
    assert tt.check(model, x, backend=backend).verdict == "match"
    assert not model.total.any()
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_model_that_fails_in_eager_is_an_error_with_its_line(backend):
    with pytest.raises(tt.Error, match=rf"models\.py:{line_of(Net, 'self.embed(x)')}"):
        tt.check(Net(), torch.ones(5, 7, device=DEVICE), backend=backend)


def test_an_unknown_option_is_an_error(backend):
    with pytest.raises(tt.Error, match="speed"):
        tt.check(Net(), net_inputs(), backend=backend, options={"speed": 11})
