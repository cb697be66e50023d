"""Which elements of its inputs an FX node needs for an element of its result."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from tensortap._models.pytorch import traits
from tensortap._models.pytorch.code import kind_of
from tensortap._models.pytorch.evaluation import example_of

_BUILT_IN = ("aten", "prims")
_ELEMENTWISE = {"_to_copy", "convert_element_type", "fma"}  # beside those that are tagged so
_COPIES = {"_unsafe_view", "cat", "clone"}
_ALONG_AXES = {"_log_softmax", "_softmax", "amax", "amin", "mean", "sum", "var", "var_mean"}
_PUTS = {"_unsafe_index_put", "_unsafe_masked_index_put_accumulate", "index_put", "index_put_"}


def moves(node: Node) -> bool:
    """As in `Operation`."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return _takes_result(node)
    return node.target.namespace in _BUILT_IN and (node.target.is_view or kind_of(node) in _COPIES)


def free_axes(node: Node) -> tuple[int, ...]:
    """As in `Operation`. An operator that is not known here has none."""
    result = next(iter(pytree.tree_leaves(example_of(node))), None)
    if not isinstance(result, torch.Tensor) or traits.nature(node) not in (None, "saturates"):
        return ()
    if result.layout != torch.strided or result.is_nested or hasattr(result, "__tensor_flatten__"):
        return ()
    axes, kind = tuple(range(-result.ndim, 0)), kind_of(node)
    if _takes_result(node):
        return axes
    if not (isinstance(node.target, torch._ops.OpOverload) and node.target.namespace in _BUILT_IN):
        return ()
    if torch.Tag.pointwise in node.target.tags or kind in _ELEMENTWISE:
        return axes
    if (
        kind in _ALONG_AXES
        and node.args
        and (along := _argument(node, "dim")) not in (None, [], ())
    ):
        keeps_axes = getattr(example_of(node.args[0]), "ndim", None) == result.ndim
        taken = pytree.tree_leaves(along)
        return tuple(x for x in axes if keeps_axes and not {x, x + result.ndim} & {*taken})
    found = indices(node)
    if found and all(x and example_of(x).dtype in (torch.int32, torch.int64) for x in found):
        return axes[len(found) :]
    return ()


def indices(node: Node) -> list[Node | None]:
    """The positions that a node writes to, one for each of the first axes."""
    is_put = isinstance(node.target, torch._ops.OpOverload) and kind_of(node) in _PUTS
    return list(_argument(node, "indices") or ()) if is_put else []


def _takes_result(node: Node) -> bool:
    is_getitem = node.target is operator.getitem and isinstance(node.args[0], Node)
    return is_getitem and isinstance(example_of(node.args[0]), tuple | list)


def _argument(node: Node, name: str) -> Any:
    names = (parameter.name for parameter in node.target._schema.arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}.get(name)
