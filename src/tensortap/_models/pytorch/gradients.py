"""The gradients of a model's outputs."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensortap._core import arrays
from tensortap._core.records import Value
from tensortap._core.subject import Call
from tensortap._effects import process
from tensortap._models.pytorch.objects import is_wrapper
from tensortap._models.pytorch.originals import Edge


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


@contextlib.contextmanager
def without_hooks(leaves: Iterable[torch.Tensor]) -> Iterator[None]:
    """The caller's hooks see no gradient of ours, and those that the block adds do not stay."""
    kinds = "_backward_hooks", "_post_accumulate_grad_hooks"
    saved = [(leaf, kind, dict(getattr(leaf, kind) or {})) for leaf in leaves for kind in kinds]

    def put(is_restoring: bool) -> None:
        for leaf, kind, hooks in saved:
            if (table := getattr(leaf, kind)) is not None:
                table.clear()
                table.update(hooks if is_restoring else {})

    try:
        put(is_restoring=False)
        yield
    finally:
        with process.signals_deferred(ctrl_c=True):
            put(is_restoring=True)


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


def leading_to(nodes: Container[Any], outputs: Mapping[str, Value]) -> set[int]:
    """The positions of the outputs whose gradients would pass one of these nodes."""
    roots = differentiable_among(outputs).items()
    behind = ((at, nodes_behind([(root.grad_fn, root.output_nr)])) for at, root in roots)
    return {at for at, found in behind if any(node in nodes for node in found)}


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
    return {f"{path}.grad": zeros_like(x) if grad is None else grad for (path, x), grad in pairs}


def of(
    differentiable: Mapping[int, torch.Tensor], tensors: Mapping[str, torch.Tensor]
) -> dict[str, Value]:
    """Run the backward pass, and return the gradients of some leaves, leaving each `grad` alone."""
    roots = list(differentiable.values())
    nodes = nodes_behind((edge.node, edge.output_nr) for edge in edges(roots))
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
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
            f"{path}.grad": tensor.grad if id(tensor) in reached else zeros_like(tensor)
            for path, tensor in tensors.items()
        }
    finally:
        for leaf, grad in zip(leaves, before, strict=True):
            leaf.grad = grad


def edges(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Given tensors, autograd would leave the function modes, which a checkpoint's rerun needs."""
    return [torch.autograd.graph.get_gradient_edge(tensor) for tensor in tensors]


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def nodes_behind(starts: Iterable[Edge], ends: Container[Edge] = ()) -> Iterator[Any]:
    """The nodes that gradients pass from `starts` on, up to `ends`."""
    pending, seen = list(starts), set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge[0] not in seen and edge not in ends:
            seen.add(edge[0])
            pending.extend(edge[0].next_functions)
            yield edge[0]


def leads_to(start: Edge, end: Edge) -> bool:
    return start == end or any(end in node.next_functions for node in nodes_behind([start]))


def along(roots: Any, leaves: Any, given: Any, keeps_graph: bool, creates_graph: bool) -> Any:
    """The gradients at some edges, from those `given` at others. None where there is no way."""
    return torch.autograd.grad(roots, leaves, given, keeps_graph, creates_graph, allow_unused=True)


def is_inside_checkpoint() -> bool:
    """Or inside any other block that has a say in how tensors are saved."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def apart_from_checkpoints() -> contextlib.AbstractContextManager[Any]:
    """The hooks of a checkpoint around a call must not count the tensors that our runs save."""
    if not is_inside_checkpoint():
        return contextlib.nullcontext()
    hooks: Any = torch.autograd.graph.saved_tensors_hooks(lambda x: x.data, lambda x: x)
    return hooks  # type: ignore[no-any-return]
