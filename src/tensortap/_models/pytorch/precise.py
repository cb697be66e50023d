"""Running PyTorch code in float64 without touching its weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensortap._core import devices
from tensortap._core.errors import is_out_of_memory
from tensortap._models.pytorch import origins
from tensortap._torch.tensors import device_for_float64

_WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_MOST_WIDENED = 1 << 21  # elements of a product's weights at a time


def written_arguments(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator's schema says it writes to, lists flattened."""
    written: list[Any] = []
    for position, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(parameter.name)
            written.extend(given if isinstance(given, list | tuple) else [given])
    return [argument for argument in written if argument is not None]


class InFloat64(TorchDispatchMode):  # type: ignore[misc]
    """Widens each operator's operands as it runs, so that no float64 copy of a model exists."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or op.is_view or _is_gradient_cast(op):
            return op(*args, **kwargs)
        if written := list(filter(_cannot_be_wide, written_arguments(op, args, kwargs))):
            # Memory that others may see keeps its dtype, and the other operands must follow.
            args, kwargs = tree_map(lambda x: _narrow(x, written[0]), (args, kwargs))
            return op(*args, **kwargs)
        if op is torch.ops.aten.mm.default and args[1].numel() > _MOST_WIDENED:
            return _product_in_pieces(*args)
        wide_args, wide_kwargs = tree_map(_widen, (args, kwargs))
        try:
            return op(*wide_args, **wide_kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # It has no float64 kernel.
            tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
            single = torch.empty(0, device=next((x.device for x in tensors if not x.is_cpu), "cpu"))
            args, kwargs = tree_map(lambda x: _narrow(x, single), (args, kwargs))
            return op(*args, **kwargs)


class _MatchingOperands(TorchFunctionMode):  # type: ignore[misc]
    """Functions like conv2d refuse mixed dtypes before any operator sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_mixed = any(tensor.dtype in _WIDER.values() for tensor in tensors)
        is_mixed &= func is not torch.nn.functional.linear  # its product is widened in pieces
        if (
            is_mixed
            and not name.endswith(("_", "backward", "grad"))
            and "out" not in (kwargs or {})
        ):
            args, kwargs = tree_map_only(torch.Tensor, _widen, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def model_in_float64() -> Iterator[None]:
    with warnings.catch_warnings(action="ignore"), _MatchingOperands(), InFloat64():
        yield


def _cannot_be_wide(target: Any) -> bool:
    is_tensor = isinstance(target, torch.Tensor)
    return is_tensor and (target.dtype in _WIDER or not devices.has_float64(target.device))


def _product_in_pieces(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """The weights of a language model's head can outweigh everything else."""
    left, columns = _widen(left), max(1, _MOST_WIDENED // len(right))
    product = left.new_empty(len(left), right.shape[1])
    for part, piece in zip(product.split(columns, 1), right.split(columns, 1), strict=True):
        part.copy_(left @ _widen(piece))
    return product


def _is_gradient_cast(op: Any) -> bool:
    """Autograd casts each gradient to the dtype of its input, and checks that it was obeyed.

    What a checkpoint recomputes in the backward pass records gradients, and is not such a cast.
    """
    is_backward = origins.autograd_node() is not None and not torch.is_grad_enabled()
    return op is torch.ops.aten._to_copy.default and is_backward


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    # Where a device has no float64, the operator runs on the host, with all of its operands.
    if isinstance(value, torch.device):
        return device_for_float64(value)
    if isinstance(value, torch.Tensor):
        moved = value if devices.has_float64(value.device) else value.cpu()
        return moved.to(_WIDER[value.dtype]) if value.dtype in _WIDER else moved
    return value


def _narrow(value: Any, template: torch.Tensor) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    narrowed = value.to(template.dtype) if value.dtype == _WIDER.get(template.dtype) else value
    return narrowed if devices.has_float64(template.device) else narrowed.to(template.device)
