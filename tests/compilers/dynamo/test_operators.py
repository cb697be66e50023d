"""PyTorch's own operator samples, on which a healthy compiler must not be accused."""

import pytest
import torch
from torch.utils import _pytree as pytree

import tensortap as tt

pytestmark = pytest.mark.slow

OPERATORS_IN_A_MODEL = 10  # compiled together, which is several times quicker
MODELS = 21


@pytest.fixture(scope="module")
def samples():
    from torch.testing._internal import common_utils

    with pytest.MonkeyPatch.context() as patch:
        # It searches the stack for a unittest method, which takes longer than all the rest.
        patch.setattr(common_utils, "extract_test_fn", lambda: None)
        return largest_samples()


def largest_samples():
    """The largest small float32 sample of each differentiable operator that eager repeats."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = []
    for info in op_db:
        if not info.supports_autograd or torch.float32 not in info.supported_backward_dtypes("cpu"):
            continue
        if (
            info.has_nondeterministic_output
            or info.op.__name__ == "<lambda>"
            or info.is_factory_function
        ):
            continue
        torch.manual_seed(0)
        usable = filter(is_usable, info.sample_inputs("cpu", torch.float32, requires_grad=True))
        if sample := max(usable, key=lambda sample: sample.input.numel(), default=None):
            found.append((info, sample))
    return found


def is_usable(sample):
    x = sample.input
    return isinstance(x, torch.Tensor) and x.layout == torch.strided and 1 < x.numel() < 2000


def as_model(chosen):
    """A function that applies each operator to its own inputs, and those inputs."""
    # Spelled out, since a graph break inside a loop would leave all of the function to eager.
    applied = (f"f[{i}](*calls[{i}][0], **calls[{i}][1])" for i in range(len(chosen)))
    model = eval(f"lambda *calls: [{', '.join(applied)}]", {"f": [info.op for info, _ in chosen]})
    calls = tuple(((sample.input, *sample.args), sample.kwargs) for _, sample in chosen)
    return model, pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), calls
    )


@pytest.mark.parametrize("index", range(MODELS))
@pytest.mark.sampled(every=7)
def test_healthy_operators_are_cleared_forward_and_backward(samples, index):
    stride = len(samples) // OPERATORS_IN_A_MODEL
    chosen = samples[index * stride // MODELS :: stride][:OPERATORS_IN_A_MODEL]
    report = tt.check(*as_model(chosen), backward=True, budget=0)
    assert report.verdict in ("match", "benign"), (
        f"{[info.full_name for info, _ in chosen]}\n{report}"
    )
