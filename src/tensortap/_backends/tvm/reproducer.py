"""The frame of a reproducer that compares the VM's outputs with NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensortap._core import arrays
from tensortap._core.findings import Mismatch
from tensortap._core.records import Value
from tensortap._numerics import measure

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


def script_text(
    claim: str, versions: str, imports: Sequence[str], body: Sequence[str], tolerances: str
) -> str:
    """`body` computes `outputs` and `expected`."""
    heading = [f'"""{claim}', "", f"Seen with {versions}.", '"""']
    verdict = _VERDICT.format(tolerances=tolerances)
    return "\n".join([*heading, "", *imports, "", *body, "", verdict])


def tolerances_for(mismatch: Mismatch, expected: Iterable[Value]) -> str:
    """Wide enough for rounding, so that the script passes once the fault is fixed."""
    coarsest = max(measure.roundoff(arrays.to_numpy(value).dtype) for value in expected)
    return f"rtol={max(4 * coarsest, 1e-5):.1g}, atol={max(mismatch.allowed, 1e-6):.2g}"
