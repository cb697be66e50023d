"""Comparing the outputs of a compiled fragment with the right ones, here and in a script."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tensortap._core import arrays
from tensortap._core.findings import Mismatch
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.records import Value
from tensortap._numerics import measure
from tensortap._numerics.allowance import margin_for
from tensortap._numerics.judge import judge

_VERDICT = """\
try:
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_equal((got.dtype, got.shape), (want.dtype, want.shape))
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            np.testing.assert_allclose(got.astype(float), want.astype(float), {tolerances})
except AssertionError as error:
    print("MISMATCH", error)
    raise SystemExit(1)
print("OK")
"""


def worst_mismatch(
    operations: Sequence[Operation], reference: Mapping[str, Value], actual: Mapping[str, Value]
) -> Mismatch | None:
    """`reference` has the values that the operations were given."""
    given = {name: reference[name] for name in outside_inputs(operations)}
    deviations = judge(operations, given, actual, stays_half=True).deviations.values()
    wrong = [found.mismatch for found in deviations if found.is_wrong and found.mismatch]
    return max(wrong, key=lambda mismatch: mismatch.severity, default=None)


def script_text(
    claim: str, versions: str, imports: Sequence[str], body: Sequence[str], tolerances: str
) -> str:
    """`body` computes `outputs` and `expected`."""
    heading = [f'"""{claim}', "", f"Seen with {versions}.", '"""']
    verdict = _VERDICT.format(tolerances=tolerances)
    return "\n".join([*heading, "", *imports, "", *body, "", verdict])


def tolerances_for(mismatch: Mismatch, expected: Iterable[Value]) -> str:
    """Wide enough for rounding, so that the script passes once the fault is fixed."""
    inexact = [arrays.to_numpy(value) for value in expected if arrays.is_inexact(value)]
    roundoff = max((measure.roundoff(array.dtype) for array in inexact), default=0.0)
    numbers = (measure.as_real(array) for array in inexact)
    size = max((measure.rms(x[np.isfinite(x)]) for x in numbers), default=0.0)
    relative = margin_for(roundoff) * roundoff
    return f"rtol={2 * relative:.1g}, atol={max(mismatch.allowed, relative * size):.2g}"
