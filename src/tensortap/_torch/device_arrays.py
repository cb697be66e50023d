"""A tensor behind NumPy's interface, so that judging it brings only numbers back from its GPU.

What a device has no kernel or no memory for, and what is not listed here, NumPy does on the host.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tensortap._core import arrays
from tensortap._core.arrays import Array, ArrayType, Judgeable

MOST_ON_HOST = 1 << 13  # elements; fewer are quicker to fetch than to wait for many times


def as_array(tensor: torch.Tensor) -> Any:
    if tensor.numel() <= MOST_ON_HOST:
        return arrays.to_numpy(tensor)
    wrapped: Judgeable = DeviceArray(tensor)
    return wrapped


def _dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def _promoted(*operands: Any) -> list[torch.Tensor]:
    """Tensors of the one dtype that NumPy would compute in."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    kinds = (arrays.dtype_name(x) if isinstance(x, torch.Tensor) else x for x in operands)
    common = _dtype(np.result_type(*kinds))
    fill = functools.partial(torch.full, (), dtype=common, device=tensors[0].device)
    return [x.to(common) if isinstance(x, torch.Tensor) else fill(x) for x in operands]


def _elementwise(name: str) -> Callable[..., torch.Tensor]:
    return lambda *operands: getattr(torch, name)(*_promoted(*operands))


def _array_equal(first: torch.Tensor, second: torch.Tensor, equal_nan: bool = False) -> bool:
    if first.shape != second.shape:
        return False
    a, b = _promoted(first, second)
    return bool(((a == b) | (a.isnan() & b.isnan())).all() if equal_nan else a.equal(b))


def _max(tensor: torch.Tensor, axis: Any = (), initial: float | None = None) -> torch.Tensor:
    return tensor.amax(axis) if initial is None else tensor.amax(axis).clamp(min=initial)


def _einsum(subscripts: str, *operands: torch.Tensor) -> torch.Tensor:
    if subscripts != "i,i->":
        raise NotImplementedError
    return torch.mul(*operands).sum()  # a dot product would heed TF32 and autocast


_SAME_NAMES = """absolute add bitwise_and bitwise_or divide greater greater_equal isfinite isinf
    isnan isposinf less less_equal maximum multiply negative not_equal sign signbit subtract"""
_OTHER_NAMES = {"equal": "eq", "invert": "bitwise_not", "right_shift": "bitwise_right_shift"}
_IN_TORCH: Mapping[Any, Callable[..., Any]] = {
    **{getattr(np, name): _elementwise(name) for name in _SAME_NAMES.split()},
    **{getattr(np, name): _elementwise(theirs) for name, theirs in _OTHER_NAMES.items()},
    np.all: torch.all,
    np.allclose: torch.allclose,
    np.any: torch.any,
    np.argmax: lambda x: (x.byte() if x.dtype == torch.bool else x).argmax(),
    np.array_equal: _array_equal,
    np.array_split: torch.tensor_split,
    np.bincount: torch.bincount,
    np.copy: torch.clone,
    np.count_nonzero: torch.count_nonzero,
    np.einsum: _einsum,
    np.flatnonzero: lambda x: x.ravel().nonzero().ravel(),
    np.max: _max,
    np.mean: lambda x, dtype: x.mean(dtype=_dtype(dtype)),
    np.min: torch.min,
    np.nan_to_num: torch.nan_to_num,
    np.ndarray.astype: lambda x, dtype, copy=True: x.to(_dtype(dtype), copy=copy),
    np.ndarray.reshape: torch.Tensor.reshape,
    np.ndarray.view: lambda x, dtype: x.view(_dtype(dtype)),
    np.ones_like: torch.ones_like,
    np.ravel: torch.ravel,
    np.sum: torch.sum,
    np.where: lambda test, x, y: torch.where(test, *_promoted(x, y)),
    np.zeros_like: lambda x, dtype=None: torch.zeros_like(x, dtype=dtype and _dtype(dtype)),
    operator.getitem: operator.getitem,
}


def _as_tensors(args: Sequence[Any]) -> Any:
    template = next(x.tensor for x in tree_leaves(args) if isinstance(x, DeviceArray))

    def as_tensor(x: Any) -> Any:
        is_array = isinstance(x, DeviceArray | np.ndarray | np.floating)
        return arrays.like(x, template) if is_array else x

    return tree_map(as_tensor, args)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if function in _IN_TORCH:
        with contextlib.suppress(RuntimeError, TypeError, AttributeError):
            result = _IN_TORCH[function](*_as_tensors(args), **kwargs)
            return tree_map_only(
                torch.Tensor, lambda x: as_array(x) if x.ndim else as_array(x)[()], result
            )
    args, kwargs = tree_map_only(DeviceArray, np.asarray, (args, kwargs))
    return function(*args, **kwargs)


def _method(function: Any) -> Any:
    return lambda *args, **kwargs: _call(function, *args, **kwargs)


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    """The part of `ndarray` that judging uses. An operator like `|=` makes a new array."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.dtype = np.dtype(arrays.dtype_name(tensor))
        self.shape = tuple(tensor.shape)
        self.size, self.ndim, self.itemsize = tensor.numel(), tensor.ndim, self.dtype.itemsize

    all, any, argmax, copy, max, mean, min, ravel, sum = map(
        _method, [np.all, np.any, np.argmax, np.copy, np.max, np.mean, np.min, np.ravel, np.sum]
    )
    astype, reshape, view = map(_method, [np.ndarray.astype, np.ndarray.reshape, np.ndarray.view])
    item, tolist = map(_method, [np.ndarray.item, np.ndarray.tolist])
    flat, real, imag = map(property, map(_method, [np.ravel, np.real, np.imag]))
    __getitem__ = _method(operator.getitem)

    def __len__(self) -> int:
        return len(self.tensor)

    def __setitem__(self, index: Any, value: Any) -> None:
        operator.setitem(*_as_tensors([self, index, value]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(arrays.to_numpy(self.tensor), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)
        return _call(ufunc if method == "__call__" else getattr(ufunc, method), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _call(function, *args, **kwargs)


class _DeviceArrays(ArrayType):
    def on_device(self, value: DeviceArray) -> Any:
        return value

    def are_surely_same(self, first: DeviceArray, second: Any) -> bool:
        own = arrays.type_of(first.tensor)
        return bool(own and own.are_surely_same(first.tensor, getattr(second, "tensor", None)))


DEVICE_ARRAYS = _DeviceArrays()
