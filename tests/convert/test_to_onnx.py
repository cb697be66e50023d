"""PyTorch models: whichever stage is at fault, the answer is a line of Python."""

import functools

import numpy as np
import onnxruntime
import pytest
import torch
from compilers.conformance.models import Block, Net, line_of, net_inputs
from compilers.onnxruntime.graphs import (
    agree,
    exit_status,
    planted,
    printed_workaround,
    run_plainly,
)
from onnxscript import opset18 as op

import tensortap as tt

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


class Scorer(torch.nn.Module):
    def forward(self, x):
        rectified = torch.relu(x)
        guarded = rectified + 1e-9
        return torch.log(guarded)


class Activations(torch.nn.Module):
    def forward(self, x):
        wide = x * 3
        soft = torch.nn.functional.silu(wide)
        return torch.cos(soft) + x


def exported_results(model, inputs, **keywords):
    program = torch.onnx.export(model, inputs, dynamo=True, verbose=False, **keywords)
    names = [value.name for value in program.model_proto.graph.input]
    return run_plainly(program.model_proto, dict(zip(names, map(np.array, inputs), strict=True)))


def mistranslate(monkeypatch, operator):
    def wrongly(x):
        return op.Tanh(x)

    export = functools.partial(torch.onnx.export, custom_translation_table={operator: wrongly})
    monkeypatch.setattr(torch.onnx, "export", export)


def test_a_pt2_file_with_a_dynamic_batch(tmp_path):
    path, shapes = tmp_path / "net.pt2", [{0: torch.export.Dim("batch")}]
    torch.export.save(torch.export.export(Net(), net_inputs(), dynamic_shapes=shapes), path)
    report = tt.check(path, net_inputs(rows=3), backend="onnxruntime")
    assert (report.verdict, report.undisturbed) == ("match", True), report
    program, more = tt.load(path, net_inputs(), backend="onnxruntime"), net_inputs(rows=9)
    np.testing.assert_allclose(program.run(more), Net()(*more).detach(), atol=1e-5)


def test_a_kernel_fault_is_traced_to_its_line():
    with planted("sin", "Sin", "Cos"):
        report = tt.check(Net(), net_inputs(), backend="onnxruntime")
    assert (report.culprit.stage, report.culprit.module) == ("codegen", "block"), report
    assert report.culprit.lines[0].line == line_of(Block, "torch.sin")
    assert report.workaround.scope == "operation"


def test_the_exporters_optimizer_is_named_and_turned_off():
    model = Scorer().eval()
    report = tt.check(model, X, backend="onnxruntime")
    if report.verdict != "fault" and agree(exported_results(model, (X,)), [model(X).numpy()]):
        pytest.skip("this exporter does not have the bug")
    culprit = report.culprit
    assert (culprit.stage, culprit.pass_name) == ("graph-pass", "onnxscript.optimizer"), report
    assert line_of(Scorer, "1e-9") in [line.line for line in culprit.lines[:2]]
    keywords = printed_workaround(report).removeprefix("torch.onnx.export(..., ")
    assert agree(exported_results(model, (X,), **eval(f"dict({keywords}")), [model(X).numpy()])


@pytest.mark.slow
def test_a_fault_in_the_exporters_own_rewriting_gets_a_reproducer(tmp_path):
    def size(x):
        return torch.abs(x * 2)

    module = type("Size", (torch.nn.Module,), {"forward": staticmethod(size)})().eval()
    if exported_results(module, (X.half(),))[0].dtype == np.float16:
        pytest.skip("this exporter keeps the dtype")
    report = tt.check(size, X.half(), backend="onnxruntime")
    assert (report.culprit.stage, report.culprit.ops) == ("conversion", ("abs",)), report
    assert report.workaround.scope == "operation"
    report.save_repro(tmp_path / "repro.py")
    assert "aten.mul" not in (tmp_path / "repro.py").read_text()


def test_a_mistranslated_operator_is_decomposed(monkeypatch):
    mistranslate(monkeypatch, torch.ops.aten.silu.default)
    model = Activations().eval()
    report = tt.check(model, X, backend="onnxruntime")
    assert (report.culprit.stage, report.culprit.ops) == ("conversion", ("silu",)), report
    assert report.culprit.lines[0].line == line_of(Activations, "silu")
    names = {"torch": torch, "model": model, "args": (X,), "kwargs": {}}
    exec(printed_workaround(report), names)
    assert agree(exported_results(names["program"], (X,)), [model(X).numpy()])


@pytest.mark.slow
def test_a_mistranslated_operator_is_left_to_pytorch(monkeypatch):
    mistranslate(monkeypatch, torch.ops.aten.cos.default)
    monkeypatch.setattr(torch._decomp, "get_decompositions", lambda operators: {})
    model = Activations().eval()
    report = tt.check(model, X, backend="onnxruntime")
    names = {"torch": torch, "model": model, "args": (X,), "kwargs": {}}
    exec(printed_workaround(report), names)
    torch.testing.assert_close(names["hybrid"](X), model(X))

    runs, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: runs.append(a) or run(*a))
    torch.testing.assert_close(names["hybrid"](-X), model(-X))
    assert len(runs) == 2  # the parts before and after the cosine


@pytest.mark.slow
def test_a_reproducer_exits_0_once_the_exporter_is_fixed(tmp_path, monkeypatch):
    model = Scorer().eval()
    if agree(exported_results(model, (X,)), [model(X).numpy()]):
        pytest.skip("this exporter does not have the bug")
    report = tt.check(model, X, backend="onnxruntime")
    script = tmp_path / "repro.py"
    report.save_repro(script)
    assert "aten.add" in script.read_text() and "relu(" not in script.read_text()
    monkeypatch.setattr(torch.onnx, "export", functools.partial(torch.onnx.export, optimize=False))
    assert exit_status(script) == 0


def test_a_model_that_cannot_be_exported_is_an_error_with_its_line():
    def branching(x):
        return x + 1 if x.sum() > 0 else x - 1

    with pytest.raises(tt.Error, match=rf"(?s)cannot be exported.*:{line_of(branching, 'sum')}"):
        tt.check(branching, X, backend="onnxruntime")
    assert not torch.nn.modules.module._global_buffer_registration_hooks
