"""The quantized operations of an eager run, known by the dtypes that they yield."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from tensortap._core.graph import Operation
from tensortap._core.levels import Dither, OnLevels, are_levels
from tensortap._core.records import Value
from tensortap._models.pytorch import objects

_PACKED = 0x11  # the lowest bits of two numbers in a byte


def is_quantized(module: torch.nn.Module) -> bool:
    """PyTorch's own quantized layers hide their weights, and torchao's wrap them."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    parts = (x for tensor in own for _, x in objects.parts_of("", tensor))
    has_levels = any(map(objects.is_wrapper, own)) and any(map(holds_levels, parts))
    has_levels |= any(x.dtype == torch.int8 and x.ndim > 1 for x in own)
    return has_levels or ".quantized" in type(module).__module__


def holds_levels(tensor: torch.Tensor) -> bool:
    return bool(tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.ndim > 1)


def declared(op: Operation, dtype: torch.dtype) -> OnLevels:
    """For an operation that yields levels: a stored weight, or a cast of what was rounded."""
    bits = _PACKED if dtype == torch.uint8 and not op.inputs else 1
    return OnLevels(functools.partial(_dithered, op, bits))


def _dithered(op: Operation, bits: int, inputs: Sequence[Value], dither: Dither) -> list[Value]:
    return [dither.flipped(x, bits) if are_levels(x) else x for x in op.evaluate(inputs, False)]
