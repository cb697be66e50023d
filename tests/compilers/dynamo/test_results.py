"""Every result is compared, at its own scale. `is_compiling` stands in for a fault of Dynamo's."""

import collections
import dataclasses

import pytest
import torch
from compilers.conformance.models import line_of
from compilers.dynamo.faults import planted
from compilers.dynamo.judging import assert_cleared, assert_located, both
from torch import nn
from torch._inductor import ir
from torch.testing._internal.two_tensor import TwoTensor

import tensortap as tt

is_compiling = torch.compiler.is_compiling
X = torch.linspace(-3, 3, 128).view(8, 16)
Pair = collections.namedtuple("Pair", "first second")


def check(model, x=X, **keywords):
    return tt.check(model, x, backend="fx", budget=0, **keywords)


def hidden(x):
    wave = torch.sin(x)
    return (wave * 1e-7).masked_fill(x < 2.5, -1e9)


@pytest.mark.parametrize("stage", ["graph-pass", pytest.param("codegen", marks=pytest.mark.slow)])
def test_tiny_values_among_masks_hide_no_fault(stage):
    with planted(stage, "sin"):
        reports = both(hidden, X)
    assert [report.verdict for report in reports] == ["fault"] * 2


@pytest.mark.slow
def test_small_gradients_hide_no_fault():
    def model(x):
        return torch.sin(x).mean()

    with planted("codegen", "cos", phase="backward"):
        reports = both(model, torch.randn(1024, 1024, requires_grad=True), backward=True)
    assert_located(line_of(model, "torch.sin"), *reports)


@pytest.mark.slow
def test_a_gradient_that_cancels_to_zero_is_harmless():
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8))
    reports = both(model, torch.randn(4, 8, 16), backward=True)
    assert_cleared(*reports)
    assert not any("unstable" in str(report) for report in reports)


@pytest.mark.slow
def test_an_output_that_is_the_wrong_view_of_a_right_buffer(monkeypatch):
    def model(x):
        return torch.sin(x)[1:5].T

    def from_the_start(view, writer=None):
        layout = view.layout
        arguments = view.data, layout.size, layout.stride, 0, writer or (lambda line: None)
        return torch._inductor.virtualized.V.graph.wrapper_code.codegen_reinterpret_view(*arguments)

    monkeypatch.setattr(ir.ReinterpretView, "codegen_reference", from_the_start)
    assert_located(line_of(model, "torch.sin"), *both(model, X.bfloat16()))


@dataclasses.dataclass
class Record:
    value: torch.Tensor
    note: object


class Remembering(nn.Module):
    def forward(self, x):
        y = x * 2
        self.last = y if is_compiling() else y.clone()
        return y


FAULTS = {
    "key": lambda x: {"y": x * 2, "z": None} if is_compiling() else {"y": x * 2},
    "set": lambda x: (x * 2, {1, 2} if is_compiling() else {1, 3}),
    "dtype": lambda x: (x * 2, torch.float16 if is_compiling() else torch.float32),
    "none": lambda x: (x * 2, None if is_compiling() else x * 3),
    "container": lambda x: (x * 2, x * 3) if is_compiling() else Pair(x * 2, x * 3),
    "field": lambda x: Record(x * 2, b"" if is_compiling() else None),
    "subclass": lambda x: x * 2 if is_compiling() else TwoTensor(x * 2, x * 2),
    "inside a subclass": lambda x: TwoTensor(x * 2, x * (3 if is_compiling() else 4)),
    "alias of the input": lambda x: x.view(8, 16) if is_compiling() else x.clone(),
    "alias of the state": Remembering(),
}


@pytest.mark.parametrize("name", FAULTS)
def test_every_result_is_compared(name):
    report = check(FAULTS[name])
    assert report.verdict == "fault", report
    assert report.culprit.stage == "dynamo"


class Counter(nn.Module):
    ticks = 0

    def forward(self, x):
        self.ticks += 2 if is_compiling() else 1
        return x * 2


LESSER = {
    "ticks is 2, should be 1": Counter(),
    "order": lambda x: {"a": x, "b": x * 2} if is_compiling() else {"b": x * 2, "a": x},
    "stride": lambda x: (x * 2).t().contiguous().t() if is_compiling() else x * 2,
}


@pytest.mark.parametrize("words", LESSER)
def test_a_lesser_difference_is_a_warning(words):
    report = check(LESSER[words])
    assert report.verdict == "match" and words in report.warnings[0], report


def test_nothing_compiled_is_no_match():
    report = tt.check(torch.compiler.disable(lambda x: x + 1), X)
    assert report.verdict == "inconclusive" and "nothing was compiled" in str(report)


@pytest.mark.parametrize("backend", ["fx", pytest.param("inductor", marks=pytest.mark.slow)])
def test_an_optimizer_step_is_compared_and_undone(backend):
    model = nn.Linear(16, 16)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3))
    model(X).square().mean().backward()
    optimizer.step()
    weight = model.weight.detach().clone()
    assert_cleared(tt.check(lambda: optimizer.step(), (), backend=backend))
    assert torch.equal(weight, model.weight) and optimizer.state[model.weight]["step"] == 1


class Elsewhere:
    total = torch.zeros(16)


def test_a_write_to_a_tensor_that_the_model_does_not_hold_is_compared_and_undone():
    def model(x):
        Elsewhere.total.add_(x[1 if is_compiling() else 0])
        return x * 2

    assert_located(line_of(model, "add_"), check(model))
    assert not Elsewhere.total.any()


def test_a_gradient_that_the_model_clips_is_compared_and_undone():
    layer = nn.Linear(16, 2)
    layer.bias.grad = torch.ones(2)

    def clip(x):
        layer.bias.grad.mul_(0.25 if is_compiling() else 0.5)

    assert check(clip).verdict == "fault"
    assert layer.bias.grad.tolist() == [1, 1]
