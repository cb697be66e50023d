"""Operators that slide a window over the spatial axes: convolutions and pools."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._core.arrays import Array


@dataclass(frozen=True)
class _Axis:
    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    windows: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the padding, under `ceil_mode`."""
        reach = (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(reach - (self.before + self.size + self.after), 0)

    def tap(self, position: int) -> slice:
        """The element at one position of the kernel, in every window."""
        start = position * self.dilation
        return slice(start, start + self.windows * self.stride, self.stride)


def _last_axes(indices: Iterable[int | slice]) -> Any:
    return (..., *indices)


def _split(total: int, auto_pad: str) -> tuple[int, int]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def _axes(
    x: Array,
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> list[_Axis]:
    rank, axes = x.ndim - 2, []
    for i, (size, kernel) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        span = (kernel - 1) * dilation + 1
        before, after = (pads[i], pads[rank + i]) if pads and auto_pad != "VALID" else (0, 0)
        if auto_pad.startswith("SAME"):
            windows = math.ceil(size / stride)
            before, after = _split(max((windows - 1) * stride + span - size, 0), auto_pad)
        elif ceil_mode and auto_pad != "VALID":
            windows = math.ceil((before + size + after - span) / stride) + 1
            windows -= (windows - 1) * stride >= before + size  # it would start in the padding
        else:
            windows = (before + size + after - span) // stride + 1
        axes.append(_Axis(size, kernel, stride, dilation, before, after, max(windows, 0)))
    return axes


def explicit_pads(x: Array, kernel_shape: Sequence[int], settings: Mapping[str, Any]) -> list[int]:
    """The `pads` that a node's `auto_pad` stands for."""
    geometry = {
        key: settings[key] for key in ("auto_pad", "dilations", "strides") if key in settings
    }
    axes = _axes(x, settings.get("kernel_shape", kernel_shape), **geometry)
    return [*(axis.before for axis in axes), *(axis.after for axis in axes)]


def _taps(x: Array, axes: Sequence[_Axis], fill: Any, beyond: Any = None) -> Iterator[Array]:
    """For each position of the kernel, the elements under it. `beyond` fills the overhang."""
    padding = [(axis.before, axis.after) for axis in axes]
    overhang = [(0, axis.overhang) for axis in axes]
    for margins, value in (padding, fill), (overhang, fill if beyond is None else beyond):
        if any(map(any, margins)):
            x = np.pad(x, [(0, 0), (0, 0), *margins], constant_values=value)
    for positions in itertools.product(*(range(axis.kernel) for axis in axes)):
        yield x[_last_axes(map(_Axis.tap, axes, positions))]


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None:
        y += bias.reshape(-1, *[1] * (y.ndim - 2))
    return y


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Array:
    axes = _axes(x, weight.shape[2:], **geometry)
    filters = weight.reshape(group, len(weight) // group, -1)
    y = np.empty((len(x), len(weight), *(axis.windows for axis in axes)), x.dtype)
    for sample in range(len(x)):  # one at a time, as the columns are many times the input
        taps = list(_taps(x[sample : sample + 1], axes, 0))
        columns = np.stack(taps, axis=2) if len(taps) > 1 else taps[0]
        columns = columns.reshape(group, filters.shape[2], -1)
        np.matmul(filters, columns, out=y[sample].reshape(*filters.shape[:2], columns.shape[2]))
    return _add_bias(y, bias)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Array:
    rank, axes = x.ndim - 2, []
    for i, (size, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        full = (size - 1) * stride + (kernel - 1) * dilation + 1
        full += output_padding[i] if output_padding else 0
        before, after = (pads[i], pads[rank + i]) if pads else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[i - rank] if output_shape else size * stride
            before, after = _split(full - wanted, auto_pad) if full > wanted else (0, full - wanted)
        axes.append(_Axis(full, kernel, stride, dilation, before, after, size))
    channels = (len(x), weight.shape[1] * group)
    y = np.zeros((*channels, *(axis.size - min(axis.after, 0) for axis in axes)), x.dtype)
    grouped = x.reshape(len(x), group, x.shape[1] // group, math.prod(x.shape[2:]))
    for positions in itertools.product(*(range(axis.kernel) for axis in axes)):
        filters = weight[_last_axes(positions)].reshape(group, -1, weight.shape[1])
        part = np.ascontiguousarray(filters.transpose(0, 2, 1)) @ grouped
        y[_last_axes(map(_Axis.tap, axes, positions))] += part.reshape(*channels, *x.shape[2:])
    return _add_bias(y[_last_axes(slice(a.before, a.size - a.after) for a in axes)], bias)


def average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Any:
    axes = _axes(x, **geometry)
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    return sum(_taps(x, axes, 0)) / sum(_taps(ones, axes, count_include_pad, beyond=0))


def lp_pool(x: Array, *, p: float = 2, **geometry: Any) -> Any:
    return sum(_taps(np.abs(x) ** p, _axes(x, **geometry), 0)) ** (1 / p)


def _lowest(x: Array) -> Any:
    return np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf


def max_pool(x: Array, *, storage_order: int = 0, **geometry: Any) -> Array:
    taps = _taps(x, _axes(x, **geometry), _lowest(x))
    peak = next(taps).copy()
    for tap in taps:
        np.maximum(peak, tap, out=peak)
    return peak


def max_pool_with_indices(
    x: Array, *, storage_order: int = 0, **geometry: Any
) -> tuple[Array, Array]:
    axes, peak = _axes(x, **geometry), max_pool(x, **geometry)
    plane = math.prod(x.shape[2:])
    within = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
    places = np.arange(0, x.size, plane).reshape(*x.shape[:2], *[1] * len(axes)) + within
    indices = np.full(peak.shape, -1, np.int64)
    for tap, place in zip(_taps(x, axes, _lowest(x)), _taps(places, axes, -1), strict=True):
        indices = np.where((indices < 0) & ((tap == peak) | (tap != tap)), place, indices)
    return peak, indices
