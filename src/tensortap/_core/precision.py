"""What a compiler declares about the bits with which its kernels compute."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

# The names of operators that make or read numbers on a grid of 16 bits or fewer.
QUANTIZED = re.compile(r"[Qq]uantize|^Q[A-Z][a-z]|Integer|NBits|Bnb4|FpQ4")
FLOAT32_ROUNDOFF = 2.0**-24
TF32_ROUNDOFF = 2.0**-10  # some kernels cut the bits off, where others round
_CUT_ROUNDOFFS = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}
# A sum in a half type that errs by more has stopped growing, which is not just rounding.
HALF_ACCUMULATION = 64.0


@dataclass(frozen=True)
class ReducedPrecision:
    """A way in which a kernel may be less precise than its dtype suggests."""

    setting: str = ""  # that allows it, as the user spells it
    operand_roundoff: float = 0.0  # to which it may cut float32 operands
    # It may keep partial sums in a half type, and so err by up to this many roundings.
    half_roundings: float = 0.0
    operand_type: str = "TF32"  # that has this roundoff


# A quantized part is judged by its own levels. For a whole model, four bits are the fewest in use.
ON_LEVELS = ReducedPrecision(operand_roundoff=2.0**-4, operand_type="levels")


def operand_roundoff(declared: Iterable[ReducedPrecision | None]) -> float:
    return max((each.operand_roundoff for each in declared if each), default=0.0)


def in_narrower_type(setting: str, dtype: str) -> ReducedPrecision:
    """For kernels that keep all their numbers in that dtype, whatever the model says."""
    return ReducedPrecision(setting, _CUT_ROUNDOFFS[dtype], operand_type=dtype)
