"""What a mix is made from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensortap._compare import inputs
from tensortap._compare.auditing import PairedParts
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._numerics.matching import Matched


@dataclass(frozen=True)
class Compared:
    """Two models and their calls. `matched` and `parts` are of the `worst` one."""

    reference: Side
    other: Side
    backend: str | None
    options: Mapping[str, Any]
    calls: Sequence[Call]
    kept: Sequence[Matched]  # of all calls, where the models have no state
    worst: int
    matched: Matched
    parts: PairedParts

    @property
    def is_quantized(self) -> bool:
        return self.other.narrowness.quantized > self.reference.narrowness.quantized

    def turn_to(self, call: int) -> None:
        inputs.give(self.calls[call], self.reference, self.other)
