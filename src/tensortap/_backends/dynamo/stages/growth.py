"""Finding where eager, left to itself, drifts from a stage that is only rounding differently."""

from __future__ import annotations

from collections.abc import Sequence

from tensortap._backends.dynamo.stages.alignment import Entry, whole
from tensortap._backends.dynamo.stages.tracing import Executed
from tensortap._core import arrays
from tensortap._core.findings import Audit, Cause, Growth
from tensortap._numerics import measure, noise


class Drift:
    """Give `visit` to `traced`, for a second eager run. It fills `audit`."""

    def __init__(self, entries: Sequence[Entry], audit: Audit) -> None:
        self._entries = iter(entries)
        self._audit = audit
        self._errors: dict[Entry, float] = {}

    def visit(self, executed: Executed) -> None:
        for tensor in executed.results:
            entry = next(self._entries, None)
            if entry is None or entry.kind != executed.kind:  # a tie chose another branch
                self._entries = iter(())
                return
            before = max((self._errors.get(parent, 0.0) for parent in entry.parents), default=0.0)
            self._errors[entry] = before
            ours = arrays.to_numpy(whole(tensor, executed))
            if entry.match is None or (theirs := entry.match.load()).size != ours.size:
                continue
            after = self._errors[entry] = measure.relative_error(theirs.reshape(ours.shape), ours)
            factor = after / max(before, measure.roundoff(ours.dtype) or measure.FLOAT32_ROUNDOFF)
            cause: Cause = "rounding"
            if noise.is_whole(ours):
                cause = "tie"
            if "quantize" in entry.kind:
                cause = "quantization"
            self._audit.note(Growth(cause, before, after, factor, entry.as_operation()))
