"""A kernel that compares two float32 arrays binade by binade, built by Inductor's C++ toolchain."""

from __future__ import annotations

from ctypes import c_float, c_int, c_int64, c_void_p

import numpy as np
import torch

from tensortap._compilers.inductor.one_pass import built
from tensortap._core.arrays import Array
from tensortap._numerics.binades import Table

_SOURCE = r"""
#include <algorithm>
#include <cstdint>
#include <cstring>

typedef double Doubles __attribute__((vector_size(32)));
typedef float Floats __attribute__((vector_size(16)));
typedef int32_t Bits __attribute__((vector_size(16)));
constexpr int WAYS = 4;  // neighbours go to different rows, so that none waits for the last
constexpr int ROWS = 256 * WAYS;

static inline Floats magnitudes(Floats x) { return (Floats)((Bits)x & INT32_MAX); }

extern "C" void tabulate(
    const float* actual, const float* expected, int64_t count, float tolerance, int team,
    double (*tables)[256][8]
) {
    #pragma omp parallel for num_threads(team)
    for (int member = 0; member < team; member++) {
        Doubles sums[ROWS] = {};
        Floats peaks[ROWS] = {};
        const int64_t end = count * (member + 1) / team;
        for (int64_t i = count * member / team; i < end; i++) {
            uint32_t own, bits;
            std::memcpy(&own, actual + i, 4), std::memcpy(&bits, expected + i, 4);
            const int row = (bits >> 23 & 255) * WAYS + (i & (WAYS - 1));
            const Floats e = {expected[i], expected[i], expected[i], expected[i]};
            const Floats found = magnitudes(e - actual[i] * Floats{0, 1, 1, 0});
            const Floats over = found - magnitudes(e) * Floats{0, 0, tolerance, 0};
            const Floats terms = found * Floats{1, 1, 0, 0} + Floats{0, 0, 1, 0};
            const Doubles wide = __builtin_convertvector(terms, Doubles);
            sums[row] += wide * wide;
            peaks[row] = over > peaks[row] ? over : peaks[row];
            if ((own << 1 == 0) & (own != bits)) sums[row] += Doubles{0, 0, 0, 1};
        }
        for (int row = 0; row < ROWS; row++) {
            double* out = tables[member][row / WAYS];
            for (int k = 0; k < 4; k++) {
                out[k] += sums[row][k];
                out[4 + k] = std::max<double>(out[4 + k], peaks[row][k]);
            }
        }
    }
}
"""
_ARGUMENTS = (c_void_p, c_void_p, c_int64, c_float, c_int, c_void_p)


def tabulate(actual: Array, expected: Array, tolerance: float) -> Table | None:
    if not (kernel := built(_SOURCE, "tabulate", _ARGUMENTS)):
        return None
    tables = np.zeros((torch.get_num_threads(), 256, 8))
    addresses = actual.ctypes.data, expected.ctypes.data
    kernel(*addresses, expected.size, tolerance, len(tables), tables.ctypes.data)
    return Table(*tables[..., :4].sum(0).T, *tables[..., 4:7].max(0).T)
