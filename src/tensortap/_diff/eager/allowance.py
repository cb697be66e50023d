"""How far rounding may have moved a value, given how far it has moved those before it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensortap._diff.eager.graph import FoldedNode, Value
from tensortap._numerics import measure
from tensortap._numerics.joining import Gap
from tensortap._numerics.thresholds import (
    DEEP_ROUNDING,
    MODEL_MARGINS,
    MOST_GROWTH,
    SAME_OPERATION_GROWTH,
    UNRECOGNIZABLE,
    USUAL_GROWTH,
    part_rounding,
)
from tensortap._recording.operations import STEP
from tensortap._recording.tensors import known_dtype

_ADDING = {"add", "sub", "rsub", "sum", "mean", "lerp", "cat", "stack", "cumsum", "neg", "copy"}
_ADDING |= {"clone", "to_copy", "slice_backward", "select_backward", "constant_pad_nd"}
# Words in the names of operators.
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "matmul", "linear"}
_PRODUCTS |= {"convolution", "attention"}
_SUMMING = {*_PRODUCTS, "sum", "put", "scatter", "cumsum", "sub"}
_SUMMING_BACKWARD = {"norm", "softmax", "embedding"}
_EXPONENTIAL = {"exp", "expm1", "softmax", "logsumexp", "attention", "sin", "cos", "sigmoid"}
_JUMPING = {"gt", "ge", "lt", "le", "eq", "ne", "sign", "sgn", "floor", "ceil", "round", "trunc"}
_JUMPING |= {"argmax", "argmin", "sort", "topk", "indices", "threshold", "remainder", "bucketize"}
_JUMPING |= {"quantize", "multinomial", "nonzero", "searchsorted"}
_KINKED = {"relu", "hardtanh", "hardswish", "hardsigmoid", "prelu", "max", "min", "amax", "amin"}
_MOST_EXPONENT = 100.0
_LEAST_CHANCE = 1e-4  # of a tie among the elements of a value


class Traits(NamedTuple):
    """What an operation does to the errors of its operands."""

    adds: bool  # it keeps their absolute size
    sums: bool  # its terms may cancel
    multiplies: bool  # matrices, perhaps with fewer bits
    exponentiates: bool
    jumps: bool  # a rounding can decide it the other way


@functools.cache
def _traits(kinds: tuple[str, ...], is_collective: bool) -> Traits:
    words = {word for kind in kinds for word in kind.lower().split("_")}
    adds = is_collective or all(kind in _ADDING or kind.startswith("<") for kind in kinds)
    is_kinked = bool(words & _KINKED) and ("backward" in words or bool({"max", "min"} & {*kinds}))
    jumps = bool(words & _JUMPING) or is_kinked
    sums, multiplies, exponentiates = (bool(words & x) for x in (_SUMMING, _PRODUCTS, _EXPONENTIAL))
    sums |= "backward" in words and bool(words & _SUMMING_BACKWARD)
    return Traits(adds, sums, multiplies, exponentiates, jumps)


def traits_of(node: FoldedNode) -> Traits:
    found = _traits(node.site.ops or (node.kind,), node.is_collective)
    is_cast = node.kind == "to_copy" and not roundoff_of(node.outputs) and roundoff_of(node.inputs)
    # Adam turns a gradient that is only rounding into a full step.
    return found._replace(adds=False, jumps=True) if is_cast or node.kind == STEP else found


@functools.cache
def dtype_roundoff(dtype: str) -> float:
    known = known_dtype(dtype)
    return 0.0 if known is None or known.kind in "mM" else measure.roundoff(known)


def roundoff_of(values: Iterable[Value]) -> float:
    return max((dtype_roundoff(x.parts.first.dtype) for x in values), default=0.0)


@dataclass(eq=False, slots=True)
class Standing:
    """What is known of one of B's values. Errors are relative.

    Unless it `agrees`, it is *lost*, and has the errors that rounding alone would give it. So has
    one that `is_diluted`: it agrees, but what error it has comes from a contradicted value.
    """

    error: float = 0.0
    measured: float = 0.0  # the error of the last values before it that agree
    roundoff: float = 0.0  # the largest since those
    depth: int = 0  # the operations since those
    tie: float = 0.0  # what one that was decided the other way since then may have made
    least_cause: float = math.inf  # the smallest error of a contradicted value before it
    usual: float = math.inf  # the error that this value has had of late
    agrees: bool = False
    is_diluted: bool = False
    partner: Value | None = None  # a lost one that has a partner is *contradicted*
    gap: Gap | None = None
    change: str | None = None  # what is known to differ at its own operation

    def allowance(self, is_same_operation: bool = False) -> float:
        growth = max(min(MOST_GROWTH * self.error, UNRECOGNIZABLE), USUAL_GROWTH * self.error)
        if is_same_operation:
            growth = max(growth, min(SAME_OPERATION_GROWTH * self.error, UNRECOGNIZABLE / 16))
        own = part_rounding(self.roundoff)
        rounding = (
            max(own, min(own * self.depth / MODEL_MARGINS, DEEP_ROUNDING)) + growth + self.tie
        )
        # After a contradiction, a value agrees again only if that error is gone.
        gone = max(
            self.least_cause / (2 * USUAL_GROWTH), USUAL_GROWTH * min(self.error, self.usual)
        )
        return min(rounding, gone) if self.least_cause else 0.0


def inherited(
    value: Value,
    partner: Value | None,
    standings: Mapping[Value, Standing],
    usual: float,
    reduced: float,
) -> Standing:
    """That of a value before it is compared. `usual` is the typical error of late.

    `reduced` is the roundoff with which matrices may be multiplied.
    """
    node, traits = value.node, traits_of(value.node)
    own = [value, *node.inputs, *([partner, *partner.node.inputs] if partner else ())]
    found = Standing(roundoff=max(roundoff_of(own), reduced * traits.multiplies))
    norm = max(value.parts.norm, partner.parts.norm * _share(value, partner) if partner else 0.0)
    for operand in node.inputs:
        before, terms = standings[operand], 1.0
        is_bias = len(operand.parts.first.shape) == 1 < operand.parts.first.size < value.parts.size
        if norm and (traits.adds or is_bias):
            terms = operand.parts.norm * _spread(operand, value) / norm
        measured = max(before.measured, usual) if before.measured else 0.0
        found.measured = max(found.measured, measured * min(terms, 1.0))
        cancelled = max(measured, found.roundoff) * terms if traits.adds and terms > 2 else 0.0
        found.error = max(found.error, before.error * min(terms, 1.0), cancelled)
        if before.is_diluted or not before.agrees:
            found.least_cause = min(found.least_cause, before.least_cause)
        if not before.agrees:
            found.roundoff = max(found.roundoff, before.roundoff)
            found.tie, found.depth = max(found.tie, before.tie), max(found.depth, before.depth + 1)
    growth = _growth(value, traits, norm)
    least = max(found.measured, found.roundoff) * growth if growth > 2 else found.measured
    found.error = max(found.error, least)
    is_rounded = any(standings[x].depth for x in node.inputs if not standings[x].agrees)
    if traits.jumps and (moved := max(found.measured, found.roundoff * is_rounded)):
        size = max(x.parts.size for x in (value, *node.inputs))
        if size * moved > _LEAST_CHANCE:
            found.tie = max(found.tie, 3 * math.sqrt(max(moved, 1 / size)))
    return found


def _share(value: Value, partner: Value) -> float:
    """Copies on several ranks have a larger norm together."""
    return math.sqrt(value.parts.size / partner.parts.size) if partner.parts.size else 0.0


def _spread(operand: Value, value: Value) -> float:
    """The norm that an operand has in a result, over its own."""
    times = value.parts.size / max(operand.parts.size, 1)
    if value.node.kind == "mean":
        return times
    return math.sqrt(times) if times > 1 and value.node.kind not in ("cat", "stack") else 1.0


def _growth(value: Value, traits: Traits, norm: float) -> float:
    """How many times the relative error of its operands a value may have."""
    floats = [x for x in value.node.inputs if roundoff_of([x]) and x.parts.size]
    growth = 1.0
    if traits.sums and not traits.adds and norm and value.parts.first.size > 1:
        growth = _terms(value, floats) / norm
    if traits.exponentiates:
        largest = max((x.parts.norm / math.sqrt(x.parts.size) for x in floats), default=0.0)
        growth = max(growth, min(largest, _MOST_EXPONENT))
    return growth


def _terms(value: Value, operands: Sequence[Value]) -> float:
    """The norm that a sum would have if its terms did not cancel."""
    if value.node.kind in ("mm", "bmm", "addmm") and operands[1:]:
        a, b = (x.parts for x in operands[-2:])
        return a.norm * b.norm / math.pow(a.size * b.size / value.parts.size, 0.25)
    large = [x for x in operands if x.parts.size >= value.parts.size]
    gradients = [x for x in large if x.node.site.phase == "backward"]
    return min((x.parts.norm for x in gradients or large), default=0.0)
