"""The results of two models or runs, paired by what they are and never by their numbers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tensortap._core import arrays, decoders
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.results import Reference, Results
from tensortap._core.text import listing
from tensortap._numerics import measure
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.thresholds import MASK_BELOW, UNMASKED_WITHIN

LARGEST_ERROR = 1e3  # also that of a NaN, or of another shape
_FIELD = re.compile(r"output(?:\.|\[')(\w+)")


@dataclass(frozen=True)
class Matched:
    """The results of a reference and of another, and the other's name for each that both have."""

    expected: Results
    actual: Results
    names: Mapping[str, str]
    # For some of the reference's, which elements count. Both have zeros in the others.
    kept: Mapping[str, Array] = field(default_factory=dict)

    @staticmethod
    def of(expected: Results, actual: Results) -> Matched:
        """By name, then in order among those of one shape, and last by order alone."""
        names: dict[str, str] = {}

        def groups(key: Callable[[str, Array], Hashable]) -> list[tuple[list[str], list[str]]]:
            found: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
            for side, taken in enumerate([set(names), set(names.values())]):
                for name, value in (expected, actual)[side].items():
                    if name not in taken:
                        found[key(name, value)][side].append(name)
            return list(found.values())

        for key in (lambda name, _: name, lambda name, _: decoders.meaning(name)):
            names |= {a[0]: b[0] for a, b in groups(key) if len(a) == len(b) == 1}
        for theirs, own in groups(lambda _, value: value.shape):
            names.update(zip(theirs, own, strict=False))
        for theirs, own in groups(lambda *_: None):
            names.update(zip(theirs, own, strict=True) if len(theirs) == len(own) else ())
        return Matched(expected, actual, {x: names[x] for x in expected if x in names})

    def comparison(self, name: str, run: Callable[[], Results] | None = None) -> Comparison:
        """That of the paired results. `run` gives those of the reference anew, if it can."""

        def paired(found: Results) -> Results:
            return {x: self.blanked(x, found[x]) for x in self.names if x in found}

        def again(precise: bool) -> Results:
            return {} if precise else paired(run() if run else self.expected)

        reference = Reference(name, paired(self.expected), again, is_compiled=False)
        return Comparison(self._conformed, reference)

    def blanked(self, name: str, value: Array) -> Array:
        """Another run's result of that name, with zeros in the elements that do not count."""
        is_cut = name in self.kept and np.shape(value) == self.expected[name].shape
        return np.where(self.kept[name], value, value.dtype.type(0)) if is_cut else value

    def error_of(self, values: Results) -> float:
        """That of the worst result of another run, which names them as the reference does."""
        found = {name: self.blanked(name, x) for name, x in values.items() if name in self.names}
        return Matched(self.expected, found, {name: name for name in found}).error

    @cached_property
    def _conformed(self) -> Results:
        return {a: conformed(self.actual[b], self.expected[a]) for a, b in self.names.items()}

    @cached_property
    def errors(self) -> dict[str, float]:
        """Relative, by the reference's names."""
        pairs = self._conformed.items()
        return {k: measure.relative_error(x, self.expected[k], LARGEST_ERROR) for k, x in pairs}

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    @property
    def lacking(self) -> list[str]:
        return [name for name in self.expected if name not in self.names]

    @property
    def surplus(self) -> list[str]:
        return [name for name in self.actual if name not in self.names.values()]

    @property
    def offers_a_part(self) -> bool:
        """Whether the reference names its results, and the other leaves out whole fields of it."""
        lacking, paired = ({_field(x) for x in names} for names in (self.lacking, self.names))
        return None not in lacking and lacking.isdisjoint(paired)

    def refusal(self) -> Error:
        def listed(found: Results) -> str:
            return listing([f"{name} {arrays.describe(x)}" for name, x in found.items()], 32)

        return Error(
            "The outputs of the two models cannot be matched by name, shape or order.\n"
            f"  the reference returns: {listed(self.expected) or 'no array'}\n"
            f"  the other model returns: {listed(self.actual) or 'no array'}\n"
            "Check that they are the same model, or wrap one in a function that adapts its outputs."
        )


def _field(name: str) -> str | None:
    found = _FIELD.match(name)
    return found[1] if found else None


def conformed(actual: Array, expected: Array) -> Array:
    """`actual` with the width and the mask value of `expected`, which are not differences."""
    kinds = {"f" if arrays.is_inexact(x) else x.dtype.kind for x in (actual, expected)}
    if actual.shape != expected.shape or "c" in (actual.dtype.kind, expected.dtype.kind):
        return actual
    if kinds != {"f"}:
        cast = actual.astype(expected.dtype, copy=False) if kinds <= {"i", "u"} else actual
        return cast if np.array_equal(cast, actual) else actual
    with np.errstate(all="ignore"):
        cast = actual.astype(expected.dtype, copy=False)
    masks = list(_masks(expected, actual))
    return np.where(masks[0] & masks[1], expected, cast) if len(masks) == 2 else cast


def _masks(*values: Array) -> Iterator[Array]:
    """Where each is masked, up to the first that is not."""
    for value in values:
        numbers = value.astype(np.float32) if value.itemsize < 4 else value
        if not (numbers.size and numbers.min() <= MASK_BELOW):
            return
        mask = numbers <= MASK_BELOW
        if mask.all() or np.abs(numbers[~mask]).max() > UNMASKED_WITHIN:
            return
        yield mask
