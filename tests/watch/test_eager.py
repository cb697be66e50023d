"""Watching code that is not compiled."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from diff import training

import tensortap as tt


def first_line(report):
    line = report.culprit.lines[0]
    return linecache.getline(line.file, line.line)


def step(x, labels, dtype=torch.float32, scaler=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3, bias=False)
    table = torch.nn.Parameter(torch.ones(3, dtype=dtype))
    optimizer = torch.optim.Adam([*model.parameters(), table])
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    hidden = model(x)
    spread = hidden.var(-1, keepdim=True).sqrt()  # backward
    logits = (hidden / (spread + 1) + 0 * table).masked_fill(torch.arange(3) == 2, -torch.inf)
    loss = F.cross_entropy(logits, labels, reduction="sum") / (labels >= 0).sum()  # loss
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # optimizer
    scaler.update()


X, LABELS = torch.arange(8.0).view(2, 4), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("given", "mark", "said"),
    [
        ((X * torch.tensor([[1], [0]]), LABELS), "backward", "reaches the gradient of"),
        ((X, LABELS * 0 - 100), "loss", "reaches the loss"),
        ((X, LABELS, torch.float16), "optimizer", "reaches the weight table"),
    ],
)
def test_a_nan_gets_its_line(given, mark, said):
    with pytest.raises(tt.NonFiniteError) as raised, tt.watch(nan=True):
        step(*given)
    assert mark in first_line(raised.value.report) and said in str(raised.value.report)


def test_masks_and_scaled_gradients_raise_no_alarm(recwarn):
    with tt.watch(nan=True):
        step(X, LABELS)
        step(X * 1e6, LABELS, scaler=torch.amp.GradScaler("cpu", 2.0**126))
        torch.zeros(3).log().exp()
    assert not [x for x in recwarn if "tensortap" in str(x.message)]


def test_a_nan_that_a_module_returns():
    class Root(torch.nn.Module):
        def forward(self, x):
            return (x - 2).sqrt() * 2  # here

    with pytest.raises(tt.NonFiniteError) as raised, tt.watch(nan=True):
        Root()(X)
    assert "here" in first_line(raised.value.report)


@pytest.mark.parametrize(
    ("program", "on"), [("decoder", ["fused", "dropout"]), ("decoder", ["autocast"])]
)
def test_healthy_operators_agree_with_float64(program, on):
    with tt.watch(eager=True, check_every=2) as watcher:
        getattr(training, program)(*on, steps=3)
        training.convolutional("foreach", epochs=1)
    assert [x.verdict for x in watcher.reports] == ["match"] * 4, watcher.reports[0]
    assert all(
        x.coverage.checked > 0.95 * x.coverage.steps and not x.warnings for x in watcher.reports
    )


@torch.library.custom_op("tensortap_tests::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.01 * x)


@torch.library.custom_op("tensortap_tests::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_an_operator_is_held_to_its_decomposition(monkeypatch):
    op = torch.ops.tensortap_tests.swish.default
    monkeypatch.setitem(torch._decomp.decomposition_table, op, F.silu)
    with tt.watch(eager=True, check_every=1) as watcher:
        swish(unknown(X.cos()))  # here
    [report] = watcher.reports
    assert report.verdict == "fault" and report.culprit.ops == ("swish",)
    assert "here" in first_line(report) and "no decomposition" in report.unchecked[0].reason


def test_values_reach_callbacks_and_the_recording(tmp_path):
    seen = {}
    with tt.watch(eager=True, callback=seen.__setitem__, select="exp*", record=tmp_path):
        X.sin().exp().exp()
    assert list(seen) == ["exp", "exp@2"] and torch.equal(seen["exp"], X.sin().exp())
    assert tt.open_recording(tmp_path).value("exp@2") == pytest.approx(seen["exp@2"].numpy())


def test_an_error_of_a_callback_reaches_the_program():
    with pytest.raises(ZeroDivisionError), tt.watch(eager=True, callback=lambda *_: 1 / 0):
        X.sin()
    assert not torch._C._len_torch_dispatch_stack()
