"""Statistics are the same whether PyTorch takes them or the kernel that Inductor builds."""

import math

import pytest
import torch

from tensortap._compilers.inductor.one_pass import range_and_sum
from tensortap._observe import statistics
from tensortap._torch import tensors


@pytest.fixture(params=[set(), {range_and_sum}], ids=["pytorch", "one pass"], autouse=True)
def shortcuts(request, monkeypatch):
    monkeypatch.setattr(tensors, "shortcuts", request.param)


def images():
    return torch.randn(3, 5, 37, 131, generator=torch.Generator().manual_seed(0))


FORMS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 3),
    "offset": lambda x: x.flatten()[3:],
    "gapped": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(4, -1, -1, -1),
    "negative": lambda x: -x.abs() - 1,
    "lazily negated": lambda x: (x + 1)._neg_view(),
    "constant": lambda x: torch.full_like(x, 100.1),
    "huge": lambda x: x.abs() * 1e37,
    "double": lambda x: x.double(),
    "with a gradient": lambda x: x.requires_grad_(),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_range_and_mean_are_those_of_the_elements(form):
    x = FORMS[form](images())
    found, exact = statistics.statistics(x), x.detach().double()
    assert (found.low, found.high) == (exact.min().item(), exact.max().item())
    assert found.mean == pytest.approx(exact.mean().item(), rel=5e-7, abs=1e-7)


@pytest.mark.parametrize("position", [0, 517, 40_000, -1])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 99.0, -99.0])
def test_one_odd_element_is_seen_anywhere(position, odd):
    x = images().flatten()
    x[position] = odd
    found, finite = statistics.statistics(x), x[x.isfinite()]
    assert (found.nans, found.infinities) == (math.isnan(odd), math.isinf(odd))
    assert (found.low, found.high) == (finite.min().item(), finite.max().item())


def test_the_kernel_builds():
    assert range_and_sum(torch.ones(1 << 16), 1 << 16) == (1, 1, 1 << 16)
