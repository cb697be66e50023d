"""Holding eager PyTorch in step with a stage of the compiler.

Eager runs the model. Where the stage computed the same value on the same line, up to rounding,
eager goes on from the stage's value. If it then arrives at the stage's results, rounding explains
all of the difference, ties included. If not, the fault is where the two could not be kept together.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tensortap._compilers.dynamo.stages.pool import Computed, Pool
from tensortap._compilers.dynamo.stages.tracing import Executed
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.findings import Cause, Drift, Mismatch
from tensortap._core.graph import Operation, as_operation
from tensortap._core.records import Value
from tensortap._models.pytorch import flags, traits
from tensortap._models.pytorch.objects import is_wrapper
from tensortap._models.pytorch.origins import CallSite
from tensortap._models.pytorch.precise import InFloat64
from tensortap._models.pytorch.run import storage_of
from tensortap._numerics import measure, noise
from tensortap._numerics.allowance import deviation
from tensortap._numerics.difference import relative_distance
from tensortap._numerics.judge import judge
from tensortap._numerics.thresholds import margin_for

_CANDIDATES = 3
_MOST_UNMATCHED_DEPTH = 8
_GROSS = 0.05  # a relative error


@dataclass(eq=False)
class Entry:
    """One tensor that eager computed, or wrote to."""

    kind: str
    place: CallSite
    parents: list[Entry]
    is_inexact: bool
    match: Computed | None = None
    # Without a match: what the stage has in its place, and whether it ran the same operator there.
    contradiction: Mismatch | None = None
    same_operator: bool = False
    rival_reads: Sequence[Computed] = ()
    # Dynamo turns NumPy code into operators, but in eager it runs none that we could follow.
    reads_numpy: bool = False
    is_noise: bool = False  # made of random numbers or fresh memory alone
    is_astray: bool = False  # it is computed from a value that the stage contradicts
    depth: int = 0  # operators without a match in a row, whose rounding has built up
    follows: int = -1  # the latest of the stage's values that matches one of its ancestors
    children: list[Entry] = field(default_factory=list)

    def as_operation(self) -> Operation:
        return as_operation(self.kind, self.place.lines, self.place.module)


def whole(tensor: torch.Tensor, executed: Executed) -> torch.Tensor:
    """A write through a view is right only if all of the tensor behind it is."""
    return tensor._base if executed.is_write and tensor._base is not None else tensor


class Alignment:
    """Eager's values in order, each matched with a stage's. Give `visit` to `traced`."""

    def __init__(self, pool: Pool) -> None:
        self.entries: list[Entry] = []
        self._pool = pool
        self.writers: dict[StorageWeakRef, Entry] = {}

    def writer_of(self, tensor: Any) -> Entry | None:
        return self.writers.get(storage_of(tensor)) if arrays.is_tensor(tensor) else None

    def visit(self, executed: Executed) -> None:
        needs_only_shape = executed.kind.endswith("_like") or executed.kind.startswith("new_")
        # An operand without a writer is an input or a weight.
        writers = [] if needs_only_shape else list(map(self.writer_of, executed.operands))
        parents = list(dict.fromkeys(filter(None, writers)))
        is_source = traits.is_seeded(executed.op) or traits.is_allocating(executed.kind)
        is_noise = all(x and x.is_noise for x in writers) if writers else is_source
        for position, tensor in enumerate(executed.results):
            entry = Entry(executed.kind, executed.place, parents, arrays.is_inexact(tensor))
            entry.is_noise = is_noise
            lost = (p for p in parents if p.match is None)
            entry.is_astray = any(p.contradiction or p.is_astray for p in lost)
            entry.reads_numpy = any(map(self._is_from_numpy, executed.operands))
            entry.depth = max((p.depth + 1 for p in parents if p.match is None), default=0)
            latest = (p.match.index if p.match else p.follows for p in parents)
            entry.follows = max(latest, default=-1)
            if tensor.numel() and tensor.layout == torch.strided and not is_wrapper(tensor):
                self._match(entry, executed, position, tensor)
                if whole(tensor, executed) is not tensor:
                    entry.match = entry.contradiction = None
                    self._match(entry, executed, None, whole(tensor, executed))
            for parent in parents:
                parent.children.append(entry)
            self.entries.append(entry)
            self.writers[storage_of(tensor)] = entry

    def _is_from_numpy(self, tensor: torch.Tensor) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        return is_dense and not (tensor.untyped_storage().resizable() or self.writer_of(tensor))

    def _match(
        self, entry: Entry, executed: Executed, position: int | None, tensor: torch.Tensor
    ) -> None:
        ours = arrays.to_numpy(tensor)
        alike = self._pool.like(ours, entry.place.lines)
        for rank, candidate in enumerate(alike[:_CANDIDATES]):
            theirs = candidate.load().reshape(ours.shape)
            is_same = arrays.same_bits(theirs, ours)
            if (
                is_same
                or _is_near(theirs, ours, executed.operands, entry.depth)
                or (
                    rank == 0
                    and position is not None
                    and not _follows_a_fault(entry, theirs, ours)
                    and _is_rounding(theirs, executed, position)
                )
            ):
                entry.match, candidate.claimed = candidate, True
                if not is_same:
                    tensor.copy_(arrays.like(theirs, tensor))
                return
        self._find_rival(entry, ours)

    def _find_rival(self, entry: Entry, ours: Array) -> None:
        place = entry.place
        run = self._pool.next_on(place.lines, place.phase, entry.follows)
        rivals = [x for x in run if x.size == ours.size and not x.claimed]
        same = [x for x in rivals if x.kind.rstrip("_") == entry.kind.rstrip("_")]
        entry.same_operator = bool(same)
        entry.rival_reads = [read for value in run for read in value.reads]
        # Failing the same operator, the line's last value is the likeliest to stand for it.
        for rival in same[:1] or rivals[-1:]:
            entry.contradiction = deviation(rival.load().reshape(ours.shape), ours).mismatch


def _is_near(theirs: Array, ours: Array, operands: Sequence[torch.Tensor], depth: int) -> bool:
    roundoff = measure.roundoff(ours.dtype)
    if roundoff:  # a decomposition may keep its own values in the half type of an operand
        halves = (x.dtype for x in operands if x.dtype in (torch.float16, torch.bfloat16))
        roundoff = max([roundoff, *(torch.finfo(dtype).eps / 2 for dtype in halves)])
    share = 2 * margin_for(roundoff) * roundoff * math.sqrt(1 + min(depth, _MOST_UNMATCHED_DEPTH))
    # With no distance at all, only the signs of zeros differ, and that is not rounding.
    return 0 < relative_distance(theirs, ours) <= share


def _follows_a_fault(entry: Entry, theirs: Array, ours: Array) -> bool:
    """Then the stage had other operands, and the dear test for rounding has nothing to go by."""
    is_long_lost = entry.depth > _MOST_UNMATCHED_DEPTH
    return entry.is_astray and (is_long_lost or measure.relative_error(theirs, ours) > _GROSS)


def _is_rounding(theirs: Array, executed: Executed, position: int) -> bool:
    """Whether the operator is so ill-conditioned, or sums so many terms, as to explain `theirs`."""
    if traits.is_seeded(executed.op) or not traits.is_repeatable(executed.op):
        return False
    operands = [
        x for x in torch.utils._pytree.tree_leaves(executed.arguments) if arrays.is_tensor(x)
    ]

    def evaluate(inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
        if not precise:
            return [executed.run_again(inputs)[position]]
        with InFloat64():
            return [executed.run_again(inputs)[position]]

    names = tuple(f"operand{index}" for index in range(len(operands)))
    operation = Operation(
        executed.kind, names, ("result",), evaluate, str, sums=traits.sums(executed.kind)
    )
    inputs = dict(zip(names, operands, strict=True))
    judgement = judge([operation], inputs, {"result": theirs}, flags.precision)
    found = judgement.deviations.get("result")
    if found is None or found.mismatch is not None:
        return False
    # Run again on copies, an operator no longer sees that its operands share memory.
    return not deviation(judgement.native.values["result"], executed.results[position]).is_wrong


class Drifting:
    """How far a second eager run, left to itself, drifts from a stage. Give `visit` to `traced`."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.drifts: dict[Entry, Drift] = {}
        self._entries = iter(entries)

    def visit(self, executed: Executed) -> None:
        for tensor in executed.results:
            entry = next(self._entries, None)
            if entry is None or entry.kind != executed.kind:  # a tie chose another branch
                self._entries = iter(())
                return
            before = self.drifts[entry] = Drift.largest(map(self.drifts.get, entry.parents))
            if entry.match is None:
                continue
            ours, theirs = arrays.to_numpy(whole(tensor, executed)), entry.match.load()
            if theirs.size != ours.size:
                continue
            after = measure.relative_error(theirs.reshape(ours.shape), ours)
            cause: Cause = "tie" if noise.is_whole(ours) else "rounding"
            if "quantize" in entry.kind:
                cause = "quantization"
            self.drifts[entry] = before.after_step(
                after, ours.size, measure.roundoff(ours.dtype), entry.as_operation(), cause=cause
            )
