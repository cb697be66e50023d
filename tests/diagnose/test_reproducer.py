"""The one reproducer template: it fails on the fault, and passes on what is only rounding."""

import numpy as np
import pytest

from tensortap._core.experiments import Code, WrongResult
from tensortap._core.findings import Mismatch
from tensortap._diagnose.reproducer import Reproducer

RIGHT = np.linspace(-1, 1, 9, dtype=np.float32)
MASKED = np.append(RIGHT, np.float32(-1e9))
LEVELS = np.arange(9, dtype=np.int64) + 2**60


def passes(seen, expected, actual):
    """Whether the script that was made for `seen` accepts `actual`."""
    text = Reproducer.of(WrongResult(Mismatch(""), seen, expected, "Wrong.", Code)).text
    try:
        exec(text, {"actual": actual, "expected": expected})
    except SystemExit as stop:
        assert stop.code == 1
        return False
    return True


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (RIGHT * 1.001, RIGHT),
        (RIGHT * 1.05e-9, RIGHT * 1e-9),
        (np.where(MASKED < -1, MASKED * np.float32(1 + 2e-7), MASKED * 1.05), MASKED),
        (RIGHT * np.nan, RIGHT),
        (RIGHT.astype(np.float64), RIGHT),
        (RIGHT[1:], RIGHT),
        (RIGHT * (1 + 1.1j), RIGHT * (1 + 1j)),
    ],
    ids=["slight", "tiny", "masked", "nan", "dtype", "shape", "imaginary"],
)
def test_it_fails_on_the_fault_and_passes_on_rounding(wrong, right):
    assert not passes(wrong, right, wrong)
    assert passes(wrong, right, right * np.float32(1 + 3e-7))


def test_integers_compare_exactly():
    assert not passes(LEVELS + 1, LEVELS, LEVELS + 1)
    assert passes(LEVELS + 1, LEVELS, LEVELS)


def test_stray_memory_that_was_huge_once_does_not_loosen_it():
    assert not passes(np.full_like(RIGHT, 1e30), RIGHT, np.zeros_like(RIGHT))
