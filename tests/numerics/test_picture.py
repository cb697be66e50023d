"""The histogram of a value."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensortap._numerics.picture import picture


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.lists(st.sampled_from([1, 3, 9, 12, 64, 384]), min_size=1, max_size=2),
    st.sampled_from(["f2", "f4", "f8", "i4"]),
    st.sampled_from([None, np.nan, -np.inf]),
    st.integers(0, 99),
)
def test_it_spans_the_least_and_the_largest_number(shape, dtype, special, seed):
    random = np.random.default_rng(seed)
    value = (random.standard_t(2, (2, *shape)) * 9).clip(-1e4, 1e4).astype(dtype)
    if special and dtype != "i4":
        value.flat[random.integers(value.size)] = special
    found, numbers = picture(value), value[np.isfinite(value)]
    assert (found.low, found.high) == (numbers.min(), numbers.max())
    assert found.histogram[0] and (found.histogram[-1] or found.low == found.high)
