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


def part_of(
    operations: Sequence[Operation], values: Mapping[str, Value], name: str, positions: Array
) -> Excerpt:
    """`operations` lead from `values` to `name`. It is wanted at those flat `positions`."""
    shape = tuple(values[name].shape)
    index, cuts = list(np.unravel_index(positions, shape)), {}
    for axis in operations[-1].free_axes:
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
    return Excerpt(rest, inputs, tuple(index))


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
        cut = functools.partial(_cut, {axis: cuts[axis] for axis in sorted(axes)})
        for old, new in renamed.items():
            last_first.append(Operation("cut", (old,), (new,), cut, str, moves=True))
        for read in op.inputs:
            spare[read] = spare.get(read, axes) & axes if read in renamed else set()
    return last_first[::-1]


def _cut(cuts: _Cuts, inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
    """An axis of another length is broadcast, or has been cut before."""
    (value,) = inputs
    for axis, (length, kept) in cuts.items():
        if arrays.is_array(value) and value.ndim >= -axis and value.shape[axis] == length:
            value = value[..., kept, *[slice(None)] * (-axis - 1)]
    return [value]
