"""Arrays of any library behind one set of functions. One of an unknown type is an error."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from tensortap._core import registry
from tensortap._core.errors import Error
from tensortap._core.records import Value

Array: TypeAlias = npt.NDArray[Any]
# The least and the greatest element, and their sum.
RangeAndSum: TypeAlias = tuple[float, float, float]
# In elements. A piece on the host fits a cache. One on a GPU is worth the wait for its results.
_PIECE, _DEVICE_PIECE = 1 << 17, 1 << 23
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")


class Judgeable(Protocol):
    """The attributes of `ndarray` that judging may use on what `on_device` gives."""

    all: Any
    any: Any
    argmax: Any
    astype: Any
    copy: Any
    dtype: Any
    flat: Any
    imag: Any
    item: Any
    itemsize: Any
    max: Any
    mean: Any
    min: Any
    ndim: Any
    ravel: Any
    real: Any
    reshape: Any
    shape: Any
    size: Any
    sum: Any
    tolist: Any
    view: Any

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...


class ArrayType:
    """What can be done with the arrays of one library. This base class is for NumPy's."""

    library = "numpy"

    def is_inexact(self, value: Value) -> bool:
        return float_info(value.dtype) is not None

    def to_numpy(self, value: Value) -> Array:
        return np.asarray(value)

    def on_device(self, value: Value) -> Array:
        return self.to_numpy(value)

    def checksum(self, value: Value) -> int:
        total = 0
        for (piece,) in pieces(self.to_numpy(value)):
            total = zlib.crc32(piece.ravel().view("u1").data, total)
        return total

    def like(self, array: Array, template: Value) -> Value:
        return array if isinstance(array, np.generic) else np.asarray(array)

    def copy(self, value: Value) -> Value:
        return np.array(value) if isinstance(value, np.ndarray) else value

    def widen(self, value: Value) -> Value:
        return np.asarray(value, np.complex128 if value.dtype.kind == "c" else np.float64)

    def cast(self, value: Value, template: Value) -> Value:
        return np.asarray(value, template.dtype)

    def are_surely_same(self, first: Value, second: Value) -> bool:
        """A test for equal bits that is cheaper than converting. False says nothing."""
        return False

    def quick_sum(self, value: Value) -> Value | None:
        """The sum of a floating array as a scalar array, if that is cheap. It may be pending."""
        return None

    def range_and_sum(self, value: Value, size: int) -> RangeAndSum | None:
        """Of an array that is not empty, if it is floating and that is cheap."""
        if value.dtype not in (np.float32, np.float64):
            return None
        with np.errstate(all="ignore"):
            return float(value.min()), float(value.max()), float(value.sum())


_NUMPY = ArrayType()


@functools.lru_cache(256)
def _type_for(cls: type) -> ArrayType | None:
    if issubclass(cls, np.ndarray | np.generic):
        return _NUMPY
    names = ((base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__)
    found = next(filter(None, map(registry.ARRAY_TYPES.get, names)), None)
    return registry.load(found) if found else None


def is_foreign(value: object) -> bool:
    """Whether it is an array of a type that we do not know. A user's is converted on its way in."""
    cls: type = type(value)
    return _type_for(cls) is None and any(hasattr(cls, name) for name in _ARRAY_PROTOCOLS)


def type_of(value: object) -> ArrayType | None:
    """None for what is not an array, such as a number or a list."""
    found = _type_for(type(value))  # type: ignore[arg-type]
    if found is None and is_foreign(value):
        name = f"{type(value).__module__}.{type(value).__name__}"
        raise Error(f"Arrays of type {name} cannot be read. Convert them to NumPy arrays.")
    return found


def is_array(value: object) -> bool:
    return type_of(value) is not None


def is_tensor(value: object) -> bool:
    """Whether it is PyTorch's. Any object may be asked."""
    found = _type_for(type(value))  # type: ignore[arg-type]
    return found is not None and found.library == "torch"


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
    found = type_of(value)
    return found is not None and found.is_inexact(value)


def to_numpy(value: Value) -> Array:
    """The same elements as a NumPy array, sharing memory where that is possible."""
    return (type_of(value) or _NUMPY).to_numpy(value)


def on_device(value: Value) -> Array:
    """Like `to_numpy`, but a large value on a GPU stays there, behind NumPy's interface."""
    return (type_of(value) or _NUMPY).on_device(value)


def checksum(value: Value) -> object:
    """Something small that changes whenever the shape or a bit of an array does."""
    return tuple(value.shape), (type_of(value) or _NUMPY).checksum(value)


def like(array: Array, template: Value) -> Value:
    """A NumPy array as the kind of value that `template` is, on the same device."""
    return (type_of(template) or _NUMPY).like(array, template)


def copy(value: Value) -> Value:
    return (type_of(value) or _NUMPY).copy(value)


def widen(value: Value) -> Value:
    """A floating value in float64, a complex one in complex128, and any other as it is."""
    found = type_of(value)
    return found.widen(value) if found and found.is_inexact(value) else value


def cast_like(value: Value, template: Value) -> Value:
    """Undo `widen`: round a value to the dtype of `template`."""
    found = type_of(value)
    is_widened = found and found.is_inexact(value) and is_inexact(template)
    return found.cast(value, template) if found and is_widened else value


def same_bits(first: Value, second: Value) -> bool:
    """Equality to the last bit, except that all NaNs count as one."""
    if (type_of(first) or _NUMPY).are_surely_same(first, second):
        return True
    a, b = on_device(first), on_device(second)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.dtype.kind == "c":
        return same_bits(a.real, b.real) and same_bits(a.imag, b.imag)
    same = np.array_equal if float_info(a.dtype) is None else _same_floats
    return all(same(x, y) for x, y in pieces(*in_memory_order(a, b)))


def in_memory_order(*values: Array) -> Sequence[Array]:
    """Arrays of one shape, all with their axes in the order in which the first is fast to read."""
    first = values[0]
    if all(isinstance(x, np.ndarray) and x.shape == first.shape for x in values):
        order = sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis]))
        return [x.transpose(order) for x in values]
    return values


def pieces(*values: Array) -> Iterator[Sequence[Array]]:
    """Views of arrays of one shape, in order, so small that working on them takes little memory."""
    first = values[0]
    count = math.ceil(first.size / (_PIECE if isinstance(first, np.ndarray) else _DEVICE_PIECE))
    if count <= 1:
        yield values
    elif count > len(first):
        for row in range(len(first)):
            yield from pieces(*(x[row] for x in values))
    else:
        rows = math.ceil(len(first) / count)
        for start in range(0, len(first), rows):
            yield [x[start : start + rows] for x in values]


def _same_floats(a: Array, b: Array) -> bool:
    differs = a.view(f"i{a.itemsize}") != b.view(f"i{a.itemsize}")
    if not differs.any():
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.all(~differs | (np.isnan(a) & np.isnan(b))))
