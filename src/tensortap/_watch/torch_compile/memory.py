"""The memory behind a tensor. Imports no framework."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from tensortap._core import arrays


def memory_of(value: Any) -> object:
    return value.untyped_storage() if _is_strided(value) else None


def _is_strided(value: Any) -> bool:
    return arrays.is_tensor(value) and value.layout == sys.modules["torch"].strided


def is_readable(value: Any) -> bool:
    """FSDP takes the memory away from a weight between its uses, and reading it would crash."""
    if not _is_strided(value):
        return True
    return not value.is_meta and (value.untyped_storage().nbytes() > 0 or value.numel() == 0)


def local_parts(value: Any) -> Iterator[Any]:
    """What this rank holds of a value and can read now. Looking at a DTensor would communicate."""
    if not arrays.is_tensor(value):
        yield value
    elif hasattr(value, "__tensor_flatten__"):
        if getattr(value, "completed", True):  # else a collective is still writing to it
            for field in value.__tensor_flatten__()[0]:
                yield from local_parts(getattr(value, field))
    elif value.is_nested:
        yield from value.unbind()
    elif is_readable(value) and not _is_transformed(value):
        yield value


def _is_transformed(tensor: Any) -> bool:
    return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))


def exact_copy(value: Any) -> Any:
    """A copy with the same strides, since compiled code accepts no others."""
    if not (_is_strided(value) and is_readable(value)):
        return value
    value = value.detach()
    if value.is_contiguous():
        return value.clone()
    shape, strides = value.shape, value.stride()
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return value.as_strided((span,), (1,)).clone().as_strided(shape, strides)
