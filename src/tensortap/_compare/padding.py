"""What two models compute for padded positions is no result of theirs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import numpy as np

from tensortap._compare import inputs
from tensortap._core import arrays, decoders
from tensortap._core.arrays import Array
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._numerics import measure, results
from tensortap._numerics.matching import LARGEST_ERROR, Matched, conformed


def left_out(matched: Matched, reference: Side) -> Matched:
    """With zeros in the padded positions of the results that differ there."""
    named = inputs.by_name(reference.call, reference)
    if not arrays.is_array(named.get(decoders.MASK)) or f"decoder_{decoders.IDS}" in named:
        return matched
    real = arrays.to_numpy(named[decoders.MASK]) != 0
    if real.ndim != 2 or real.all() or not real.any():
        return matched
    tokens = np.shape(named.get(decoders.IDS, real))[-1]  # the mask has those in the cache too
    expected, actual, blanked = matched.expected, matched.actual, {}
    for name, other in matched.names.items():
        theirs, own = expected[name], actual[other]
        if np.shape(own) != np.shape(theirs) or (kept := _real(name, theirs, real, tokens)) is None:
            continue
        padded = np.broadcast_to(~kept, theirs.shape)
        if not results.agree(conformed(own, theirs)[padded], theirs[padded]):
            blanked[name] = kept
    if blanked:
        reference.notes[f"Not compared: the padded positions of {listing(list(blanked), 3)}."] = (
            None
        )
    cut = dataclasses.replace(matched, kept=blanked).blanked
    expected = {**expected, **{name: cut(name, expected[name]) for name in blanked}}
    actual = {**actual, **{matched.names[x]: cut(x, actual[matched.names[x]]) for x in blanked}}
    return Matched(expected, actual, matched.names, blanked)


@contextlib.contextmanager
def worst_sample_alone(matched: Matched, reference: Side, other: Side) -> Iterator[bool]:
    """Turns both to one sample without its padding, if only the reference has rows for that."""
    named = inputs.by_name(other.call, other)
    real = arrays.to_numpy(named.get(decoders.MASK, np.ones(1))) != 0
    if not (other.drops_padding and matched.names) or real.all():
        yield False
        return

    def error(at: int) -> float:
        both = ((matched.actual[b], matched.expected[a]) for a, b in matched.names.items())
        return max(measure.relative_error(x[at], y[at], LARGEST_ERROR) for x, y in both)

    worst, calls = (
        max(np.flatnonzero(real.any(1)).tolist(), key=error),
        (reference.call, other.call),
    )
    alone = {name: arrays.to_numpy(x)[worst, real[worst]][None] for name, x in named.items()}
    inputs.give(Call((), alone), reference, other)
    try:
        yield True
    finally:
        reference.turn_to(calls[0])
        other.turn_to(calls[1])


def _real(name: str, value: Array, real: Array, tokens: int) -> Array | None:
    """Where it has real tokens, to be broadcast. With two axes it might hold scores for classes."""
    shape = np.shape(value)
    if decoders.is_cache(name):
        is_keys = len(shape) == 4 and shape[::2] == real.shape
        return real[:, None, :, None] if is_keys else None
    has_tokens = len(shape) == 3 and shape[:2] == (len(real), tokens)
    return real[:, -tokens:, None] if has_tokens else None
