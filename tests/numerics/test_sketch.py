"""Sketches: what they see, and that those of parts give that of the whole."""

import ml_dtypes
import numpy as np
import pytest

from tensortap._numerics.joining import Parts, Shard
from tensortap._numerics.sketch import sketch_of
from tensortap._numerics.thresholds import SKETCH_ERROR

SHAPES = [(8,), (4, 6), (4, 6, 500), (2048, 768), (8, 150_000), (1_200_000,)]


def parts(*arrays):
    found = Parts(sketch_of(arrays[0]))
    for array in arrays[1:]:
        found.add(sketch_of(array))
    return found


def numbers(shape, seed=0, mean=0.0):
    return np.random.default_rng(seed).normal(mean, size=shape).astype("f4")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_distance_of_sketches_is_about_that_of_their_values(shape):
    x = numbers(shape)
    assert parts(x).gap(parts(x.copy())).is_identical
    assert 1e-4 < parts(x + 1e-3 * numbers(shape, 1)).gap(parts(x)).error < 3e-3
    swapped = np.concatenate([x[1::-1], x[2:]])
    true = np.linalg.norm(swapped - x) / np.linalg.norm(x)
    assert parts(swapped).gap(parts(x)).error > true / 10
    assert parts(-x).gap(parts(x)).error > 0.2


@pytest.mark.parametrize("mean", [0, 100])
@pytest.mark.parametrize("shape", SHAPES)
def test_parts_give_the_whole(shape, mean):
    x, y = numbers(shape, mean=mean), numbers(shape, 1)
    for given, layouts in [
        (np.split(x, 4), {"split"}),
        (np.split(x, 2, -1), {"split"}),
        ([x[::2], x[1::2]], {"shuffled"}),
        ([x - y, y], {"sum"}),
        ([x - y, x + y], {"mean"}),
    ]:
        gap = parts(*given).gap(parts(x))
        assert gap.layout in layouts and gap.error < SKETCH_ERROR, gap


def test_declared_shards_may_come_in_any_order_and_twice():
    x = numbers((4, 6))
    blocks = [(x[r : r + 2, c : c + 3], Shard((r, c), x.shape)) for c in (3, 0) for r in (0, 2)]
    found = Parts(sketch_of(blocks[0][0]), blocks[0][1])
    for block, shard in [*blocks[1:], *blocks]:
        found.add(sketch_of(block), shard)
    assert found.gap(parts(x)).error < SKETCH_ERROR
    found.add(sketch_of(blocks[0][0] + 1), blocks[0][1])
    assert found.gap(parts(x)).error == np.inf


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f8", "c8", "i8", "bool"])
def test_any_dtype(dtype):
    x = (numbers((70, 70)) * 9).round().astype(dtype)
    assert sketch_of(x).norm == pytest.approx(np.linalg.norm(x.astype("c16")))


def test_masks_are_counted_and_tiny_numbers_are_kept():
    x = numbers((70, 70)) * np.float32(1e-25)
    x[0, :3] = np.nan, -np.inf, np.finfo("f4").min
    found = sketch_of(x)
    assert (found.nans, found.infinities) == (1, 2)
    assert found.norm == pytest.approx(np.linalg.norm(x.astype("f8").ravel()[3:]))
