"""Which operation of two differing parts is at fault, and in what way."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensortap._compare.dependence import dependence_of
from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.levels import NOT_PRECISION
from tensortap._compare.parts import Part
from tensortap._compare.precision import SHRUNK
from tensortap._compare.walk import DifferingParts, Walk
from tensortap._compare.weights import (
    about_weights,
    among_folded,
    is_folded,
    lacking_weights,
    restoring_helps,
    weights_of,
)
from tensortap._core import arrays
from tensortap._core.dataflow import Mend, in_float64, is_stored
from tensortap._core.graph import Operation
from tensortap._core.lines import is_users, source_text, syntax_tree
from tensortap._core.records import Line, Value
from tensortap._core.text import listing
from tensortap._numerics.thresholds import MASK_BELOW

_FLOAT = re.compile(r"(?<![\w./])-?\d+(?:\.\d*(?:e[+-]?\d+)?|e[+-]?\d+)(?![\w./])")
_Ops: TypeAlias = list[Operation]
_MOST_SWAPPED = 5  # values that a part reads
_MOST_MENDED = 12  # products in a part, which a layer has fewer of
_LOSES_DIGITS = (
    "The other model loses digits here, where the reference does not: in float64 it is right. "
    "Compute it in a wider type, or as the reference does."
)
_EVERYWHERE = (0, 0.5, 1, 2, -0.5, -1)  # numbers that any decomposition may bring
_POWERS_OF_A_SIZE = {
    "": 1,
    "the square root of ": 0.5,
    "1 over ": -1,
    "1 over the square root of ": -0.5,
}


@dataclass(frozen=True)
class Blame:
    """A place that differs. Operations come likeliest first."""

    place: DifferingParts
    own: Sequence[Operation]  # the other model's
    reference: Sequence[Operation]
    reasons: Sequence[str]
    is_tested: bool = True  # the reasons come from an experiment, and not from the code
    constants: Sequence[str] = ()  # those of the other model that are at fault

    @property
    def module(self) -> str | None:
        """The reference's. Where it has no operation, the one that the other's belongs to."""
        if self.reference:
            return self.reference[0].module
        flow, name = self.place.reference.flow, self.place.reference.output
        if (
            self.own
            and self.own[0].module
            and any(x.module == self.own[0].module for x in flow.steps)
        ):
            return self.own[0].module
        return next((op.module or None for op in flow.steps if name in op.outputs), None)


def blame(place: DifferingParts, walk: Walk, kind: str | None = None) -> Blame:
    """`kind` is the variation, under `invariance`."""
    if (found := dependence_of(place, walk, kind)) is None:
        return _between_models(place, walk)
    partners = [x for op in found.operations for x in walk.pairs.partners(op)[:1]]
    if found.reason:
        return Blame(place, found.operations, partners, [found.reason])
    other = _between_models(place, walk)
    return other if other.is_tested else Blame(place, found.operations, partners, ())


def _between_models(place: DifferingParts, walk: Walk) -> Blame:
    store = walk.pairs.store
    theirs = _computing(place.reference, store.origins, store.fingerprints)
    own = _computing(place.own, walk.origins, walk.fingerprints)
    if place.own.flow.mistakes and place.reference.steps:
        # Its settings get tried, so what the reference works out of positions is the least likely.
        theirs.sort(key=lambda op: op.module != place.reference.steps[-1].module)
        own = [op for op in own if not op.moves] or own
    for explain in (_by_mistake, _by_precision, _by_swap, _by_weight, _by_constant):
        if found := explain(place, walk, own, theirs):
            return found
    # Products and the like that apply the right weights are the least likely.
    theirs.sort(key=lambda op: bool(weights_of(op, place.reference)))
    reasons = list(_about_structure(own, theirs, place))
    return Blame(
        place, own or place.own.steps[::-1], theirs or place.reference.steps[::-1], reasons, False
    )


def _by_mistake(place: DifferingParts, walk: Walk, own: _Ops, theirs: _Ops) -> Blame | None:
    """A mistake that the other model's format is prone to."""
    if mend := _known_mistake(place):
        reading = [
            op for op in place.own.operations if not mend.values.keys().isdisjoint(op.inputs)
        ]
        theirs.sort(key=lambda op: weights_of(op, place.reference).isdisjoint(mend.names))
        return Blame(place, reading or own, theirs, [mend.sentence], constants=mend.names)
    return None


def _by_precision(place: DifferingParts, walk: Walk, own: _Ops, theirs: _Ops) -> Blame | None:
    """A part that its levels do not explain, or one that float64 cures."""
    if walk.pairs.is_on_levels(place.own):
        theirs.sort(key=lambda op: op.sums != "product")
        computing = [op for op in own if op.sums or op not in place.own.flow.levels]
        computing.sort(key=lambda op: op.sums != "product")
        return Blame(place, computing or place.own.steps[::-1], theirs, [NOT_PRECISION])
    if place.is_cured_by({}, in_float64):
        if not (lost := walk.pairs.run.lost_in(place.own.operations)):
            return Blame(place, own, theirs, [_LOSES_DIGITS])
        op, reason = lost
        twins = [x for x in place.reference.operations if op.lines and x.lines[:1] == op.lines[:1]]
        return Blame(place, [op], twins[-1:] or theirs, [reason])
    return None


def _by_swap(place: DifferingParts, walk: Walk, own: _Ops, theirs: _Ops) -> Blame | None:
    """Two values that are read in each other's place."""
    if swapped := next(_swapped(place, walk), None):
        names, weights = swapped
        reasons = [f"The other model has {' and '.join(names)} swapped."]
        reasons += [f"They come from its {' and '.join(weights)}."] * (len(weights) == 2)
        return Blame(place, own, theirs, reasons)
    return None


def _by_weight(place: DifferingParts, walk: Walk, own: _Ops, theirs: _Ops) -> Blame | None:
    """A weight of the reference that the other model lacks."""
    lacking = lacking_weights(place)
    reading = [op for op in theirs if weights_of(op, place.reference) & lacking.keys()]
    if is_folded(place, reading):
        if reading := among_folded(reading, place, walk.pairs.coarsest):
            reason = (
                f"A weight or a constant of {reading[0].kind} differs. The other model has folded "
                "them into one product."
            )
            return Blame(place, own, _first(reading[0], theirs), [reason])
    elif reading and restoring_helps(place, lacking):
        first, *later = (weights_of(op, place.reference) & lacking.keys() for op in reading)
        largest = max(sorted(first), key=lambda name: place.reference.flow.constant(name).size)
        # A weight may be looked up before it meets an input, as positions are.
        direct = next(op for op in place.reference.operations if largest in op.inputs)
        culprit = reading[0] if direct.module == reading[0].module else direct
        reason = about_weights(
            largest, [x for names in later for x in sorted(names)], lacking, place
        )
        return Blame(place, own, _first(culprit, theirs), [reason])
    return None


def _by_constant(place: DifferingParts, walk: Walk, own: _Ops, theirs: _Ops) -> Blame | None:
    """The one number in which the two parts differ."""
    ours, others = _numbers(place.reference), _numbers(place.own)
    only_ours, only_others = _without(ours, others), _without(others, ours)
    if len(ours) == len(others) and not (only_ours and only_others):  # a plain one may differ too
        only_ours, only_others = _without(ours, others, ()), _without(others, ours, ())
    if len(only_ours) == len(only_others) == 1:
        [(number, culprit)], [(other, own_culprit)] = only_ours.items(), only_others.items()
        if _other_number_helps(place, own_culprit, other, number):
            reasons = [f"A constant differs: it is {other:.6g}, and {number:.6g} in the reference."]
            reasons += () if own_culprit.lines else _about_sizes(number, other, place.reference)
            return Blame(place, _first(own_culprit, own), _first(culprit, theirs), reasons)
    return None


def _known_mistake(place: DifferingParts) -> Mend | None:
    """The first that cures the part, among those that the other model's format is prone to."""
    products = sum(op.sums == "product" for op in place.own.steps)
    if place.own.flow.mistakes is None or products > _MOST_MENDED:
        return None
    theirs, own = place.reference, place.own
    stored = (theirs.flow.constant(op.outputs[0]) for op in theirs.operations if is_stored(op))
    vectors = [x for x in stored if is_numbers(x) and arrays.is_inexact(x) and x.ndim == 1]
    numbers = [*(np.asarray(x) for x in _numbers(theirs) if x > MASK_BELOW), *vectors]

    def read(name: str) -> Value:
        return dataclasses.replace(own, output=name).run()

    mends = place.own.flow.mistakes(own.operations, read, numbers)
    return next((x for x in mends if place.is_cured_by(x.values)), None)


def _swapped(place: DifferingParts, walk: Walk) -> Iterator[tuple[list[str], list[str]]]:
    """Two values that the other model reads in each other's place.

    They are given by the reference's names, and by the other model's weights that make them.
    """
    pairs, reads = walk.pairs, place.own.reads[:_MOST_SWAPPED]
    for a, b in itertools.combinations((x for x in reads if x in pairs.pairs), 2):
        x, y = pairs[a], pairs[b]
        if (x.shape, x.dtype) == (y.shape, y.dtype) and place.is_cured_by({a: y, b: x}):
            names = (pairs.store.origins[pairs.pairs[name].counterpart] for name in (a, b))
            made = ((name, pairs.store.flow.source.producers.get(name)) for name in names)
            told = [f"the result of {op.module}" if op and op.module else x for x, op in made]
            makers = [pairs.flow.source.producers[name] for name in (a, b)]
            yield told, [x for op in makers for x in sorted(weights_of(op, place.own))[-1:]]


def _computing(
    part: Part, origins: Mapping[str, str], fingerprints: Mapping[str, Fingerprint]
) -> list[Operation]:
    """Without the steps that only rearrange a value, or that work out a shape."""

    def is_computed(name: str) -> bool:
        is_shape = name != part.output and (
            name not in fingerprints or fingerprints[name].is_bookkeeping
        )
        return origins.get(name) == name and not is_shape

    return [op for op in part.steps if any(map(is_computed, op.outputs))]


def _first(op: Operation, others: Sequence[Operation]) -> list[Operation]:
    return list(dict.fromkeys([op, *others]))


def _numbers(part: Part) -> dict[float, Operation]:
    """The single floating numbers that the operations take, as inputs or as settings."""
    found: dict[float, Operation] = {}
    for op in part.steps:
        settings = map(float, _FLOAT.findall(op.code().partition("(")[2]))
        for number in (*_number_inputs(op, part).values(), *settings):
            found.setdefault(number, op)
    return found


def _number_inputs(op: Operation, part: Part) -> dict[str, float]:
    constants = ((x, part.flow.constant(x)) for x in op.inputs if x not in part.flow.variables)
    floats = ((name, x) for name, x in constants if is_numbers(x) and arrays.is_inexact(x))
    return {name: float(x.real.item()) for name, x in floats if x.size == 1}


def _other_number_helps(place: DifferingParts, op: Operation, own: float, theirs: float) -> bool:
    """Whether the reference's number shrinks the difference. A setting cannot be tried."""
    names = [name for name, x in _number_inputs(op, place.own).items() if x == own]
    trials = (
        {name: np.full_like(place.own.flow.constant(name), form) for name in names}
        for form in _forms(theirs)
    )
    return not names or any(place.is_cured_by(trial, share=SHRUNK) for trial in trials)


def _forms(number: float) -> tuple[float, ...]:
    return number, number * number, 1 / number if number else number


def _without(
    numbers: dict[float, Operation],
    others: Mapping[float, Operation],
    plain: Sequence[float] = _EVERYWHERE,
) -> dict[float, Operation]:
    def is_shared(x: float) -> bool:
        forms = (form for y in others for form in _forms(y))
        is_plain = x in plain or x <= MASK_BELOW
        return is_plain or any(math.isclose(x, form, rel_tol=1e-5) for form in forms)

    return {x: op for x, op in numbers.items() if not is_shared(x)}


def _about_sizes(number: float, other: float, part: Part) -> Iterator[str]:
    """Where the reference's number comes from a size, and the other's from another size."""

    def is_of_a_size(power: float) -> bool:
        size = other ** (1 / power) if other > 0 else 0
        return 1 <= size < 1e6 and math.isclose(size, round(size), rel_tol=1e-5)

    sizes = (
        f"{words}the size of axis {axis} of {name}"
        for name, value in part.flow.inputs.items()
        for axis, size in enumerate(getattr(value, "shape", ()))
        for words, power in _POWERS_OF_A_SIZE.items()
        if size > 1 and math.isclose(size**power, number, rel_tol=1e-6) and is_of_a_size(power)
    )
    for size in itertools.islice(sizes, 1):
        yield (
            f"{number:.6g} is {size}. Tracing bakes in a number that Python computes from a "
            "shape: export with dynamic shapes, and keep the size out of int() and math."
        )


def _about_structure(
    own: Sequence[Operation], theirs: Sequence[Operation], place: DifferingParts
) -> Iterator[str]:
    def kinds(operations: Sequence[Operation]) -> str:
        steps = (op for op in (*place.reference.steps, *place.own.steps) if op in operations)
        return listing(list(dict.fromkeys(op.kind for op in steps)), most=5)

    if not (own or theirs):
        origins = place.reference.values.origins  # type: ignore[attr-defined]
        is_rearranged = origins[place.reference.output] != place.reference.output or place.own.steps
        what = "the same numbers in another order or shape" if is_rearranged else "another value"
        yield f"The other model goes on with {what}."
    elif not own:
        yield f"The other model lacks the reference's {kinds(theirs)}."
    elif not theirs:
        yield f"The reference lacks the other model's {kinds(own)}."
    elif all(weights_of(op, place.reference) for op in theirs):
        yield "Their weights hold the same numbers, so look at their order and at the settings."
    elif kinds(own) == kinds(theirs):
        yield f"Both compute {kinds(own)}, but with different settings or inputs."
    else:
        yield f"The reference computes {kinds(theirs)}, and the other model {kinds(own)}."
    tests = (_condition(op.lines[0]) for op in theirs if op.lines and is_users(op.lines[0].file))
    if not any(op.lines for op in own) and (test := next(filter(None, tests), None)):
        yield (
            f"The reference runs that under `{source_text(test)}` ({test}). "
            "Tracing bakes in the branch that its example took."
        )


def _condition(line: Line) -> Line | None:
    """The innermost `if` around a line whose test may depend on the inputs."""
    if (tree := syntax_tree(line.file)) is None:
        return None
    tests = (node for node in ast.walk(tree) if isinstance(node, ast.If | ast.IfExp))
    inside = (x for x in tests if x.lineno <= line.line <= (x.end_lineno or 0))
    names = ((x, {n.id for n in ast.walk(x.test) if isinstance(n, ast.Name)}) for x in inside)
    around = [x.lineno for x, read in names if read - {"self"}]
    return Line(line.file, max(around)) if around else None
