"""Running PyTorch code with other roundings, in its own dtypes."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._models.pytorch import traits


class Jitter(TorchDispatchMode):  # type: ignore[misc]
    """The mode that moves each sum by its last bit, so that all that follows rounds differently."""

    supports_higher_order_operators = True

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._signs = itertools.cycle((*[-1] * trial, 1, -1))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        is_new = isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable
        if is_new and traits.sums(op.__name__.partition(".")[0]) and _is_dense_float(first):
            first.mul_(1 + next(self._signs) * torch.finfo(first.dtype).eps)
        return result


def _is_dense_float(value: Any) -> bool:
    is_float = type(value) is torch.Tensor and value.is_floating_point() and value.itemsize > 1
    return is_float and value.layout == torch.strided and 0 not in value.stride()
