"""NumPy arrays and torch tensors behind one set of functions, without importing torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tensortap._core.records import Value

Array: TypeAlias = npt.NDArray[Any]
_SMALL, _PIECE = 1 << 14, 1 << 17  # elements


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value)


def dtype_name(value: Value) -> str:
    return str(value.dtype).removeprefix("torch.")


def describe(value: Value) -> str:
    """The dtype and shape, as in `float32[4, 12]`."""
    return f"{dtype_name(value)}{list(value.shape)}" if is_array(value) else type(value).__name__


@functools.cache
def float_info(dtype: np.dtype[Any]) -> Any:
    """The `finfo` of a floating or complex dtype, and None for any other."""
    if dtype.kind in "biuOSU":
        return None
    try:
        return ml_dtypes.finfo(dtype)
    except ValueError:  # int4 and its kin
        return None


def is_inexact(value: Value) -> bool:
    if is_tensor(value):
        return bool(value.is_floating_point() or value.is_complex())
    return is_array(value) and float_info(value.dtype) is not None


def to_numpy(value: Value) -> Array:
    """The same elements as a NumPy array, sharing memory where that is possible."""
    if not is_tensor(value):
        return np.asarray(value)
    torch = sys.modules["torch"]
    tensor = value.detach()
    if tensor.is_quantized or _is_quantized_subclass(tensor):
        tensor = tensor.dequantize()
    if hasattr(tensor, "__tensor_flatten__"):  # its numbers are those of its inner tensors
        inner = [to_numpy(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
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


def _is_quantized_subclass(tensor: Value) -> bool:
    """As torchao's weights are. They define their own `dequantize`."""
    return type(tensor).dequantize is not sys.modules["torch"].Tensor.dequantize


def _viewed(tensor: Value) -> Array:
    """`Tensor.numpy` would forbid resizing that memory ever again, which FSDP has to do."""
    if type(tensor) is not sys.modules["torch"].Tensor or not tensor.numel():
        return np.asarray(tensor.clone().numpy())
    return np.from_dlpack(tensor)


def like(array: Array, template: Value) -> Value:
    """A NumPy array as the kind of value that `template` is, on the same device."""
    if not is_tensor(template):
        return array
    torch = sys.modules["torch"]
    array = np.array(array, order="C")
    if hasattr(ml_dtypes, array.dtype.name):
        bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name)).to(template.device)
    return torch.from_numpy(array).to(template.device)


def copy(value: Value) -> Value:
    if is_tensor(value):
        return value.detach().clone()
    return np.array(value) if isinstance(value, np.ndarray) else value


def widen(value: Value) -> Value:
    """A floating value in float64, a complex one in complex128, and any other as it is."""
    if not is_inexact(value):
        return value
    if is_tensor(value):
        return value.cdouble() if value.is_complex() else value.double()
    return np.asarray(value, np.complex128 if value.dtype.kind == "c" else np.float64)


def cast_like(value: Value, template: Value) -> Value:
    """Undo `widen`: round a value to the dtype of `template`."""
    if not (is_inexact(value) and is_inexact(template)):
        return value
    return value.to(template.dtype) if is_tensor(value) else np.asarray(value, template.dtype)


def same_bits(first: Value, second: Value) -> bool:
    """Equality to the last bit, except that all NaNs count as one."""
    if _are_equal_small_tensors(first, second):
        return True
    a, b = to_numpy(first), to_numpy(second)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if float_info(a.dtype) is None:
        return bool(np.array_equal(a, b))
    if a.dtype.kind == "c":
        return same_bits(a.real, b.real) and same_bits(a.imag, b.imag)
    return all(_same_floats(x, y) for x, y in _pieces(a, b))


def _pieces(a: Array, b: Array) -> Iterator[tuple[Array, Array]]:
    """Views of two arrays of one shape, small enough that comparing them takes little memory."""
    if a.size <= _PIECE:
        yield a, b
    elif len(a) == 1:
        yield from _pieces(a[0], b[0])
    else:
        half = len(a) // 2
        yield from _pieces(a[:half], b[:half])
        yield from _pieces(a[half:], b[half:])


def _same_floats(a: Array, b: Array) -> bool:
    differs = a.view(f"u{a.itemsize}") != b.view(f"u{a.itemsize}")
    if not differs.any():
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.all(~differs | (np.isnan(a) & np.isnan(b))))


def _are_equal_small_tensors(first: Value, second: Value) -> bool:
    """A model may have hundreds of small buffers, which take longer to convert than to compare."""
    torch = sys.modules.get("torch")
    if torch is None or not (type(first) is type(second) is torch.Tensor):
        return False
    bits = {torch.float32: torch.int32, torch.int64: torch.int64}.get(first.dtype)
    if bits is None or first.dtype != second.dtype or first.numel() > _SMALL:
        return False
    try:
        return bool(first.view(bits).equal(second.view(bits)))
    except RuntimeError:  # sparse, lazily negated, or on two devices
        return False
