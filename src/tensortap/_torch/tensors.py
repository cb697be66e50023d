"""PyTorch's tensors as an array type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from tensortap._core import devices
from tensortap._core.arrays import Array, ArrayType, RangeAndSum, dtype_name
from tensortap._torch import compat, device_arrays

GPUS = {"cuda", "xpu"}  # the device types on which values are judged. MPS shares the host's memory.
_SMALL = 1 << 14  # elements
_PIECE = 1 << 22  # elements
_FRESHLY_MAPPED = 1 << 20  # elements
_ALIGNMENT = 64  # bytes, as PyTorch's own: a library's order of summation may depend on it
_MIXER = 0x2545F4914F6CDD1D  # any large odd number
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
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
            return np.asarray(_viewed(_bits(tensor)).view(extended))
        return _viewed(tensor)

    def on_device(self, value: torch.Tensor) -> Any:
        return device_arrays.as_array(value.detach()) if _stays(value) else self.to_numpy(value)

    def checksum(self, value: torch.Tensor) -> int:
        if not _stays(value):
            return super().checksum(value)
        bits, total = _bits(value.detach()).reshape(-1), 0
        for start in range(0, len(bits), _PIECE):
            piece = bits[start : start + _PIECE]
            weights = torch.arange(start + 1, start + 1 + len(piece), device=bits.device) * _MIXER
            terms = ((weights ^ (weights >> 29)) | 1) * piece  # these wrap around
            total += (terms ^ (terms >> 31)).sum()
        return int(total)

    def like(self, array: Any, template: torch.Tensor) -> torch.Tensor:
        if isinstance(array, device_arrays.DeviceArray):
            return array.tensor.to(template.device)
        array = np.array(array, order="C")
        if hasattr(ml_dtypes, array.dtype.name):
            bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name)).to(template.device)
        tensor = torch.from_numpy(array)
        is_wide = tensor.dtype in (torch.float64, torch.complex128)
        return tensor.to(device_for_float64(template.device) if is_wide else template.device)

    def copy(self, value: torch.Tensor) -> torch.Tensor:
        tensor = value.detach()
        is_large = _is_plain(tensor) and tensor.is_cpu and tensor.numel() >= _FRESHLY_MAPPED
        if not is_large or compat.functorch.is_functorch_wrapped_tensor(tensor):
            return tensor.clone()
        # NumPy asks for huge pages. Faulting in small ones takes five times as long as the copy.
        memory = np.empty(tensor.nbytes + _ALIGNMENT, np.uint8)
        aligned = torch.from_numpy(memory[-memory.ctypes.data % _ALIGNMENT :][: tensor.nbytes])
        strides = torch.empty_like(tensor, device="meta").stride()
        return aligned.view(tensor.dtype).as_strided(tensor.shape, strides).copy_(tensor)

    def widen(self, value: torch.Tensor) -> torch.Tensor:
        moved = value.to(device_for_float64(value.device))
        return moved.cdouble() if value.is_complex() else moved.double()

    def cast(self, value: torch.Tensor, template: torch.Tensor) -> torch.Tensor:
        return value.to(template.dtype).to(template.device)

    def are_surely_same(self, first: torch.Tensor, second: Any) -> bool:
        """A model may have hundreds of small buffers, which are slow to convert."""
        if not (type(first) is type(second) is torch.Tensor and first.dtype == second.dtype):
            return False
        is_small = first.dtype in (torch.float32, torch.int64) and first.numel() <= _SMALL
        try:
            return (is_small or _stays(first)) and bool(_bits(first).equal(_bits(second)))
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
        total = value.detach().sum()
        if is_on_gpu(value):  # each read waits for the device
            return tuple(torch.stack([low, high, total]).tolist())
        return low.item(), high.item(), total.item()


def is_on_gpu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type in GPUS


def device_for_float64(device: torch.device) -> torch.device:
    return device if devices.has_float64(device) else torch.device("cpu")


def _stays(tensor: torch.Tensor) -> bool:
    return is_on_gpu(tensor) and _is_plain(tensor) and devices.has_float64(tensor.device)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it holds real numbers that can be read just as they are stored."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    is_odd = tensor.is_quantized or tensor.is_nested or tensor.is_complex()
    return tensor.layout == torch.strided and not (is_lazy or is_odd)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.element_size()])


def _is_summable(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _SUMMABLE and tensor.layout == torch.strided


def _viewed(tensor: torch.Tensor) -> Array:
    """`Tensor.numpy` would forbid resizing that memory ever again, which FSDP has to do."""
    if type(tensor) is not torch.Tensor or not tensor.numel():
        return np.asarray(tensor.clone().numpy())
    return np.from_dlpack(tensor)


TENSORS = _Tensors()
