"""The runtime and the exporter as people configure them."""

import numpy as np
import onnx.reference
import onnxruntime
import pytest
import torch
from compilers.conformance.models import Net, line_of, net_inputs
from compilers.conformance.plant_onnxruntime import wrong_sine
from compilers.onnxruntime.graphs import exit_status, model_of, run_plainly

import tensortap as tt

ROWS = {"dynamic_shapes": {"x": {0: "rows"}}}


def check(model, inputs, **options):
    return tt.check(model, inputs, backend="onnxruntime", options=options)


FORMS = {
    "QDQ": """
        a = DequantizeLinear(q, one, zero) b = DequantizeLinear(w, small, signed_zero)
        p = MatMul(a, b) r = QuantizeLinear(p, large, zero) y = DequantizeLinear(r, large, zero)
    """,
    "integer": "p = MatMulInteger(q, w, zero, signed_zero) y = Cast<to=1>(p)",
}


@pytest.fixture(params=FORMS)
def saturating(request):
    feed = {"x": np.full((4, 64), 250, np.float32)}
    model = model_of(
        f"q = QuantizeLinear(x, one, zero) {FORMS[request.param]}",
        feed,
        opset=19,
        one=1.0,
        small=0.01,
        large=100.0,
        zero=np.uint8(0),
        w=np.full((64, 16), 120, np.int8),
        signed_zero=np.int8(0),
    )
    if np.array_equal(
        run_plainly(model, feed), onnx.reference.ReferenceEvaluator(model).run(None, feed)
    ):
        pytest.skip("8-bit products do not saturate on this processor")
    return model, feed


def test_saturating_products_are_named_and_cured_by_one_line(saturating):
    report = check(*saturating)
    assert (report.verdict, report.culprit.stage) == ("fault", "codegen"), report
    assert "p" in report.culprit.values and "saturate" in str(report)
    assert report.workaround.text == (
        'options.add_session_config_entry("session.x64quantprecision", "1")'
    )
    assert check(*saturating, session_config={"session.x64quantprecision": True}).verdict == "match"


def test_the_session_config_is_in_every_session_and_in_the_reproducer(saturating, tmp_path):
    report = check(*saturating, session_config={"session.set_denormal_as_zero": "0"})
    report.save_repro(script := tmp_path / "repro.py")
    assert '("session.set_denormal_as_zero", "0")' in script.read_text()
    assert exit_status(script) == 1


@pytest.fixture
def exports(monkeypatch):
    made, export = [], torch.onnx.export
    monkeypatch.setattr(
        torch.onnx, "export", lambda *a, **k: made.append(export(*a, **k)) or made[-1]
    )
    return made


@pytest.mark.parametrize("shapes", [ROWS["dynamic_shapes"], True])
def test_one_dynamic_export_serves_all_calls(exports, shapes):
    calls = tt.Calls(net_inputs(), net_inputs(rows=9), net_inputs(rows=1))
    report = check(Net(), calls, dynamic_shapes=shapes, opset_version=21)
    assert (report.verdict, report.calls) == ("match", 3), report
    (program,) = exports
    assert program.model.opset_imports[""] == 21


def test_a_fault_is_located_in_a_dynamic_export():
    with wrong_sine():
        report = check(Net(), net_inputs(), **ROWS)
    assert "torch.sin" in str(report) and report.workaround.scope == "operation", report


def test_a_fault_at_another_size_than_the_examples_is_found(monkeypatch):
    class Mean(torch.nn.Module):
        def forward(self, x):
            return torch.tanh(x).mean(0)

    session = onnxruntime.InferenceSession.run
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run",
        lambda self, names, feed: session(
            self, names, {k: x[:5] if k == "x" else x for k, x in feed.items()}
        ),
    )
    report = check(Mean().eval(), tt.Calls(net_inputs(), net_inputs(rows=9)), **ROWS)
    assert (report.verdict, report.culprit.call) == ("fault", 1), report
    assert report.culprit.lines[0].line == line_of(Mean, "tanh")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_shapes": {"y": {0: "rows"}}}, "with these dynamic_shapes"),
        ({"opset_version": "new"}, "whole number"),
        ({"opset_version": 3}, "opset 3"),
        ({"session_config": "on"}, "must be a mapping"),
    ],
)
def test_bad_options_are_not_a_crash_of_the_model(options, message):
    with pytest.raises(tt.Error, match=message) as caught:
        check(Net(), net_inputs(), **options)
    assert not isinstance(caught.value, tt.CompileError)
