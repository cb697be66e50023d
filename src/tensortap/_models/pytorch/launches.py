"""The launch of a user's own Triton kernel, as a node of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch._higher_order_ops import triton_kernel_wrap
from torch.fx import Node
from torch.fx.node import map_arg

from tensortap._models.pytorch.evaluation import example_of
from tensortap._torch import compat

_WRITTEN = "tensortap_written"


def written(node: Node) -> list[Node]:
    """The tensors that it stores to, as PyTorch reads that from the kernel's code."""
    given = node.kwargs
    if _WRITTEN not in node.meta:
        compat.require("triton")
        indices = given["kernel_idx"], given["constant_args_idx"]
        node.meta[_WRITTEN] = triton_kernel_wrap.get_mutated_tensors(
            *indices, _examples(node), given["tma_descriptor_metadata"]
        )
    return [x for x in map(given["kwargs"].get, node.meta[_WRITTEN]) if isinstance(x, Node)]


def replay(node: Node, values: Mapping[Node, Any], precise: bool) -> None:
    """Launch it again. It computes addresses itself, so each tensor gets its traced strides."""
    if precise:
        raise NotImplementedError("a custom kernel cannot be run in float64")
    given = dict(map_arg(node.kwargs, values.__getitem__))
    arguments, examples = given["kwargs"], _examples(node)
    symbols = {
        traced.node.expr: actual
        for name, example in examples.items()
        for traced, actual in zip(_sizes(example), _sizes(arguments[name]), strict=True)
        if isinstance(traced, torch.SymInt)
    }
    laid_out = {
        name: _with_strides(x, [_evaluated(stride, symbols) for stride in examples[name].stride()])
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor)
    }
    with torch.no_grad():
        node.target(**given | {"kwargs": {**arguments, **laid_out}})
        for name in laid_out.keys() & node.meta[_WRITTEN]:
            if laid_out[name] is not arguments[name]:
                arguments[name].copy_(laid_out[name])


def _examples(node: Node) -> dict[str, Any]:
    """Its arguments, with tensors as in eager. A pass may have given them other strides since."""
    examples = dict(map_arg(node.kwargs["kwargs"], example_of))
    _, in_eager = node.meta.get("eager_input_vals") or (None, {"kwargs": {}})
    return examples | {name: x for name, x in in_eager["kwargs"].items() if torch.is_tensor(x)}


def _sizes(argument: Any) -> tuple[Any, ...]:
    return tuple(argument.shape) if isinstance(argument, torch.Tensor) else (argument,)


def _evaluated(stride: Any, symbols: Mapping[Any, int]) -> int:
    return int(stride.node.expr.xreplace(symbols) if isinstance(stride, torch.SymInt) else stride)


def _with_strides(tensor: torch.Tensor, strides: list[int]) -> torch.Tensor:
    axes = list(zip(tensor.shape, strides, tensor.stride(), strict=True))
    if not tensor.numel() or all(length == 1 or new == old for length, new, old in axes):
        return tensor
    span = 1 + sum((length - 1) * stride for length, stride, _ in axes)
    laid_out = tensor.new_zeros(span).as_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    laid_out[once] = tensor[once]
    return laid_out
