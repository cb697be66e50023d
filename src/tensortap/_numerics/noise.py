"""Replays in float64, clean or with noise of the size of a rounding in every operation."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensortap._core import arrays
from tensortap._core.errors import is_out_of_memory
from tensortap._core.graph import Operation
from tensortap._core.precision import FLOAT32_ROUNDOFF, ReducedPrecision
from tensortap._core.records import Value
from tensortap._numerics import measure

_LIBRARY_ROUNDINGS = 4  # a vectorized float32 function is good to about this many
# Adding n equal terms one by one errs by up to a sixth of the worst case, n roundings.
_BIASED_SHARE = 1 / 6
_FULL = ReducedPrecision()


class Precise:
    """Runs operations in float64, given the values of a run in their own dtypes."""

    def __init__(self, native: Mapping[str, Value]) -> None:
        self.native = native

    def __call__(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        expected = [self.native[name] for name in op.outputs]
        if op.nature == "pinned":
            return expected
        try:
            outputs = op.evaluate([arrays.widen(value) for value in inputs], True)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            outputs = None  # it has no float64 form, like a bit cast; its own dtype must do
        if outputs is None or list(map(_shape, outputs)) != list(map(_shape, expected)):
            own = zip(inputs, op.inputs, strict=True)
            outputs = op.evaluate(
                [arrays.cast_like(x, self.native[name]) for x, name in own], False
            )
        return outputs


class Noisy(Precise):
    """Like `Precise`, with the errors that any honest implementation of an operation may make.

    Noise on an operation's inputs shows what it amplifies, and noise on its outputs what later
    ones do. One that rounds nothing, like a view or a floor, gets none: the inputs of a step are
    given, so a wrong choice among them is not a tie.
    """

    def __init__(
        self,
        native: Mapping[str, Value],
        rounding: frozenset[Operation],
        trial: int,
        declared: Mapping[Operation, ReducedPrecision],
    ) -> None:
        super().__init__(native)
        self._rounding = rounding
        self._declared = declared
        # Trials come in mirrored pairs, so that a value near a threshold is pushed both ways.
        self._random = np.random.default_rng(trial // 2)
        self._sign = -1.0 if trial % 2 else 1.0

    def __call__(self, op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        if op not in self._rounding:
            return super().__call__(op, inputs)
        terms = _terms(op, inputs, [self.native[name] for name in op.outputs])
        shake = functools.partial(self._shake, self._declared.get(op, _FULL))
        shaken = [
            value if name in op.settings else shake(value, name, math.sqrt(terms))
            for value, name in zip(inputs, op.inputs, strict=True)
        ]
        outputs = zip(self._in_domain(op, shaken, inputs), op.outputs, strict=True)
        results = [shake(value, name, terms * _BIASED_SHARE) for value, name in outputs]
        if op.nature != "saturates":
            return results
        if op.sums is None and _shape(results[0]) == _shape(inputs[0]):
            return [results[0] + (shaken[0] - inputs[0]), *results[1:]]
        # Its gates lie inside it, as in an LSTM, and scale numbers of its results' usual size.
        sizes = (np.full(_shape(x), measure.rms(arrays.on_device(x))) for x in results)
        triples = zip(results, map(arrays.like, sizes, results), op.outputs, strict=True)
        return [x + (shake(size, name, 0) - size) for x, size, name in triples]

    def _in_domain(
        self, op: Operation, shaken: Sequence[Value], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        """Noise can make a NaN, as in the exponent of a square. It would hide all later noise."""
        outputs = super().__call__(op, shaken)
        if not any(map(_has_nan, outputs)):
            return outputs
        unshaken = map(_without_nan, outputs, super().__call__(op, inputs))
        return list(map(_without_nan, unshaken, map(self.native.get, op.outputs)))

    def _shake(self, reduced: ReducedPrecision, value: Value, name: str, roundings: float) -> Value:
        if not (arrays.is_inexact(value) and arrays.is_inexact(self.native[name])):
            return value
        roundoff = measure.roundoff(arrays.on_device(self.native[name]).dtype)
        # Half types are mostly summed in float32.
        summing = min(roundoff, FLOAT32_ROUNDOFF) * (roundings + _LIBRARY_ROUNDINGS)
        summing = max(summing, roundoff * min(roundings, reduced.half_roundings))
        roundoff = max(roundoff, reduced.operand_roundoff)
        signs = self._random.integers(0, 2, tuple(value.shape), dtype=np.int8) * 2.0 - 1.0
        factor = np.asarray(1.0 + self._sign * (roundoff + summing) * signs)
        shaken = arrays.widen(value) * arrays.like(factor, value)
        return shaken if arrays.is_tensor(shaken) else np.asarray(shaken)


def rounding_operations(
    operations: Sequence[Operation], native: Mapping[str, Value], exact: Mapping[str, Value]
) -> frozenset[Operation]:
    """Those that round: their results in their own dtype are not the float64 ones."""

    def rounds(name: str) -> bool:
        if not (arrays.is_inexact(native.get(name)) and name in exact):
            return False
        own, precise = arrays.on_device(native[name]), arrays.on_device(exact[name])
        if measure.roundoff(own.dtype) < FLOAT32_ROUNDOFF:  # float64 has no finer yardstick
            return not is_whole(own)
        return not np.array_equal(measure.as_real(own), measure.as_real(precise), equal_nan=True)

    def lacks_float64(op: Operation) -> bool:
        """A product that fills all bits of float32 has rounded, whatever its float64 form says."""
        return op.sums == "product" and _is_cut(native.get(op.outputs[0]), 4 * FLOAT32_ROUNDOFF)

    return frozenset(
        op
        for op in operations
        if op.nature in ("quantizes", "saturates", "unrounded")
        or any(map(rounds, op.outputs))
        or lacks_float64(op)
    )


def cutting_operations(
    declared: Mapping[Operation, ReducedPrecision], native: Mapping[str, Value]
) -> frozenset[Operation]:
    """Those with numbers that their narrower type does not hold. It does hold a mask's 0 and 1."""
    return frozenset(
        op
        for op, reduced in declared.items()
        if reduced.operand_roundoff
        and any(_is_cut(native.get(x), reduced.operand_roundoff) for x in (*op.inputs, *op.outputs))
    )


def _is_cut(value: Value, roundoff: float) -> bool:
    """Whether a type with that roundoff would change one of its numbers."""
    pieces = measure.chunks(arrays.on_device(value)) if arrays.is_inexact(value) else ()
    with np.errstate(all="ignore"):
        # Splitting a number as Veltkamp does leaves its leading bits.
        scaled = ((x, x * (roundoff * 2.0**52 + 1)) for (x,) in pieces)
        return any((np.isfinite(x) & (big - (big - x) != x)).any() for x, big in scaled)


def is_whole(array: arrays.Array) -> bool:
    """Whether a value is discrete: integers, truth values, or floats without a fraction."""
    if arrays.float_info(array.dtype) is None:
        return True
    sample = measure.as_real(array.flat[:: max(1, array.size // 1024)])
    small = measure.could_have_fraction(sample, array.dtype)
    return bool(small.any() and np.array_equal(sample, np.rint(sample), equal_nan=True))


def _has_nan(value: Value) -> bool:
    return arrays.is_inexact(value) and bool(np.isnan(arrays.on_device(value)).any())


def _without_nan(value: Value, other: Value) -> Value:
    if not _has_nan(value) or _shape(value) != _shape(other):
        return value
    own, instead = arrays.on_device(value), arrays.on_device(arrays.widen(other))
    return arrays.like(np.where(np.isnan(own), instead, own), value)


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(value.shape) if arrays.is_array(value) else ()


def _terms(op: Operation, inputs: Sequence[Value], outputs: Sequence[Value]) -> float:
    """About how many terms go into each element of the result."""
    if op.sums is None:
        return 1.0
    shapes = [_shape(value) for value in inputs if arrays.is_inexact(value)] or [()]
    *_, second, largest = sorted([1, *map(math.prod, shapes)])
    results = [math.prod(_shape(value)) for value in outputs if arrays.is_array(value)]
    result = min(filter(None, results), default=1)
    terms = largest / result
    if op.sums == "product":  # for [m, k] by [k, n], this is k
        terms = max(terms, min(math.sqrt(largest * second / result), second))
    if op.sums == "axis":
        terms = max(terms, *(max(shape, default=1) for shape in shapes))
    return max(terms, 1.0)
