"""The gradients of a model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensortap._core import arrays
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._models.pytorch.objects import is_wrapper


def require_for_inputs(call: Call) -> None:
    for leaf in pytree.tree_leaves((call.args, dict(call.kwargs))):
        if arrays.is_tensor(leaf) and arrays.is_inexact(leaf):
            leaf.requires_grad_()


class WithHistory(torch.autograd.Function):  # type: ignore[misc]
    """Gives a leaf a history, as the result of an operation has. Its strides stay as they are."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        ctx.leaf = leaf
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def leaves_among(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that can get a gradient, and the leaves behind those that are `WithHistory`."""
    behind = {path: getattr(tensor.grad_fn, "leaf", tensor) for path, tensor in tensors.items()}
    return {
        path: tensor for path, tensor in behind.items() if tensor.is_leaf and tensor.requires_grad
    }


def seed_for(output: torch.Tensor, position: int) -> torch.Tensor:
    """A random gradient that is the same in every run. Ones would cancel in a softmax or a norm."""
    generator = torch.Generator().manual_seed(position)
    with torch.utils._python_dispatch._disable_current_modes():
        dtype = torch.complex64 if output.is_complex() else torch.float32
        noise = torch.randn(output.shape, generator=generator, dtype=dtype, device="cpu")
        # Multiples of 1/32 are exact in every dtype, so a float64 run gets the same gradient.
        parts = torch.view_as_real(noise) if output.is_complex() else noise
        parts.mul_(32).floor_().add_(0.5).div_(32)
        noise = noise.to(output.device, output.dtype)
        return torch.zeros_like(output) + noise if is_wrapper(output) else noise


def differentiable_among(outputs: Mapping[str, Value]) -> dict[int, torch.Tensor]:
    """The outputs that a backward pass can start from, by position."""
    found = enumerate(outputs.values())
    return {at: output for at, output in found if arrays.is_tensor(output) and output.requires_grad}


def beside_a_script(
    differentiable: Mapping[int, torch.Tensor], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Value]:
    """Like `of`, but it frees no graph and accumulates nothing, which would set off DDP's hooks."""
    seeds = [seed_for(y, at) for at, y in differentiable.items()]
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(
            edges(differentiable.values()),
            edges(tensors.values()),
            seeds,
            retain_graph=True,
            allow_unused=True,
        )
    pairs = zip(tensors.items(), found, strict=True)
    return {f"{path}.grad": _zeros(x) if grad is None else grad for (path, x), grad in pairs}


def of(
    differentiable: Mapping[int, torch.Tensor], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Value]:
    """Run the backward pass, and return the gradients of some leaves, leaving each `grad` alone."""
    roots = list(differentiable.values())
    leaves = list(_leaves(roots))
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        # On this thread, so that an observer of the forward pass sees the backward pass too.
        with torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(
                edges(roots), [seed_for(y, at) for at, y in differentiable.items()]
            )
        reached = {id(leaf) for leaf in leaves if leaf.grad is not None}
        # Whether a gradient of zero is computed or left out is the compiler's choice.
        return {
            f"{path}.grad": tensor.grad if id(tensor) in reached else _zeros(tensor)
            for path, tensor in tensors.items()
        }
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


def edges(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Given tensors, autograd would leave the function modes, which a checkpoint's rerun needs."""
    return [torch.autograd.graph.get_gradient_edge(tensor) for tensor in tensors]


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _leaves(roots: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    pending = [edge.node for edge in edges(roots)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            if hasattr(node, "variable"):
                yield node.variable
