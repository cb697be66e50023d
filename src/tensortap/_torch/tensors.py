"""PyTorch's tensors as an array type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tensortap._core.arrays import Array, ArrayType, RangeAndSum, dtype_name

_SMALL = 1 << 14  # elements
_SUMMABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64}

# A compiler in use may offer a faster way for some strided tensors, given with their size.
shortcuts: set[Callable[[torch.Tensor, int], RangeAndSum | None]] = set()


class _Tensors(ArrayType):
    library = "torch"

    def is_inexact(self, value: torch.Tensor) -> bool:
        return bool(value.is_floating_point() or value.is_complex())

    def to_numpy(self, value: torch.Tensor) -> Array:
        tensor = value.detach()
        # A quantized subclass, as torchao's weights are, has a `dequantize` of its own.
        if tensor.is_quantized or type(tensor).dequantize is not torch.Tensor.dequantize:
            tensor = tensor.dequantize()
        if hasattr(tensor, "__tensor_flatten__"):  # its numbers are those of its inner tensors
            inner = [self.to_numpy(getattr(tensor, x)) for x in tensor.__tensor_flatten__()[0]]
            return inner[0] if len(inner) == 1 else np.concatenate([x.ravel() for x in inner])
        if tensor.layout != torch.strided:
            tensor = tensor.to_dense()
        tensor = tensor.cpu().resolve_conj().resolve_neg()
        if tensor._is_zerotensor():  # it has no memory
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
        if extended := getattr(ml_dtypes, dtype_name(tensor), None):
            bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
            return np.asarray(_viewed(tensor.view(bits)).view(extended))
        return _viewed(tensor)

    def like(self, array: Array, template: torch.Tensor) -> torch.Tensor:
        array = np.array(array, order="C")
        if hasattr(ml_dtypes, array.dtype.name):
            bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name)).to(template.device)
        return torch.from_numpy(array).to(template.device)

    def copy(self, value: torch.Tensor) -> torch.Tensor:
        return value.detach().clone()

    def widen(self, value: torch.Tensor) -> torch.Tensor:
        return value.cdouble() if value.is_complex() else value.double()

    def cast(self, value: torch.Tensor, dtype: Any) -> torch.Tensor:
        return value.to(dtype)

    def are_surely_same(self, first: torch.Tensor, second: Any) -> bool:
        """A model may have hundreds of small buffers, which are slow to convert."""
        if not (type(first) is type(second) is torch.Tensor):
            return False
        bits = {torch.float32: torch.int32, torch.int64: torch.int64}.get(first.dtype)
        if bits is None or first.dtype != second.dtype or first.numel() > _SMALL:
            return False
        try:
            return bool(first.view(bits).equal(second.view(bits)))
        except RuntimeError:  # sparse, lazily negated, or on two devices
            return False

    def quick_sum(self, value: torch.Tensor) -> torch.Tensor | None:
        return value.detach().sum() if _is_summable(value) else None

    def range_and_sum(self, value: torch.Tensor, size: int) -> RangeAndSum | None:
        if not _is_summable(value):
            return None
        for shortcut in tuple(shortcuts):
            if found := shortcut(value, size):
                return found
        if not value.is_contiguous():  # reducing in memory order is several times faster
            value = value.permute(sorted(range(value.ndim), key=value.stride, reverse=True))
        low, high = value.detach().aminmax()
        return low.item(), high.item(), value.detach().sum().item()


def _is_summable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _SUMMABLE and tensor.layout == torch.strided


def _viewed(tensor: torch.Tensor) -> Array:
    """`Tensor.numpy` would forbid resizing that memory ever again, which FSDP has to do."""
    if type(tensor) is not torch.Tensor or not tensor.numel():
        return np.asarray(tensor.clone().numpy())
    return np.from_dlpack(tensor)


TENSORS = _Tensors()
