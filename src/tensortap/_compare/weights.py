"""Which weights of two differing parts are not the same numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tensortap._compare import layouts
from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.parts import Part
from tensortap._compare.precision import SHRUNK
from tensortap._compare.walk import DifferingParts
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import is_stored, stream
from tensortap._core.graph import Operation
from tensortap._core.text import listing
from tensortap._numerics import measure
from tensortap._numerics.thresholds import most_rounding

_MOST_SEARCHED = 8  # weights that are looked for inside larger ones, or in pieces


def weights_in(part: Part) -> list[str]:
    stored = (op.outputs[0] for op in part.operations if is_stored(op))
    return [name for name in stored if _is_weight(part.flow.constant(name))]


def _is_weight(value: Array) -> bool:
    return is_numbers(value) and arrays.is_inexact(value) and value.size > 1


def weights_of(op: Operation, part: Part) -> set[str]:
    flow = part.flow
    behind = flow.source.behind([name for name in op.inputs if name not in flow.variables])
    return set(weights_in(Part(flow, "", behind, {})))


def lacking_weights(place: DifferingParts) -> dict[str, str | None]:
    """The reference's weights that the other part lacks, each with the one in its place."""
    last = place.reference.steps[-1:]
    if last and last[0].sums == "axis" and place.reference.output != last[0].outputs[0]:
        return {}  # the statistics of a norm do not depend on its weights
    ours, others = place.reference.flow.constant, place.own.flow.constant
    unclaimed = {name: Fingerprint.of(others(name)) for name in weights_in(place.own)}
    dtypes = {others(name).dtype for name in unclaimed}
    by_bits = {(found.size, found.bits): name for name, found in unclaimed.items()}
    lacking: dict[str, str | None] = {}
    for name in weights_in(place.reference):
        with np.errstate(all="ignore"):
            forms = (Fingerprint.of(ours(name).astype(dtype)) for dtype in dtypes)
            claimed = next(filter(None, (by_bits.get((x.size, x.bits)) for x in forms)), None)
        unclaimed.pop(claimed or "", None)
        lacking.update({} if claimed else {name: None})
    for name in list(lacking)[:_MOST_SEARCHED]:
        weight = ours(name)
        alike = [x for x, found in unclaimed.items() if found.size == weight.size]
        distances = {x: _distance(others(x), weight) for x in alike[:_MOST_SEARCHED]}
        lacking[name] = nearest = min(distances, key=distances.__getitem__, default=None)
        # A converter to half precision also moves the smallest numbers.
        is_rounded = nearest and distances[nearest] < 2 * _half_roundoff(others(nearest), weight)
        is_held = is_rounded or _is_in_pieces(weight, map(others, list(unclaimed)[:_MOST_SEARCHED]))
        if is_held or _is_computed(weight, place.own):
            del lacking[name]
    return lacking


def _is_computed(weight: Array, part: Part) -> bool:
    """Whether a part works the same numbers out from its constants, as for rotary frequencies."""
    names = [x for op in part.operations if not is_stored(op) for x in op.outputs]
    found = stream(part.flow.source, [x for x in names if x not in part.flow.variables], {})
    alike = (x for _, x in found if _is_weight(x) and x.size == weight.size)
    return any(_distance(x, weight) <= most_rounding(measure.roundoff(x.dtype)) for x in alike)


def restoring_helps(place: DifferingParts, lacking: Mapping[str, str | None]) -> bool:
    """Whether the reference's weights shrink the difference, if they can be put in."""
    if None in lacking.values():
        return True
    pairs = [(str(x), place.reference.flow.constant(name)) for name, x in lacking.items()]

    def restored(pick: Callable[[Array, Array], Array]) -> dict[str, Array]:
        own = ((name, x, place.own.flow.constant(name)) for name, x in pairs)
        return {name: pick(x, target).astype(target.dtype) for name, x, target in own}

    # Of a weight that is all new, no numbers tell whether it is stored transposed.
    picks: list[Callable[[Array, Array], Array]] = [
        lambda x, target: layouts.nearest(x, target)[1].apply(x),
        lambda x, target: x.reshape(target.shape),
        lambda x, target: x.T.reshape(target.shape),
    ]
    return any(place.is_cured_by(restored(pick), share=SHRUNK) for pick in picks)


def share_no_weight(places: Sequence[DifferingParts]) -> bool:
    """Whether each of the reference's weights is in a differing part, with nothing like it."""
    if not places:
        return False
    flow = places[0].reference.flow
    whole = Part(flow, "", flow.source.behind(flow.results.values()), {})
    # A norm's ones and zeros are the same in any untrained model.
    weights = {name for name in weights_in(whole) if np.ptp(flow.constant(name))}
    if len(weights) < 2 or not weights <= {
        x for place in places for x in weights_in(place.reference)
    }:
        return False
    for place in places:
        for name, other in lacking_weights(place).items():
            error = other and _distance(place.own.flow.constant(other), flow.constant(name))
            weights -= {name} if not error or error > layouts.CORRELATED else set()
    return not weights


def _half_roundoff(*weights: Array) -> float:
    return max((measure.roundoff(x.dtype) for x in weights if x.itemsize <= 2), default=0.0)


def _is_in_pieces(weight: Array, others: Iterable[Array]) -> bool:
    """Whether the other model has fused it into a larger weight, or split it."""

    def holds(whole: Array, piece: Array) -> bool:
        if not (roundoff := _half_roundoff(whole, piece)):
            return bool(np.isin(piece, whole).all())
        # A half type has so few numbers that a large weight holds them all.
        count = whole.size // piece.size
        axes = (axis for axis, size in enumerate(whole.shape) if size % count == 0)
        chunks = (x for axis in axes for x in np.split(whole, count, axis))
        return any(x.size == piece.size and _distance(x, piece) < 2 * roundoff for x in chunks)

    pieces = []
    for other in others:
        more_axes = other.squeeze().ndim - weight.squeeze().ndim
        if other.size > weight.size and more_axes >= 0 and holds(other, weight):
            return True
        if other.size < weight.size and weight.size % other.size == 0 and more_axes == 0:
            pieces.append(holds(weight, other))
    return bool(pieces) and all(pieces)


def _distance(weight: Array, expected: Array) -> float:
    layout = layouts.nearest(expected, weight)[1]
    return measure.relative_error(arrays.widen(weight), arrays.widen(layout.apply(expected)), 9.0)


def is_folded(place: DifferingParts, reading: Sequence[Operation]) -> bool:
    """Whether the other model has folded a norm into a product, so that its weights are new."""
    products = [op for op in place.reference.steps if op.sums == "product"]
    is_fewer = len(weights_in(place.own)) < len(weights_in(place.reference))
    return is_fewer and len(reading) > 1 and products == list(reading[:1])


def among_folded(
    reading: list[Operation], place: DifferingParts, coarsest: float
) -> list[Operation]:
    """Those at fault: the product, the norm, or neither, where it is the activation after them."""
    layout, values, last = place.pair.layout, place.reference.values, reading[-1].outputs[0]
    actual, expected = place.own.run(), layout.apply(values[place.reference.output])
    if actual.shape != expected.shape:
        return reading
    has_activation = last != place.reference.output and values[last].size == actual.size
    if has_activation and _is_bent(actual, expected, layout.apply(values[last])):
        return []
    # On zeros, the product's own weight has no effect.
    on_zeros = place.own.on_zeros(), layout.apply(place.reference.on_zeros())
    error = measure.relative_error(actual, expected)
    return (
        reading[:1]
        if measure.relative_error(*on_zeros) < error / 50 + 4 * coarsest
        else reading[1:]
    )


def _is_bent(actual: Array, expected: Array, before: Array) -> bool:
    """Whether each element's error depends on that of `before` alone, and is not a mere factor."""
    order = np.argsort(arrays.widen(before).ravel())
    a, e = (arrays.widen(x).ravel()[order] for x in (actual, expected))
    factor = a @ e / (e @ e or 1.0)
    is_scaled = measure.rms(a - factor * e) < measure.rms(a - e) / 50
    return bool(np.abs(np.diff(a - e)).sum() < np.abs(a - e).sum() / 5) and not is_scaled


def about_weights(
    first: str, later: Sequence[str], lacking: Mapping[str, str | None], place: DifferingParts
) -> str:
    rest = f" The other model also lacks {listing(later, most=3)}." if later else ""
    if (other := lacking[first]) is None:
        return f"The weight {first} differs: the other model lacks some of its numbers.{rest}"
    error = _distance(place.own.flow.constant(other), place.reference.flow.constant(first))
    named = "" if other.endswith(first) else f" from the other model's {other}"
    return f"The weight {first} differs{named} by a relative {error:.2g}.{rest}"
