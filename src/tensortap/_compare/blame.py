"""Which operation of two differing parts is at fault, and in what way."""

from __future__ import annotations

import ast
import itertools
import linecache
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tensortap._compare import layouts
from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.parts import Part
from tensortap._compare.walk import Place, Walk
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import is_stored
from tensortap._core.graph import Operation
from tensortap._core.lines import is_users, source_text
from tensortap._core.records import Line
from tensortap._core.text import listing
from tensortap._numerics import measure

_FLOAT = re.compile(r"(?<![\w./])-?\d+(?:\.\d*(?:e[+-]?\d+)?|e[+-]?\d+)(?![\w./])")
_MOST_SEARCHED = 8  # weights that are looked for inside larger ones, or in pieces
_OF_A_SIZE: Mapping[str, Callable[[int], float]] = {
    "": lambda n: n,
    "the square root of ": math.sqrt,
    "1 over ": lambda n: 1 / n,
    "1 over the square root of ": lambda n: n**-0.5,
}


@dataclass(frozen=True)
class Blame:
    """A place that differs. Operations come likeliest first."""

    place: Place
    own: Sequence[Operation]  # the other model's
    reference: Sequence[Operation]
    reasons: Sequence[str]
    lacking: int = 0  # how many of the reference's weights the other lacks

    @property
    def weights(self) -> int:
        return len(_weights(self.place.reference))


def blame(place: Place, walk: Walk) -> Blame:
    store = walk.pairs.store
    theirs = _computing(place.reference, store.origins, store.fingerprints)
    own = _computing(place.own, walk.origins, walk.fingerprints)
    lacking = _lacking_weights(place)
    reading = [op for op in theirs if _weights_of(op, place.reference) & lacking.keys()]
    if len(_weights(place.own)) < len(_weights(place.reference)):
        reading = _not_merely_folded(reading, theirs, place, walk)
    if reading:
        names = [
            x for op in reading for x in sorted(_weights_of(op, place.reference)) if x in lacking
        ]
        first = _weights_of(reading[0], place.reference)
        reason = _about_weights([x for x in names if x in first], names, lacking, place)
        return Blame(place, own, _first(reading[0], theirs), [reason], len(lacking))
    ours, others = _numbers(place.reference, theirs), _numbers(place.own, own)
    only_ours, only_others = _without(ours, others), _without(others, ours)
    reasons = list(_about_numbers(only_ours, only_others, place))
    if only_ours and only_others:
        own = _first(next(iter(only_others.values())), own)
        return Blame(place, own, _first(next(iter(only_ours.values())), theirs), reasons)
    # Products and the like that apply the right weights are the least likely.
    theirs.sort(key=lambda op: bool(_weights_of(op, place.reference)))
    reasons = [*_about_structure(own, theirs, place), *reasons]
    return Blame(
        place, own or place.own.steps[::-1], theirs or place.reference.steps[::-1], reasons
    )


def _computing(
    part: Part, origins: Mapping[str, str], fingerprints: Mapping[str, Fingerprint]
) -> list[Operation]:
    """Without the steps that only rearrange a value, or that work out a shape."""
    return [
        op
        for op in part.steps
        if any(
            origins.get(x) == x and not fingerprints.get(x, _NONE).is_bookkeeping
            for x in op.outputs
        )
    ]


_NONE = Fingerprint(0, 0.0, 0.0, 0, False)


def _first(op: Operation, others: Sequence[Operation]) -> list[Operation]:
    return list(dict.fromkeys([op, *others]))


def _weights(part: Part) -> list[str]:
    stored = (op.outputs[0] for op in part.operations if is_stored(op))
    return [name for name in stored if _is_weight(part.flow.constant(name))]


def _is_weight(value: Array) -> bool:
    return is_numbers(value) and arrays.is_inexact(value) and value.size > 1


def _weights_of(op: Operation, part: Part) -> set[str]:
    flow = part.flow
    behind = flow.source.behind([name for name in op.inputs if name not in flow.variables])
    return set(_weights(Part(flow, "", behind, {})))


def _lacking_weights(place: Place) -> dict[str, str | None]:
    """The reference's weights that the other part lacks, each with the one in its place."""
    ours, others = place.reference.flow.constant, place.own.flow.constant
    unclaimed = {name: Fingerprint.of(others(name)) for name in _weights(place.own)}
    dtypes = {others(name).dtype for name in unclaimed}
    by_bits = {(found.size, found.bits): name for name, found in unclaimed.items()}
    lacking: dict[str, str | None] = {}
    for name in _weights(place.reference):
        with np.errstate(all="ignore"):
            forms = (Fingerprint.of(ours(name).astype(dtype)) for dtype in dtypes)
            claimed = next(filter(None, (by_bits.get((x.size, x.bits)) for x in forms)), None)
        unclaimed.pop(claimed or "", None)
        lacking.update({} if claimed else {name: None})
    for name in list(lacking)[:_MOST_SEARCHED]:
        weight = ours(name)
        sizes = {x: found.size for x, found in unclaimed.items()}
        pieces = [
            x
            for x, n in sizes.items()
            if n != weight.size and max(n, weight.size) % min(n, weight.size) == 0
        ]
        numbers = [others(x).ravel() for x in pieces[:_MOST_SEARCHED]]
        if numbers and np.isin(weight.astype(numbers[0].dtype), np.concatenate(numbers)).all():
            del lacking[name]
        else:
            alike = [x for x, size in sizes.items() if size == weight.size][:_MOST_SEARCHED]
            lacking[name] = min(alike, key=lambda x: _distance(others(x), weight), default=None)
    return lacking


def _distance(weight: Array, expected: Array) -> float:
    layout = layouts.nearest(expected, weight)[1]
    return measure.relative_error(arrays.widen(weight), arrays.widen(layout.apply(expected)), 9.0)


def _not_merely_folded(
    reading: list[Operation], theirs: list[Operation], place: Place, walk: Walk
) -> list[Operation]:
    """Where the other has folded a norm into a product, all its weights are new numbers."""
    if len(reading) < 2 or [op for op in theirs if op.sums == "product"] != reading[:1]:
        return reading
    layout, last = place.pair.layout, reading[-1].outputs[0]
    try:
        actual = place.own.run()
        on_zeros = place.own.run(on_zeros=True), layout.apply(place.reference.run(on_zeros=True))
        if last != place.reference.output and _follows(
            actual, layout.apply(walk.pairs.store[last])
        ):
            return []
    except Exception:  # the parts do not line up, so the weights stay under suspicion
        return reading
    # On zeros, the product's own weight has no effect.
    is_product = measure.relative_error(*on_zeros) < 1e-5 + 16 * walk.pairs.coarsest
    return reading[:1] if is_product else reading[1:]


def _follows(value: Array, other: Array) -> bool:
    """Whether each element of a value is a smooth function of that of the other."""
    ordered = arrays.widen(value).ravel()[np.argsort(arrays.widen(other).ravel())]
    return bool(np.abs(np.diff(ordered)).sum() <= 1.5 * np.ptp(ordered))


def _about_weights(
    first: list[str], names: list[str], lacking: Mapping[str, str | None], place: Place
) -> str:
    more = [name for name in dict.fromkeys(names) if name not in first]
    rest = f" The other model also lacks {listing(more, most=3)}." if more else ""
    if len(first) > 1 or (other := lacking[first[0]]) is None:
        return f"A weight differs: the other model lacks the numbers of {listing(first)}.{rest}"
    error = _distance(place.own.flow.constant(other), place.reference.flow.constant(first[0]))
    named = f" from the other model's {other}" if other != first[0] else ""
    return f"The weight {first[0]} differs{named} by a relative {error:.2g}.{rest}"


def _numbers(part: Part, operations: Sequence[Operation]) -> dict[float, Operation]:
    """The single floating numbers that the operations take, as inputs or as settings."""
    found: dict[float, Operation] = {}
    for op in operations:
        constants = [name for name in op.inputs if name not in part.flow.variables]
        for value in map(part.flow.constant, constants):
            if is_numbers(value) and value.size == 1 and arrays.is_inexact(value):
                found.setdefault(float(value.real.item()), op)
        for text in _FLOAT.findall(op.code().partition("(")[2]):
            found.setdefault(float(text), op)
    return found


def _without(
    numbers: dict[float, Operation], others: Mapping[float, Operation]
) -> dict[float, Operation]:
    def is_shared(x: float) -> bool:
        forms = (form for y in others for form in (y, y * y, 1 / y if y else y))
        return x in (0, 1) or any(math.isclose(x, form, rel_tol=1e-5) for form in forms)

    return {x: op for x, op in numbers.items() if not is_shared(x)}


def _about_numbers(
    ours: Mapping[float, Operation], others: Mapping[float, Operation], place: Place
) -> Iterator[str]:
    def shown(numbers: Mapping[float, Operation]) -> str:
        return listing([f"{x:.6g}" for x in numbers], most=3)

    if ours and others and len(ours) == len(others):
        yield f"A constant differs: it is {shown(others)}, and {shown(ours)} in the reference."
        yield from _about_sizes(next(iter(ours)), place.reference)


def _about_sizes(number: float, part: Part) -> Iterator[str]:
    sizes = (
        f"{words}the size of axis {axis} of {name}"
        for name, value in part.flow.inputs.items()
        for axis, size in enumerate(getattr(value, "shape", ()))
        for words, function in _OF_A_SIZE.items()
        if size > 1 and math.isclose(function(size), number, rel_tol=1e-6)
    )
    for size in itertools.islice(sizes, 1):
        yield (
            f"{number:.6g} is {size}. Tracing bakes in a number that Python computes from a "
            "shape: export with dynamic shapes, and keep the size out of int() and math."
        )


def _about_structure(
    own: Sequence[Operation], theirs: Sequence[Operation], place: Place
) -> Iterator[str]:
    def kinds(operations: Sequence[Operation]) -> str:
        return listing(list(dict.fromkeys(op.kind for op in operations)), most=5)

    if not (own or theirs):
        origins = place.reference.values.origins  # type: ignore[attr-defined]
        is_rearranged = origins[place.reference.output] != place.reference.output or place.own.steps
        what = "the same numbers in another order or shape" if is_rearranged else "another value"
        yield f"The other model goes on with {what}."
    elif not own:
        yield f"The other model lacks the reference's {kinds(theirs)}."
    elif not theirs:
        yield f"The reference lacks the other model's {kinds(own)}."
    elif all(_weights_of(op, place.reference) for op in theirs):
        yield "Their weights hold the same numbers, so look at their order and at the settings."
    else:
        yield f"The reference computes {kinds(theirs)}, and the other model {kinds(own)}."
    tests = (_condition(op.lines[0]) for op in theirs if op.lines and is_users(op.lines[0].file))
    if not any(op.lines for op in own) and (test := next(filter(None, tests), None)):
        yield (
            f"The reference runs that under `{source_text(test)}` ({test}). "
            "Tracing bakes in the branch that its example took."
        )


def _condition(line: Line) -> Line | None:
    """The innermost `if` around a line."""
    try:
        tree = ast.parse("".join(linecache.getlines(line.file)))
    except SyntaxError:
        return None
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp))
    around = [x.lineno for x in tests if x.lineno <= line.line <= (x.end_lineno or 0)]
    return Line(line.file, max(around)) if around else None
