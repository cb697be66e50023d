"""Values on their way into and out of the VM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from tensortap._core import arrays
from tensortap._core.records import Value


def to_vm(value: Value, device: Any) -> Any:
    """The VM gets copies, since a kernel may write to its inputs."""
    if not isinstance(value, tvm.runtime.Tensor) and arrays.is_array(value):
        return tvm.runtime.tensor(arrays.to_numpy(value), device)
    if isinstance(value, list | tuple) and not isinstance(value, tvm_ffi.Shape):
        return [to_vm(item, device) for item in value]
    return value


def from_vm(value: Any) -> Value:
    """A result as NumPy arrays of its own, in tuples where it has several."""
    if isinstance(value, tvm.runtime.Tensor):
        return value.numpy()
    if isinstance(value, tvm_ffi.Array):
        return tuple(from_vm(item) for item in value)
    return value


def lent(value: Any) -> Value:
    """A tensor as a NumPy array that shares its memory, where NumPy can."""
    if not isinstance(value, tvm.runtime.Tensor):
        return value
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):  # another device, or a dtype that NumPy lacks
        return value.numpy()


def leaves(value: Any) -> Iterator[Any]:
    """The items of nested tuples. A shape is one item."""
    if isinstance(value, list | tuple | tvm_ffi.Array) and not isinstance(value, tvm_ffi.Shape):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def as_result(value: Any) -> Value:
    """TVM keeps some integer tensors of a model as shapes or plain numbers."""
    return np.array(value, np.int64) if isinstance(value, tvm_ffi.Shape) else np.asarray(value)
