"""A fault needs a sound reference: healthy programs that are hard to run twice are not blamed."""

import itertools
import random

import numpy as np
import pytest
import torch
from compilers.dynamo.judging import CLEAR, assert_cleared, both
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tensortap as tt

slow = pytest.mark.slow
X = torch.linspace(-3, 3, 128).view(8, 16)
GENERATOR, OWN, COUNT = np.random.default_rng(0), random.Random(0), itertools.count(1)


def check(model, x=X, **keywords):
    return tt.check(model, x, backend="fx", budget=0, **keywords)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + torch.from_numpy(GENERATOR.normal(size=(8, 16))).float(),
        lambda x: x * OWN.random(),
        lambda x: x * random.random(),
    ],
    ids=["Generator", "Random", "random"],
)
def test_a_models_own_generator_is_rewound(model):
    before = GENERATOR.bit_generator.state, OWN.getstate()
    report = check(model)
    assert report.verdict in CLEAR and report.undisturbed, report
    assert (GENERATOR.bit_generator.state, OWN.getstate()) == before


def test_a_model_that_does_not_repeat_is_not_at_fault():
    report = check(lambda x: x * next(COUNT))
    assert (report.verdict, report.undisturbed) == ("inconclusive", None)
    assert "is not deterministic" in str(report)


class Cache(nn.Module):
    def forward(self, x):
        self.cache = torch.empty(32, 16)
        self.cache[:8] = x * 2
        return self.cache[:8].sum(0)


def test_unwritten_memory_has_no_right_value():
    used = [torch.randn(32, 16) for _ in range(50)]  # so that fresh memory is not all zero
    del used
    reports = both(Cache(), X)
    assert_cleared(*reports)
    assert all("384 of 512 elements" in str(report) for report in reports)


def test_a_result_that_is_all_unwritten_is_no_match():
    assert check(lambda x: torch.empty_like(x * 2)).verdict == "inconclusive"


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, under a checkpoint."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 2), nn.Linear(2, 16))

    def layer(self, x):
        x = x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()
        return nn.functional.silu(self.base(x) + self.adapter(x))

    def forward(self, x):
        return checkpoint(
            self.layer, checkpoint(self.layer, x, use_reentrant=False), use_reentrant=False
        )


@slow
def test_checkpoints_under_autocast():
    model = Adapted()
    with torch.autocast("cpu", torch.bfloat16):
        reports = both(model, X, backward=True)
    assert_cleared(*reports)
    assert not any(report.warnings for report in reports)


class Flowing(nn.Module):
    def __init__(self, flow):
        super().__init__()
        self.flow, self.a, self.b = flow, nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return getattr(self, self.flow)(x)

    def branch(self, x):
        return torch.cond(x.mean() < 1, lambda x: self.a(x).sin(), lambda x: self.b(x).cos(), (x,))

    def loop(self, x):
        start = torch.zeros((), dtype=torch.int64), self.b(x)
        return torch.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, self.a(h).tanh()), start)[
            1
        ]

    def recurrence(self, x):
        def advance(h, row):
            h = (self.a(h) + row).tanh()
            return h, h.clone()

        return scan(advance, self.b(x[0]), x)[1]


@pytest.mark.parametrize(
    "flow", ["branch", pytest.param("loop", marks=slow), pytest.param("recurrence", marks=slow)]
)
def test_control_flow_keeps_the_gradients_of_what_it_closes_over(flow):
    assert_cleared(check(Flowing(flow), backward=True))


def test_weights_of_a_tensor_subclass():
    model = nn.Linear(16, 4, bias=False)
    model.weight = nn.Parameter(TwoTensor(torch.randn(4, 16), torch.randn(4, 16)))
    assert_cleared(tt.check(model, X, backward=True))


def test_an_input_with_a_history_keeps_its_strides_and_gets_a_gradient():
    def model(x):
        assert x.stride() == (16, 2) and not x.is_leaf
        return x * 2 + (x - x.detach() if torch.compiler.is_compiling() else 0)

    report = check(model, (X.clone().requires_grad_() * 1)[:, ::2], backward=True)
    assert report.verdict == "fault", report
