"""Running a step's source operations again, from the inputs that the step really saw."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tensortap._core.errors import first_line, is_out_of_memory
from tensortap._core.graph import Operation
from tensortap._core.records import Value

RANDOM = "draws random numbers"
OUT_OF_MEMORY = "there was not enough memory for its reference"

Runner = Callable[[Operation, Sequence[Value]], Sequence[Value]]


class DrawsRandomNumbers(Exception):
    """Raised by an operation that turns out to be random only when it runs."""


def natively(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
    return op.evaluate(inputs, False)


@dataclass
class Replay:
    """The values of a replay, its inputs included."""

    values: dict[str, Value]
    # Why each value that could not be computed could not. It may still be in `values`, adopted.
    gaps: dict[str, str] = field(default_factory=dict)

    def computed(self, name: str) -> bool:
        return name in self.values and name not in self.gaps

    def advance(self, op: Operation, observed: Mapping[str, Value], run: Runner = natively) -> None:
        """Evaluate `op`. Where it has no answer, go on from the observed value, if any."""
        reason = _obstacle(op, self)
        if reason is None:
            try:
                with np.errstate(all="ignore"):
                    outputs = run(op, [self.values[name] for name in op.inputs])
                self.values.update(zip(op.outputs, outputs, strict=True))
                return
            except DrawsRandomNumbers:
                reason = RANDOM
            except Exception as error:
                reason = f"the reference cannot run {op.kind} ({first_line(error)})"
                reason = OUT_OF_MEMORY if is_out_of_memory(error) else reason
        for name in op.outputs:
            self.gaps[name] = reason
            if name in observed:
                self.values[name] = observed[name]

    def in_full(self, operations: Sequence[Operation]) -> dict[str, Value]:
        """Its values, and those of `operations` that were let go, computed again."""
        known = {*self.values, *self.gaps}
        dropped = [op for op in operations if not known.issuperset(op.outputs)]
        return {**replay(dropped, self.values, {}).values, **self.values}


def replay(
    operations: Sequence[Operation],
    inputs: Mapping[str, Value],
    observed: Mapping[str, Value],
    run: Runner = natively,
) -> Replay:
    result = Replay(dict(inputs))
    for op in operations:
        result.advance(op, observed, run)
    return result


def _obstacle(op: Operation, so_far: Replay) -> str | None:
    if op.nature == "random":
        return RANDOM
    if op.nature == "opaque":
        return f"{op.kind} cannot be replayed"
    for name in op.inputs:
        if name not in so_far.values:
            return so_far.gaps.get(name, f"its input {name} was not observed")
    return None
