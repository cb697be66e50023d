"""The range and sum of a float32 buffer in one pass, built by Inductor's C++ toolchain.

PyTorch's two reductions take twice as long, which is much beside a fast convolution.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from collections.abc import Callable

import torch
from torch._inductor import codecache

from tensortap._core.errors import first_line

_SMALLEST = 1 << 14  # elements; a model without larger values is spared the build
_Results = ctypes.c_double * 3
_ARGUMENTS = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, _Results)
_SOURCE = r"""
#include <ATen/cpu/vec/vec.h>
#include <algorithm>

using Vector = at::vec::Vectorized<float>;
constexpr int LANES = Vector::size();
constexpr int BLOCK = 16 * LANES;  // few terms meet in float32, so little is lost

extern "C" void summarize(const float* x, int64_t count, int team, double* results) {
    float low = x[0], high = x[0];
    double sum = 0;
    const int64_t whole = count - count % BLOCK;
    #pragma omp parallel num_threads(team) reduction(+:sum)
    {
        Vector lows(x[0]), highs(x[0]), sums(0.f), lost(0.f);
        #pragma omp for nowait
        for (int64_t start = 0; start < whole; start += BLOCK) {
            Vector part = lost;
            for (int offset = 0; offset < BLOCK; offset += LANES) {
                const Vector value = Vector::loadu(x + start + offset);
                lows = clamp_max(lows, value);
                highs = clamp_min(highs, value);
                part += value;
            }
            const Vector next = sums + part;  // Kahan's summation
            lost = part - (next - sums);
            sums = next;
        }
        float lanes[3][LANES];
        lows.store(lanes[0]), highs.store(lanes[1]), sums.store(lanes[2]);
        #pragma omp critical  // MSVC has no reduction to a minimum
        {
            low = std::min(low, *std::min_element(lanes[0], lanes[0] + LANES));
            high = std::max(high, *std::max_element(lanes[1], lanes[1] + LANES));
        }
        for (float part : lanes[2]) sum += part;
    }
    for (int64_t i = whole; i < count; i++) {
        low = std::min(low, x[i]), high = std::max(high, x[i]), sum += x[i];
    }
    // Rounding hides the order in which the threads finished.
    results[0] = low, results[1] = high, results[2] = static_cast<float>(sum);
}
"""


def range_and_sum(tensor: torch.Tensor, size: int) -> tuple[float, float, float] | None:
    """None for a tensor that is not plainly `size` floats in a row. A NaN shows in the sum."""
    if size < _SMALLEST or type(tensor) is not torch.Tensor or tensor.dtype is not torch.float32:
        return None
    is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    if not (is_dense and tensor.is_cpu) or tensor.is_neg():
        return None
    address, kernel, results = (
        tensor.data_ptr(),
        built(_SOURCE, "summarize", _ARGUMENTS),
        _Results(),
    )
    if not (address and kernel):
        return None
    kernel(address, size, torch.get_num_threads(), results)
    return results[0], results[1], results[2]


@functools.cache
def built(source: str, name: str, arguments: tuple[type, ...]) -> Callable[..., None] | None:
    """A C++ function of ours. None, with a warning, where it cannot be built."""
    if sys.platform == "win32":
        source = source.replace('extern "C"', 'extern "C" __declspec(dllexport)')
    try:
        kernel = getattr(codecache.CppCodeCache.load(source), name)
    except Exception as error:
        warnings.warn(f"Reading large values will be slower: {first_line(error)}", stacklevel=1)
        return None
    kernel.argtypes = arguments
    kernel.restype = None
    return kernel  # type: ignore[no-any-return]
