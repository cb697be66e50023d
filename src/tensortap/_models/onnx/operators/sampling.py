"""Operators that read between the elements of their input.

Coordinates have the precision of the data, as in a runtime: their rounding is most of the error.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tensortap._core.arrays import Array

_NEAREST: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CUBIC_COEFFICIENT = -0.75


def _neighbours(
    place: Array, cubic: bool, a: float = _CUBIC_COEFFICIENT, shrink: float = 1.0
) -> Iterator[tuple[Array, Array]]:
    """The indices around each place, with their weights. `shrink` below 1 widens the filter."""
    reach = math.ceil((2 if cubic else 1) / shrink)
    for offset in range(1 - reach, reach + 1):
        index = np.floor(place) + offset
        d = np.abs(index - place) * shrink
        if cubic:
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            yield index.astype(np.intp), np.where(d <= 1, near, np.where(d < 2, far, 0))
        else:
            yield index.astype(np.intp), np.maximum(1 - d, 0)


def _places(transformation: str, size: int, resized: int, scale: Array) -> Any:
    i = np.arange(resized, dtype=scale.dtype)
    if transformation == "asymmetric":
        return i / scale
    if transformation == "tf_half_pixel_for_nn":
        return (i + 0.5) / scale
    if transformation in ("align_corners", "pytorch_half_pixel") and resized == 1:
        return i
    if transformation == "align_corners":
        return i * (size - 1) / (resized - 1)
    if transformation == "half_pixel_symmetric":
        return size / 2 * (1 - resized / (scale * size)) + (i + 0.5) / scale - 0.5
    return (i + 0.5) / scale - 0.5


def _targets(
    lengths: Array, scales: Array | None, sizes: Array | None, policy: str
) -> tuple[Array, Array]:
    """The new lengths and the scales."""
    if sizes is None or not sizes.size:
        if scales is None:
            raise ValueError("it has neither scales nor sizes")
        # In float32 even for the float64 reference, whose shapes must be the same.
        resized = np.floor(lengths.astype(np.float32) * scales.astype(np.float32))
        return resized, scales.astype(lengths.dtype)
    ratios = sizes.astype(lengths.dtype) / lengths
    if policy == "stretch":
        return sizes, ratios
    common = ratios.min() if policy == "not_larger" else ratios.max()
    return np.floor(common * lengths + 0.5), np.full_like(ratios, common)


def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = _CUBIC_COEFFICIENT,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    if coordinate_transformation_mode == "tf_crop_and_resize":
        return NotImplemented
    if mode != "nearest" and x.dtype.kind != "f":
        raise ValueError("the specification does not say how interpolated integers are rounded")
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    lengths = np.array([x.shape[axis] for axis in axes], "f8" if x.dtype == "f8" else "f4")
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy)
    for axis, resized, scale in zip(axes, *targets, strict=True):
        size = x.shape[axis]
        if scale == 1 and resized == size:
            continue
        place = _places(coordinate_transformation_mode, size, int(resized), scale)
        if mode == "nearest":
            # Before opset 11 there was no choice, and a shrunken axis rounded up.
            rounding = nearest_mode or ("ceil" if scale < 1 else "floor")
            x = x.take(_NEAREST[rounding](place).astype(np.intp), axis, mode="clip")
            continue
        shrink = min(float(scale), 1.0) if antialias else 1.0
        taps = list(_neighbours(place, mode == "cubic", cubic_coeff_a, shrink))
        if exclude_outside:
            taps = [(index, weight * (index >= 0) * (index < size)) for index, weight in taps]
        total = sum(weight for _, weight in taps) if antialias or exclude_outside else 1
        along = (-1, *[1] * (x.ndim - 1 - axis))
        x = np.asarray(
            sum(x.take(i, axis, mode="clip") * (w / total).reshape(along) for i, w in taps)
        )
    return x


def upsample(x: Array, factors: Array | None = None, *, mode: str = "nearest", **old: Any) -> Any:
    """Also the Resize of opset 10."""
    scales = np.array(old["scales"], np.float32) if factors is None else factors
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=""
    )


def _reflect(index: Array, size: int, align_corners: int) -> Array:
    period = max(2 * size - 2, 1) if align_corners else 2 * size
    folded = index % period
    return np.where(folded < size, folded, period - folded - (0 if align_corners else 1))


def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Any:
    def taps(unit: Array, size: int) -> Iterator[tuple[Array, Array]]:
        place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        nearest = [(np.rint(place).astype(np.intp), np.ones_like(place))]
        for index, weight in nearest if mode == "nearest" else _neighbours(place, "cubic" in mode):
            if padding_mode == "reflection":
                index = _reflect(index, size, align_corners)
            inside = (index >= 0) & (index < size)
            yield index.clip(0, size - 1), weight * inside if padding_mode == "zeros" else weight

    # The grid lists its coordinates from the last axis to the first.
    per_axis = [taps(grid[..., -1 - axis], size) for axis, size in enumerate(x.shape[2:])]
    sample = np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
    channels_last = np.moveaxis(x, 1, -1)
    total: Any = 0
    for corner in itertools.product(*per_axis):
        indices, weights = zip(*corner, strict=True)
        total = total + channels_last[(sample, *indices)] * np.prod(weights, axis=0)[..., None]
    return np.moveaxis(total, -1, 1).astype(x.dtype)
