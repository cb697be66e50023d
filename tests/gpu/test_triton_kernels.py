"""Faults, NaNs and recordings in the Triton kernels that Inductor writes."""

import pytest
import torch
from compilers.conformance.models import Block, Net, line_of, net_inputs
from compilers.dynamo.faults import planted
from compilers.dynamo.judging import assert_cleared, assert_located, both
from gpu.device import needs_triton
from gpu.support import mlp, normal, wrong_in_triton
from torch._inductor.utils import run_and_get_code
from watch.support import alarm_of

import tensortap as tt
from tensortap._core.records import anatomy_of

pytestmark = needs_triton

SINE = line_of(Block, "torch.sin")


def test_the_kernels_are_tritons():
    (wrapper,) = run_and_get_code(torch.compile(torch.cos), normal(8))[1]
    assert "@triton.jit" in wrapper and "cpp_fused" not in wrapper


def test_a_step_has_its_triton_source():
    (step,) = tt.load(lambda x: x.cos(), normal(8)).steps
    kernel, call = anatomy_of(step).generated()
    assert f"@triton.jit\ndef {kernel.title}(" in kernel.text and ".cos(" in kernel.text
    assert call.text.startswith(f"{kernel.title}.run(") and "\n" not in call.text


@pytest.mark.parametrize("stage", ["dynamo", "autograd", "decomposition", "graph-pass", "codegen"])
def test_a_planted_fault_is_put_down_to_its_stage_and_line(stage):
    with planted(stage, "sin"):
        report = tt.check(Net(), net_inputs(), budget=0)
    assert_located(SINE, report)
    assert report.culprit.stage == stage


def test_a_wrong_gradient_behind_a_dropout_is_located():
    def model(x):
        wave = torch.sin(x)
        return torch.nn.functional.dropout(wave, 0.2)

    x = normal(8, 16).requires_grad_()
    assert_cleared(*both(model, x, backward=True))
    with wrong_in_triton("cos"):
        assert_located(line_of(model, "torch.sin"), *both(model, x, backward=True))


def test_sums_in_any_order_are_cleared():
    def model(x, index):
        spread = x.new_zeros(4, 16).index_add(0, index, x)
        return spread, x.sum(0), x.softmax(1)

    x = normal(200, 16)
    assert_cleared(*both(model, x, (x[:, 0].abs() * 100).long() % 4))


@pytest.mark.parametrize("backward", [False, True])
def test_a_nan_is_traced_to_its_line(backward):
    def model(x):
        root = x.sqrt()
        return root * 3

    x = (normal(8) * (not backward)).requires_grad_()
    report = alarm_of(lambda: torch.compile(model)(x).sum().backward())
    assert report.culprit.lines[0].line == line_of(model, "sqrt"), report
    assert report.culprit.phase == ("backward" if backward else "forward")


def test_a_recording_holds_the_values_that_the_run_returned(tmp_path):
    model, x = mlp(1, 16), normal(4, 16)
    with tt.watch(record=tmp_path / "run", select="*"), torch.no_grad():
        y = torch.compile(model)(x).cpu()
    *_, last = tt.open_recording(tmp_path / "run")
    assert (last.value == y.numpy()).all()
    assert (last.statistics.low, last.statistics.high) == (y.min(), y.max())
