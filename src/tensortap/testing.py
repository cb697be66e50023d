"""`check` for test suites."""

from __future__ import annotations

from typing import Any

from tensortap._api import check
from tensortap._report.content import CLEARED
from tensortap._report.report import Report

__all__ = ["assert_compiles_correctly"]


def assert_compiles_correctly(model: Any, inputs: Any, **keywords: Any) -> Report:
    """Raise `AssertionError`, with the report, unless the verdict is `match` or `benign`.

    It takes the arguments of `tensortap.check`, and returns the report.

    >>> from tensortap.testing import assert_compiles_correctly
    >>> _ = assert_compiles_correctly(torch.nn.GELU(), torch.ones(3), backend="fx")
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = check(model, inputs, **keywords)
    if report.verdict not in CLEARED:
        raise AssertionError(f"\n{report}")
    return report
