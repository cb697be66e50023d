"""Finding where eager, left to itself, drifts from a stage that is only rounding differently."""

from __future__ import annotations

from collections.abc import Sequence

from tensortap._compilers.dynamo.stages.alignment import Entry, whole
from tensortap._compilers.dynamo.stages.tracing import Executed
from tensortap._core import arrays
from tensortap._core.findings import Cause, Drift, Growth
from tensortap._numerics import measure, noise


class Drifting:
    """Give `visit` to `traced`, for a second eager run. It fills `drifts`."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.drifts: dict[Entry, Drift] = {}
        self._entries = iter(entries)

    def visit(self, executed: Executed) -> None:
        for tensor in executed.results:
            entry = next(self._entries, None)
            if entry is None or entry.kind != executed.kind:  # a tie chose another branch
                self._entries = iter(())
                return
            parents = (self.drifts[parent] for parent in entry.parents)
            before = self.drifts[entry] = max(parents, key=lambda x: x.error, default=Drift(0))
            if entry.match is None:
                continue
            ours, theirs = arrays.to_numpy(whole(tensor, executed)), entry.match.load()
            if theirs.size != ours.size:
                continue
            after = measure.relative_error(theirs.reshape(ours.shape), ours)
            roundoff = measure.roundoff(ours.dtype) or measure.FLOAT32_ROUNDOFF
            cause: Cause = "tie" if noise.is_whole(ours) else "rounding"
            if "quantize" in entry.kind:
                cause = "quantization"
            factor = after / max(before.error, roundoff)
            growth = Growth(cause, before.error, after, factor, entry.as_operation())
            self.drifts[entry] = before.through(growth, ours.size)
