"""Running one FX node in eager PyTorch."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from tensortap._core.replay import DrawsRandomNumbers
from tensortap._models.pytorch import traits
from tensortap._models.pytorch.apart import Apart, effects_as_errors
from tensortap._models.pytorch.code import kind_of
from tensortap._models.pytorch.precise import InFloat64

aten = torch.ops.aten
REFERENCE = "tensortap_reference"
# A compiler may have chosen another layout for a value than the one that these need.
ANY_LAYOUT = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}
_LAYOUT_MATTERS = ("as_strided", "attention", "view_as_complex")
_RECOMPUTED_ROUNDINGS = 16


def example_of(node: Node) -> Any:
    """The stand-in for a node's value that tracing left behind."""
    return node.meta.get("val", node.meta.get("example_value"))


def execute(node: Node, values: Mapping[Node, Any]) -> Any:
    """Run a node as it is, with all its effects."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_function":
        # A back end may leave a runnable form beside a target that only its compiler can read.
        result = node.meta.get(REFERENCE, node.target)(*args, **kwargs)
        # Inductor's graphs go on to read the list that an in-place foreach operator wrote to.
        return args[0] if result is None and kind_of(node).startswith("_foreach_") else result
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    attribute = operator.attrgetter(node.target)(node.graph.owning_module)
    return attribute(*args, **kwargs) if node.op == "call_module" else attribute


def as_reference(node: Node, values: Mapping[Node, Any], precise: bool) -> Any:
    """Run a node for comparison, leaving the random state and the model's buffers alone."""
    if any(word in kind_of(node) for word in _LAYOUT_MATTERS):
        values = {source: _laid_out(value, example_of(source)) for source, value in values.items()}
    apart = Apart() if traits.may_draw(node.target) else None
    with contextlib.ExitStack() as stack:
        modes: list[Any] = [apart, InFloat64() if precise else None, torch.no_grad()]
        for context in (effects_as_errors(), *filter(None, modes)):
            stack.enter_context(context)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "call_module":
            module = copy.deepcopy(node.graph.owning_module.get_submodule(node.target))
            result = module(*args, **kwargs)
        elif node.op == "call_function" and node.target in ANY_LAYOUT:
            result = ANY_LAYOUT[node.target](*args, **kwargs)
        elif traits.nature(node) == "pinned" and kind_of(node) == "eq":
            result = _chosen(*args)
        else:
            result = execute(node, values)
        for position in traits.unwritten(node):
            pytree.tree_leaves(result)[position].zero_()
    if apart and apart.generator.has_drawn:
        raise DrawsRandomNumbers
    return result


def _chosen(first: Any, second: Any) -> Any:
    """The elements that a maximum chose, also where we recompute them a few roundings off."""
    equal = torch.eq(first, second)
    if not all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in (first, second)):
        return equal
    extreme = min(first, second, key=torch.numel)
    sizes = [1] * (equal.ndim - extreme.ndim) + list(extreme.shape)
    reduced = [axis for axis, size in enumerate(sizes) if size < equal.shape[axis]]
    if not reduced:
        return equal
    gap = (first - second).abs()
    near = gap <= _RECOMPUTED_ROUNDINGS * torch.finfo(gap.dtype).eps * extreme.abs()
    return equal | (near & (gap == gap.amin(reduced, keepdim=True)))


def own_copy(value: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), value)


def _laid_out(value: Any, example: Any) -> Any:
    """`value` with the strides that it had when the graph was traced."""
    if not (isinstance(value, torch.Tensor) and isinstance(example, torch.Tensor)):
        return value
    strides = [
        getattr(getattr(stride, "node", None), "hint", stride) for stride in example.stride()
    ]
    if not all(isinstance(stride, int) for stride in strides) or 0 in strides:
        return value
    order = sorted(range(value.ndim), key=strides.__getitem__, reverse=True)
    if sorted(range(value.ndim), key=value.stride, reverse=True) == order:
        return value
    return (
        value.permute(order).contiguous().permute([order.index(axis) for axis in range(value.ndim)])
    )
