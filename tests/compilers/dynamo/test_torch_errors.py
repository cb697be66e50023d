import subprocess
import sys

import pytest
import torch
from compilers.conformance.models import Net, line_of, net_inputs
from torch._inductor import config, lowering

import tensortap as tt


def looks_up(x, index):
    return x[index * 1] + 1


def test_a_graph_break_under_fullgraph_names_its_line():
    def model(x):
        torch._dynamo.graph_break()
        return x + 1

    line = line_of(model, "graph_break")
    with pytest.raises(tt.Error, match=rf"fails to compile.*test_torch_errors\.py:{line}"):
        tt.check(model, torch.ones(2), options={"fullgraph": True})


def test_a_lowering_that_fails_names_its_line(monkeypatch):
    def refuse(*args):
        raise NotImplementedError("no tangent today")

    def model(x):
        return x.tan()

    monkeypatch.setitem(lowering.lowerings, torch.ops.aten.tan.default, refuse)
    line = line_of(model, "x.tan")
    with pytest.raises(tt.Error, match=rf"fails to compile.*py:{line}.*no tangent today"):
        tt.check(model, torch.ones(2))


def test_a_failure_at_run_time_is_an_error_and_the_program_survives():
    program = tt.load(looks_up, (torch.ones(3), torch.tensor([1])))
    with pytest.raises(tt.Error, match="index out of bounds"):
        program.run((torch.ones(3), torch.tensor([7])))
    assert program.run() == 2


def test_a_missing_cpp_compiler_names_the_remedy():
    with (
        config.patch({"cpp.cxx": (None, "no-such-compiler")}),
        pytest.raises(tt.Error, match="CXX"),
    ):
        tt.check(lambda x: x * 3.25, torch.ones(7))


def test_a_mode_that_cannot_be_observed_is_refused():
    with pytest.raises(tt.Error, match="cannot be observed with freezing_discard"):
        tt.check(Net(), net_inputs(), options={"options": {"freezing_discard_parameters": True}})


def test_a_switched_off_compiler_is_no_match():
    with torch._dynamo.config.patch(disable=True), pytest.raises(tt.Error, match="switched off"):
        tt.check(Net(), net_inputs())


def test_a_missing_hook_names_the_versions(monkeypatch):
    monkeypatch.delattr(torch._inductor.scheduler.Scheduler, "free_buffers")
    with pytest.raises(tt.Error, match=r"has no .*free_buffers.*supported versions: 2\.11"):
        tt.check(Net(), net_inputs())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": {"y": torch.ones(1)}}, "It takes: x"),
        ({"backend": "tensorrt"}, "Choose: inductor, fx"),
        ({"budget": -1}, "0 or more"),
        ({"model": 3}, "is not a model"),
        ({"model": lambda x: x.argmax(), "backward": True}, "no backward pass"),
    ],
)
def test_bad_arguments_are_explained(keywords, message):
    with pytest.raises(tt.Error, match=message):
        tt.check(**{"model": Net(), "inputs": net_inputs(), **keywords})


def test_importing_loads_no_framework_and_a_missing_one_names_its_extra():
    code = """
import sys, tensortap as tt
assert not {"torch", "onnx", "onnxruntime", "tvm"} & set(sys.modules)
sys.modules["torch"] = None
tt.check(abs, 1)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "tensortap[torch]" in done.stderr.splitlines()[-1]
