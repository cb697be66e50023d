"""The reference's weights in place of those of which the other model stores a rounded copy.

With them, the two models can be held to each other as strictly as if nothing were rounded. Each
copy is held to its original apart from that, by the levels of its type.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._compare.layouts import is_numbers
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Dataflow, Mend, constant, is_stored
from tensortap._core.graph import Operation, Source
from tensortap._core.levels import Dither, OnLevels, RoundedWeight
from tensortap._core.progress import announce
from tensortap._core.records import Value
from tensortap._numerics import measure
from tensortap._numerics.thresholds import LEVEL_SHARE

_NEAREST = 16  # of the reference's weights, in the order of their use, that are tried for one
_PROBES, _COLUMNS = 8, 512  # the rows by which a weight is recognized, and the columns for a row
_RESEMBLES = 0.9  # a relative error; one bit leaves 0.6, and unrelated rows have 1.4
_MOST_SEARCHED = 1 << 29  # pairs of rows
_AT_A_TIME = 1 << 20  # elements
_LEAST_SCALE = 2.0**-24  # that float16 holds
_ON_PURPOSE = 0.25  # a change of scale from which a converter may have folded a factor in


@dataclass(frozen=True, eq=False)
class Original:
    """Where the reference has the rows of a rounded weight."""

    flow: Dataflow
    name: str
    is_transposed: bool
    order: Array | None = None  # of its rows in the copy, if that is another
    # The rows of the copy that are further from it than rounding explains.
    unlike: Array = dataclasses.field(default_factory=lambda: np.empty(0, int))

    def rows(self) -> Array:
        weight = self.flow.constant(self.name)
        weight = weight.swapaxes(-1, -2) if self.is_transposed else weight
        rows = weight.reshape(-1, weight.shape[-1])
        return np.asarray(rows if self.order is None else rows[self.order])

    def in_place_of(self, copy: RoundedWeight) -> Array:
        rows = self.rows().astype(np.float32, copy=bool(self.unlike.size))
        if self.unlike.size:
            rows[self.unlike] = copy[self.unlike]
        return rows.reshape(copy.shape)


def originals_of(own: Dataflow, theirs: Dataflow) -> dict[str, Original]:
    """For those of the other model's rounded weights whose rows the reference has."""
    announce("holding each weight to the reference's")
    read = dict.fromkeys(x for op in theirs.source.operations for x in op.inputs)
    stored = (x for x in read if x in theirs.source.producers)
    values = ((x, theirs.constant(x)) for x in stored if is_stored(theirs.source.producers[x]))
    shapes = [(x, v.shape) for x, v in values if is_numbers(v) and arrays.is_inexact(v)]
    found, last = {}, 0
    for name in (op.outputs[0] for op in own.source.operations if op.outputs[0] in own.rounded):
        copy = own.rounded[name]
        fitting = [
            (at, Original(theirs, other, axis == -2))
            for at, (other, shape) in enumerate(shapes)
            for axis in (-1, -2)
            if math.prod(shape) >= math.prod(copy.shape) and shape[axis:][:1] == copy.shape[-1:]
        ]
        fitting.sort(key=lambda x: abs(x[0] - last - 1))
        for at, candidate in fitting[:_NEAREST]:
            if (aligned := _aligned(copy, candidate)) and (held := _held(copy, aligned)):
                found[name], last = held, at
                break
    return found


def _aligned(copy: RoundedWeight, original: Original) -> Original | None:
    """With the order of its rows, if a few of the copy's are among them."""
    rows, count = original.rows(), math.prod(copy.shape[:-1])
    probes = np.linspace(0, count - 1, _PROBES).astype(int)
    sample = copy[probes].astype(np.float32)

    def resembles(picked: Array) -> list[bool]:
        theirs = rows[picked].astype(np.float32)
        distance, *sizes = np.linalg.norm([sample - theirs, sample, theirs], axis=2)
        return list(distance <= _RESEMBLES * np.maximum(*sizes))

    def nearest(some: Array, among: Array) -> Array:
        theirs, own = (x[:, :_COLUMNS].astype(np.float32) for x in (among, some))
        return np.asarray((np.square(theirs).sum(1) - 2 * own @ theirs.T).argmin(1))

    is_searched = count * len(rows) <= _MOST_SEARCHED
    if len(rows) == count and sum(resembles(probes)) > _PROBES // 2:
        if not is_searched or np.array_equal(rows[nearest(sample, rows)], rows[probes]):
            return original
    elif not is_searched or sum(resembles(nearest(sample, rows))) <= _PROBES // 2:
        return None
    order = np.concatenate([nearest(copy[piece], rows) for piece in _pieces(count, len(rows))])
    # A row that is damaged, or much like another, has taken one that is not its own.
    taken = np.bincount(order, minlength=len(rows))
    if (rivals := np.flatnonzero(taken[order] > 1)).size:
        free = np.flatnonzero(taken != 1)
        own, theirs = copy[rivals].astype(np.float32), rows[free].astype(np.float32)
        distances = np.square(theirs).sum(1) + np.square(own).sum(1)[:, None] - 2 * own @ theirs.T
        for at in np.argsort(distances.min(1)):
            order[rivals[at]] = free[pick := distances[at].argmin()]
            distances[:, pick] = np.inf
    return dataclasses.replace(original, order=order)


def _pieces(count: int, width: int) -> Iterator[slice]:
    step = max(_AT_A_TIME // width, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def _levels(copy: RoundedWeight, rows: Array) -> Array:
    """The distance between two levels, for each block of the rows."""
    largest = np.abs(rows.reshape(len(rows), -1, copy.block)).max(-1, keepdims=True)
    least = _LEAST_SCALE * (2**copy.bits if copy.block > 1 else 1)
    return np.asarray(largest * 2.0 ** (1 - copy.bits) + least)


def _held(copy: RoundedWeight, original: Original) -> Original | None:
    """With the rows that are not a rounding of it. None if the copy is another weight."""
    rows, sums, unlike = original.rows(), np.zeros(4), []
    for piece in _pieces(*rows.shape):
        theirs = rows[piece].astype(np.float32, copy=False)
        off, levels = copy[piece].astype(np.float32) - theirs, _levels(copy, theirs)
        squares = np.square(off.reshape(len(off), -1, copy.block)).mean(-1, keepdims=True)
        unlike.append(is_unlike := ~(squares <= np.square(levels)).all((1, 2)))
        if is_unlike.any():
            theirs, off, levels = (x[~is_unlike] for x in (theirs, off, levels))
        both = (theirs, theirs), (off, off), (off, theirs), (levels, levels * copy.block)
        sums += [np.vdot(*x) for x in both]
    wrong, size = np.flatnonzero(np.concatenate(unlike)), sums[0] or 1.0
    error, bias, level = math.sqrt(sums[1] / size), sums[2] / size, math.sqrt(sums[3] / size)
    # The best fit on few levels shrinks a weight by the square of its error, and clips a little.
    most_bias = 2 * error**2 + error * (0.1 + 4 / math.sqrt(rows.size))
    if error > LEVEL_SHARE * level or abs(bias) > most_bias or len(wrong) > len(rows) / 2:
        first = next(_pieces(*rows.shape))
        if measure.relative_error(copy[first].astype(rows.dtype), rows[first]) > _ON_PURPOSE:
            return None
        wrong = np.arange(len(rows))
    return dataclasses.replace(original, unlike=wrong)


def restored(own: Dataflow, originals: Mapping[str, Original]) -> Dataflow:
    """A quantized weight without an original is granted its levels, as in any other model."""
    operations, levels = [], {}
    for op in own.source.operations:
        copy = own.rounded.get(name := op.outputs[0])
        if copy and name in originals:
            op = constant(name, lambda x: originals[x].in_place_of(own.rounded[x]))
        elif copy and copy.block > 1:
            levels[op] = OnLevels(functools.partial(_dithered, op, copy))
        operations.append(op)
    mistakes = functools.partial(_mends, own, originals)
    return dataclasses.replace(own, source=Source(operations), levels=levels, mistakes=mistakes)


def _mends(
    own: Dataflow, originals: Mapping[str, Original], part: Sequence[Operation], *more: Any
) -> Iterator[Mend]:
    """After those of its format, each original without what is the copy's own."""
    yield from own.mistakes(part, *more) if own.mistakes else ()
    for name in (op.outputs[0] for op in part if op.outputs[0] in originals):
        found, shape = originals[name], own.rounded[name].shape
        names, count = (name, found.name), math.prod(shape[:-1])
        if found.unlike.size:
            said = f"in {found.unlike.size:,} of {count:,} rows, by more than its type rounds"
            whole = {name: found.rows().reshape(shape)}
            yield Mend(f"{name} differs from {found.name} {said}.", whole, names)
        rows = dataclasses.replace(found, order=None).rows()
        if found.order is not None and len(rows) == count:
            said = f"{name} has the rows of {found.name} in another order."
            yield Mend(said, {name: rows.reshape(shape)}, names)


def _dithered(
    op: Operation, copy: RoundedWeight, inputs: Sequence[Value], dither: Dither
) -> list[Value]:
    [weight] = op.evaluate(inputs, False)
    blocks = weight.reshape(-1, 1, copy.block)
    return [dither.moved(blocks, _levels(copy, blocks)).reshape(weight.shape)]
