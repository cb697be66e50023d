"""Cutting operations down to those rows and columns on which a few elements of a value depend."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.records import Value
from tensortap._core.replay import replay

# For each axis that is cut, counted from the last: its whole length, and the positions that stay.
_Cuts = Mapping[int, tuple[int, Array]]


@dataclass(frozen=True)
class Excerpt:
    """Operations that compute a part of a value, which has the wanted elements at `index`."""

    operations: Sequence[Operation]
    inputs: Mapping[str, Value]
    index: tuple[Array, ...]
    shape: tuple[int, ...]  # of the part, unless a cut has failed, as for a product with a vector


def part_of(
    operations: Sequence[Operation], values: Mapping[str, Value], name: str, positions: Array
) -> Excerpt:
    """`operations` lead from `values` to `name`. It is wanted at those flat `positions`."""
    shape = tuple(values[name].shape)
    index, cuts = list(np.unravel_index(positions, shape)), {}
    for axis in (x for x in operations[-1].free_axes if -x <= len(shape)):
        kept, among_kept = np.unique(index[axis], return_inverse=True)
        if len(kept) < shape[axis]:
            cuts[axis], index[axis] = (shape[axis], kept), among_kept
    inputs = {read: values[read] for read in outside_inputs(operations)}
    rest = []
    for op in _cut_down(operations, cuts):
        # What rounds nothing is done once, so that no whole value is widened on its way to a cut.
        is_given = inputs.keys() >= {*op.inputs}
        if is_given and (op.moves or not any(arrays.is_inexact(inputs[x]) for x in op.inputs)):
            inputs = replay([op], inputs, {}).values
        else:
            rest.append(op)
    lengths = (len(cuts[x][1]) if x in cuts else shape[x] for x in range(-len(shape), 0))
    return Excerpt(rest, inputs, tuple(index), tuple(lengths))


def _cut_down(operations: Sequence[Operation], cuts: _Cuts) -> list[Operation]:
    """A value is computed whole along each axis that one of its readers needs whole."""
    spare: dict[str, set[int]] = {}
    last_first = []
    for at, op in reversed(list(enumerate(operations))):
        axes = {*cuts}.intersection(op.free_axes, *(spare[x] for x in op.outputs if x in spare))
        renamed = {x: f"{x}[cut for {at}]" for x in op.inputs if axes and x not in op.settings}
        last_first.append(
            dataclasses.replace(op, inputs=tuple(renamed.get(x, x) for x in op.inputs))
        )
        operands = dict(zip(op.inputs, op.operand_axes, strict=False))
        for read in dict.fromkeys(op.inputs):
            own = operands.get(read, {axis: axis for axis in axes}) if read in renamed else {}
            if read in renamed:
                cut = functools.partial(_cut, {own[x]: cuts[x] for x in sorted(axes & own.keys())})
                last_first.append(Operation("cut", (read,), (renamed[read],), cut, str, moves=True))
            spare[read] = {x for x in spare.get(read, axes) & axes if own.get(x) == x}
    return last_first[::-1]


def _cut(cuts: _Cuts, inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
    """An axis of another length is broadcast, or has been cut before."""
    (value,) = inputs
    for axis, (length, kept) in cuts.items():
        if arrays.is_array(value) and value.ndim >= -axis and value.shape[axis] == length:
            value = value[..., kept, *[slice(None)] * (-axis - 1)]
    return [value]
