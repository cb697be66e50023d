import tracemalloc

import numpy as np
import pytest
import torch
from compilers.onnxruntime.graphs import model_of

import tensortap as tt
from tensortap._core import arrays
from tensortap._core.arrays import same_bits
from tensortap._nonfinite import kinds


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_a_large_copy_is_laid_out_like_a_clone(dtype):
    whole = torch.randn(2, 1024, 1024).to(dtype)
    for value in (whole, whole.permute(2, 0, 1), whole[:, ::2], whole[:1].expand(3, -1, -1)):
        copy = arrays.copy(value)
        assert copy.equal(value) and copy.stride() == value.clone().stride()
        assert copy.data_ptr() % 64 == 0 and copy.data_ptr() != value.data_ptr()


class Foreign:
    """An array of a library that has no `ArrayType`."""

    dtype, shape = np.dtype(np.float32), (2,)

    def __init__(self, *numbers):
        self.numbers = numbers

    def __array__(self, dtype=None, copy=None):
        return np.array(self.numbers, dtype or self.dtype)


@pytest.mark.parametrize(
    "function", [arrays.copy, arrays.widen, arrays.is_array, arrays.to_numpy, kinds.kind_of]
)
def test_an_array_of_an_unknown_type_is_an_error(function):
    with pytest.raises(tt.Error, match=r"Foreign.*NumPy"):
        function(Foreign(1, np.nan))


def test_a_users_array_of_another_type_is_converted_on_its_way_in():
    model = model_of("y = Neg(x)", {"x": np.zeros(2, np.float32)})
    assert tt.load(model, Foreign(1, 2)).run()[0].tolist() == [-1, -2]


def test_an_output_of_another_type_is_compared():
    def model(x):
        return x * 2, Foreign(1, 2 + torch.compiler.is_compiling())

    assert tt.check(model, torch.ones(2), backend="fx", budget=0).verdict == "fault"
