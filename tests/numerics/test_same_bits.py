import tracemalloc

import numpy as np
import pytest

from tensortap._core.arrays import same_bits


@pytest.mark.parametrize("shape", [(), (5,), (3_000_001,), (1, 3, 1_000_001)])
@pytest.mark.parametrize("order", "CF")
def test_only_the_payload_of_a_nan_may_differ(shape, order):
    first, second = np.zeros(shape, np.float32), np.zeros(shape, np.float32, order)
    assert same_bits(first, second)
    second.flat[-1] = -0.0
    assert not same_bits(first, second)
    first.flat[-1], second.flat[-1] = np.nan, -np.float32(np.nan)
    assert same_bits(first, second)


def test_large_values_are_compared_in_little_memory():
    first = np.zeros((1, 512, 32768), np.float32)
    second = first.copy()
    second.flat[-1] = 1
    tracemalloc.start()
    try:
        assert not same_bits(first, second)
        assert tracemalloc.get_traced_memory()[1] < first.nbytes / 8
    finally:
        tracemalloc.stop()
