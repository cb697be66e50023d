"""Randomness excuses only the draw: the reference has the compiled run's own numbers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilers.conformance.models import line_of
from compilers.dynamo.faults import planted
from compilers.dynamo.judging import assert_cleared, assert_located, both, watched
from torch import nn
from torch._inductor import decomposition
from torch.utils.checkpoint import checkpoint

import tensortap as tt

slow = pytest.mark.slow
is_compiling = torch.compiler.is_compiling  # stands in for a fault of Dynamo's


def data(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape or (8, 16), generator=generator, requires_grad=True)


def between_dropouts(x):
    kept = F.dropout(x, 0.2)
    wave = torch.sin(kept)
    return F.dropout(wave.T, 0.1)


def many_laws(x):
    noise = torch.randn_like(x.T).T + torch.rand(16) + torch.randint(5, (16,))
    filled = torch.empty_like(x).normal_() + torch.empty_like(x).exponential_()
    picked = x[torch.multinomial(x.detach().softmax(-1)[0, :8], 3)], x * torch.randperm(16)
    channels = F.dropout2d(x.view(2, 4, 4, 4).contiguous(memory_format=torch.channels_last))
    return (
        x * noise + filled,
        torch.bernoulli(x.sigmoid()) * x,
        torch.normal(x, 1.0),
        picked,
        channels,
    )


def fused_attention(x):
    q = x.view(2, 2, 4, 8)
    weights = (q @ q.transpose(-2, -1)).div(2.0).softmax(-1)
    return F.dropout(weights, 0.2) @ q, F.scaled_dot_product_attention(q, q, q, dropout_p=0.3)


def checkpointed(x):
    return checkpoint(between_dropouts, F.dropout(x), use_reentrant=False).cos()


def unused_draws(x):
    _, kept, _ = F.dropout(x[0]), F.dropout(x), torch.rand(3)
    return kept * x


def around_eager_code(x):
    first = F.dropout(x)
    second = torch.compiler.disable(F.dropout)(first + 1)
    return F.dropout(second + 1)


def in_bfloat16(x):
    """Among this many elements, some lie within one rounding of the rate."""
    return F.dropout(x.repeat(64, 4).bfloat16(), 0.3)


HEALTHY = [many_laws, fused_attention, checkpointed, unused_draws, around_eager_code, in_bfloat16]


@pytest.mark.parametrize(
    "model", [between_dropouts, *(pytest.param(x, marks=slow) for x in HEALTHY)]
)
@pytest.mark.sampled(every=2)
def test_a_healthy_model_is_held_to_its_own_draws(model):
    reports = both(model, data(), backward=True)
    assert_cleared(*reports)
    assert {report.cause for report in reports} == {"randomness"}


@slow
def test_draws_of_a_symbolic_size():
    checked = tt.check(between_dropouts, data(), backward=True, options={"dynamic": True})
    assert_cleared(checked, watched(between_dropouts, data(), backward=True, dynamic=True))


@pytest.mark.parametrize(
    ("stage", "operator", "phase"),
    [
        ("graph-pass", "sin", "forward"),
        pytest.param("codegen", "sin", "forward", marks=slow),
        pytest.param("autograd", "sin", "forward", marks=slow),
        pytest.param("decomposition", "cos", "backward", marks=slow),
    ],
)
def test_a_fault_between_two_dropouts_gets_its_stage_and_line(stage, operator, phase):
    with planted(stage, operator, phase=phase):
        reports = both(between_dropouts, data(), backward=phase == "backward")
    assert_located(line_of(between_dropouts, "torch.sin"), *reports)
    assert {(x.culprit.stage, x.culprit.phase) for x in reports} == {(stage, phase)}


@slow
def test_a_dropout_that_forgets_to_scale_is_a_fault(monkeypatch):
    def unscaled(x, rate, train):
        mask = torch.rand_like(x) > rate
        return mask * x, mask

    table = decomposition.fast_random_decomps()
    monkeypatch.setitem(table, torch.ops.aten.native_dropout.default, unscaled)
    assert_located(line_of(between_dropouts, "kept = "), *both(between_dropouts, data()))


@slow
def test_a_workaround_is_verified_beside_dropout():
    with planted("codegen", "sin"):
        report = tt.check(between_dropouts, data())
    assert (report.workaround.scope, report.workaround.verified) == ("operation", True), report


def test_dropout_does_not_explain_another_shape():
    def model(x):
        return F.dropout((x * 2)[:4] if is_compiling() else x * 2, 0.1)

    assert tt.check(model, data(), backend="fx", budget=0).verdict == "fault"


def test_draws_that_cannot_be_shared_leave_it_undecided():
    def model(x):
        return x * 2, x + torch.from_numpy(np.random.randn(8, 16)).float()

    report = tt.check(model, data(), backend="fx")
    assert report.verdict == "inconclusive"
    assert "Not compared: output[1], since" in str(report) and "NumPy" in str(report)


@slow
def test_an_export_is_held_to_the_runtimes_draws():
    class Noisy(nn.Module):
        def forward(self, x):
            return torch.sin(x + torch.randn_like(x)) * torch.rand(16)

    report = tt.check(Noisy().eval(), data().detach(), backend="onnxruntime")
    assert (report.verdict, report.cause, report.undisturbed) == ("benign", "randomness", True)
