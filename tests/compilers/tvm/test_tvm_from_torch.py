"""A PyTorch model on TVM. What all back ends share is in the conformance suite."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tvm
from compilers.conformance.models import Counter, Net, net_inputs
from compilers.tvm.modules import wrong_sine_everywhere
from tvm import relax
from tvm.relax.frontend.torch.exported_program_translator import ExportedProgramImporter

import tensortap as tt
from tensortap._core import lines

X = torch.linspace(-2, 2, 12).reshape(3, 4)


def mistranslate(monkeypatch, name, wrong):
    """Make the importer apply the Relax operator `wrong` for the ATen operator `name`."""
    create = ExportedProgramImporter.create_convert_map

    def tampered(importer):
        return create(importer) | {name: importer._unary_op(wrong)}

    monkeypatch.setattr(ExportedProgramImporter, "create_convert_map", tampered)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x * 2) + 1


def bend(x):
    return torch.nn.functional.elu(x)


def wave(x):
    return torch.sin(x)


def test_a_pt2_file_with_an_open_dimension(tmp_path):
    shapes = ({0: torch.export.Dim("rows")},)
    torch.export.save(
        torch.export.export(Net(), net_inputs(), dynamic_shapes=shapes), tmp_path / "net.pt2"
    )
    options = {"pipeline": "fusing"}
    report = tt.check(tmp_path / "net.pt2", net_inputs(rows=3), backend="tvm", options=options)
    assert (report.verdict, report.undisturbed, report.unchecked) == ("match", True, ())
    program = tt.load(tmp_path / "net.pt2", net_inputs(), backend="tvm", options=options)
    inputs = net_inputs(rows=9)
    np.testing.assert_allclose(program.run(inputs), Net()(*inputs).detach(), atol=1e-5)
    assert len(program.steps) < len(tt.load(Net(), net_inputs(), backend="tvm").steps)


def test_plain_arguments_and_results_and_new_shapes():
    def function(x, times, unused):
        return {"scaled": x * times, "times": times, "nothing": None}

    program = tt.load(function, (X, 2, None), backend="tvm")
    for x, times in [(X, 2), (X, 3), (X[:1], 2)]:
        result = program.run((x, times, None))
        np.testing.assert_array_equal(result.pop("scaled"), x * times)
        assert result == {"times": times, "nothing": None}


def test_cond_and_bfloat16():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) * 2

    report = tt.check(function, X.bfloat16() + 1, backend="tvm")
    assert (report.verdict, report.undisturbed, report.unchecked) == ("match", True, ())


def test_state_that_tvm_drops_is_said_to_be_unchecked():
    (warning,) = tt.check(Counter(), torch.ones(2, 4), backend="tvm").warnings
    assert warning.startswith("Not compared: the model changes total")


@pytest.mark.parametrize(
    ("function", "operator", "remedy"),
    [(bend, "elu.default", "decomposition_table"), (wave, "sin.default", "in_eager")],
)
def test_a_fault_of_the_importer_is_located_and_avoided(function, operator, remedy, monkeypatch):
    mistranslate(monkeypatch, operator, relax.op.tanh)
    model = Calling(function)
    report = tt.check(model, X, backend="tvm", options={"pipeline": "fusing"})
    assert (report.culprit.stage, report.culprit.ops) == ("conversion", (operator[:3],))
    assert f"{operator[:3]}(x)" in lines.source_text(report.culprit.lines[0])
    assert report.workaround.scope == "operation" and remedy in report.workaround.text
    pasted = {"program": torch.export.export(model, (X,))}
    exec(report.workaround.text, pasted)
    vm = relax.VirtualMachine(tvm.compile(pasted["mod"], "llvm"), tvm.cpu())
    (cured,) = vm["main"](tvm.runtime.tensor(X.numpy()))
    np.testing.assert_allclose(cured.numpy(), model(X), atol=1e-5)


def test_one_workaround_cures_several_operators(monkeypatch):
    mistranslate(monkeypatch, "sin.default", relax.op.tanh)
    mistranslate(monkeypatch, "elu.default", relax.op.tanh)
    report = tt.check(lambda x: bend(wave(x)), X, backend="tvm")
    assert report.culprit.ops == ("sin",) and "elu is wrong" in report.warnings[0]
    assert "[torch.ops.aten.sin.default, torch.ops.aten.elu.default]" in report.workaround.text


def test_a_workaround_keeps_an_open_dimension_open(monkeypatch):
    mistranslate(monkeypatch, "sin.default", relax.op.tanh)
    shapes = ({0: torch.export.Dim("rows")},)
    pasted = {"program": torch.export.export(Calling(wave), (X,), dynamic_shapes=shapes)}
    exec(tt.check(pasted["program"], X, backend="tvm").workaround.text, pasted)
    vm = relax.VirtualMachine(tvm.compile(pasted["mod"], "llvm"), tvm.cpu())
    (cured,) = vm["main"](tvm.runtime.tensor(X[:2].numpy()))
    np.testing.assert_allclose(cured.numpy(), Calling(wave)(X[:2]), atol=1e-5)


def test_the_target_of_a_copy_keeps_its_own_value():
    def function(x):
        y = x * 2
        y[1:] = x[:2]
        return y

    report = tt.check(function, X, backend="tvm")
    assert (report.verdict, report.warnings) == ("match", ())


def test_threads_that_check_at_once_get_their_own_answers(monkeypatch):
    mistranslate(monkeypatch, "sin.default", relax.op.tanh)
    with ThreadPoolExecutor() as pool:
        reports = pool.map(
            lambda function: tt.check(Calling(function), X, backend="tvm", budget=0),
            [wave, bend, wave],
        )
    assert [report.verdict for report in reports] == ["fault", "match", "fault"]


def test_an_operator_that_tvm_lacks_is_named_with_its_line():
    def function(x):
        return torch.lgamma(x + 3)

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(tt.Error, match=rf"(?s)cannot import the model at \w+\.py:{line}.*lgamma"):
        tt.load(function, X, backend="tvm")


@pytest.mark.slow
def test_a_reproducer_fails_only_while_the_fault_is_there(tmp_path):
    with wrong_sine_everywhere(tmp_path):
        tt.check(Net(), net_inputs(), backend="tvm").save_repro(tmp_path / "repro.py")
    assert (tmp_path / "repro.py").read_text().count("torch.ops.aten.") == 1
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == 0
