"""Runs of the other model on its own values: how it drifts, and which places reach its results."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tensortap._compare.layouts import is_numbers
from tensortap._compare.walk import DifferingParts, Walk
from tensortap._core.dataflow import natively, stream
from tensortap._core.findings import Drift
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._numerics import measure, noise
from tensortap._numerics.audit import amplifier
from tensortap._numerics.matching import LARGEST_ERROR, conformed
from tensortap._numerics.thresholds import EXPLAINED_SHARE, margin_for


def drifts_of(walk: Walk) -> dict[str, Drift]:
    """How far each paired value is from the reference's when nothing is replaced."""
    pairs, flow, found = walk.pairs, walk.pairs.flow, dict[str, Drift]()
    known = {*flow.inputs, *pairs.pairs}
    for name, value in stream(flow.source, pairs.pairs, flow.inputs):
        layout = pairs.pairs[name].layout
        expected, value = (
            layout.apply(pairs.store[pairs.pairs[name].counterpart]),
            layout.shared(value),
        )
        behind = [op for op in flow.source.behind([name], known) if op.outputs[0] in flow.variables]
        if behind and is_numbers(value):
            before = Drift.largest(found.get(x) for op in behind for x in op.inputs)
            error = measure.relative_error(conformed(value, expected), expected)
            is_tie = error > 0 and noise.is_whole(expected)
            found[name] = before.after_step(
                error,
                value.size,
                pairs.run.coarsest(x for op in behind for x in op.outputs),
                behind[-1] if is_tie else amplifier(behind),
                cause="tie" if is_tie else "rounding",
            )
    return found


def harmless_places(
    walk: Walk, places: Sequence[DifferingParts], errors: Mapping[str, float]
) -> int:
    """How many places come before the first that reaches a result.

    `errors` has those of the differing results, by their values. A place is mended only in its
    wrong elements, so that one in a padded row changes no bit of the others.
    """
    flow, run = walk.pairs.flow, walk.pairs.run
    last = next((at for at, x in enumerate(places) if x.pair.name in errors), len(places))
    if not last:
        return 0
    as_written = _mended(walk, (), errors)

    def least(name: str) -> float:
        roundoff = run.coarsest(x for op in flow.source.behind([name]) for x in op.outputs)
        return max(EXPLAINED_SHARE * min(errors[name], 1.0), margin_for(roundoff) * roundoff)

    def reaches(at: int) -> bool:
        mended = _mended(walk, places[: at + 1], errors).items()
        moves = {k: measure.relative_error(x, as_written[k], LARGEST_ERROR) for k, x in mended}
        return any(move > least(name) for name, move in moves.items())

    return 0 if reaches(0) else bisect.bisect_left(range(last), True, 1, key=reaches)


def _mended(
    walk: Walk, places: Sequence[DifferingParts], names: Collection[str]
) -> dict[str, Value]:
    pairs, by_name = walk.pairs, {place.pair.name: place for place in places}

    def mended(name: str, value: Value) -> Value:
        if (place := by_name.get(name)) is None or np.shape(value) != place.pair.layout.shape:
            return value
        layout = place.pair.layout
        if (shared := layout.shared(value)).shape != place.wrong.shape:
            return value
        return layout.onto(value, np.where(place.wrong, pairs.shared(place.pair), shared))

    def run(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        return list(map(mended, op.outputs, natively(op, inputs)))

    inputs = {name: mended(name, value) for name, value in pairs.flow.inputs.items()}
    found, rows = stream(pairs.flow.source, names, inputs, run), walk.result_rows
    return {name: rows[name].shared(value) if name in rows else value for name, value in found}
