"""The frame of a reproducer that compares the VM's outputs with NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence

from tensortap._core.findings import Mismatch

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
    claim: str, versions: str, imports: Sequence[str], body: Sequence[str], mismatch: Mismatch
) -> str:
    """`body` computes `outputs` and `expected`."""
    tolerances = f"rtol=1e-4, atol={max(mismatch.allowed, 1e-6):.2g}"
    heading = [f'"""{claim}', "", f"Seen with {versions}.", '"""']
    verdict = _VERDICT.format(tolerances=tolerances)
    return "\n".join([*heading, "", *imports, "", *body, "", verdict])
