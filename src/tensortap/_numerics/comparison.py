"""The results of a compiled run, held to their reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from tensortap._core import arrays
from tensortap._core.findings import Mismatch
from tensortap._core.records import Value
from tensortap._core.results import Fact, Reference, Results
from tensortap._core.text import listing
from tensortap._numerics import measure, results
from tensortap._numerics.allowance import margin_for
from tensortap._numerics.difference import Difference, difference, most_rounding

AS_GOOD_AS_REFERENCE = 2.0  # times the reference's own distance from float64
_SAME_PATH = 0.25  # a relative error
_REPEATS = 3  # a coin may fall the same way twice


class Comparison:
    """The reference runs again, or in float64, only for a property that needs it."""

    def __init__(self, actual: Results, reference: Reference) -> None:
        self.reference = reference
        self._coarsest = max(reference.coarsest, reference.reduced)
        self.actual = self.written(actual)
        self.expected = self.written(reference.results)
        self.differing = results.differing(self.actual, self.expected)

    def written(self, found: Results) -> Results:
        """Without those that are hidden, and with zeros for elements that have no right value."""
        found = {name: x for name, x in found.items() if not self.reference.is_hidden(name, x)}
        blanked = {}
        for name, unwritten in self.reference.unwritten.items():
            if arrays.is_array(found.get(name)) and found[name].shape == unwritten.shape:
                blanked[name] = arrays.to_numpy(found[name]).copy()
                blanked[name][unwritten] = 0
        return {**found, **blanked}

    @property
    def is_empty(self) -> bool:
        """Whether there is no number that has a right value."""
        unwritten = self.reference.unwritten
        return not self.differing and all(
            isinstance(value, Fact) or (name in unwritten and unwritten[name].all())
            for name, value in self.expected.items()
        )

    @functools.cached_property
    def exact(self) -> Results:
        return self.written(self.reference.exact)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        """Those that rounding explains least come first, and among them the largest."""
        found = (self.measured(name, self.actual.get(name)) for name in self.differing)
        return sorted(found, key=lambda x: (not self.is_far(x), -x.error))

    @functools.cached_property
    def largest_error(self) -> float | None:
        """The relative L2 error of the worst result. None if there is no such number."""
        if self.is_empty or self.reference.unshared:
            return None
        pairs = ((self.actual.get(name), self.expected.get(name)) for name in self.differing)
        errors = [
            measure.relative_error(*pair, math.inf) if all(map(arrays.is_array, pair)) else math.inf
            for pair in pairs
        ]
        return float(max(errors, default=0.0)) if all(map(math.isfinite, errors)) else None

    @property
    def is_gross(self) -> bool:
        """Whether a result has lost half of its digits, which takes no float64 run to tell."""
        roundoff = max((self.roundoff(Difference(name)) for name in self.differing), default=0.0)
        return self.largest_error is None or self.largest_error > math.sqrt(roundoff)

    def measured(self, name: str, value: Value | None) -> Difference:
        """How `value` differs from the reference's result of that name."""
        native = self.expected.get(name)
        if not (arrays.is_array(value) and arrays.is_array(native)):
            return Difference(name)
        exact = results.in_float64(name, native, self.exact)
        return difference(name, value, native, exact, self._coarsest, self._may_cancel)

    @functools.cached_property
    def _may_cancel(self) -> bool:
        """Whether the float64 run is seen to compute the same. A model may branch on a dtype."""
        floats = ((name, x) for name, x in self.expected.items() if arrays.is_inexact(x))
        pairs = ((x, results.in_float64(name, x, self.exact)) for name, x in floats)
        return any(measure.relative_error(x, e) < _SAME_PATH for x, e in pairs if e is not None)

    def residue(self, name: str, explained: Value | None) -> Difference:
        """What is left of a result's difference, if rounding is known to lead to `explained`."""
        values = self.actual.get(name), explained, self.expected.get(name)
        if not all(map(arrays.is_array, values)):
            return Difference(name)
        got, accounted, want = map(arrays.to_numpy, values)
        if arrays.same_bits(got, accounted):
            return Difference(name, 0.0, 0.0)
        if len({(x.shape, x.dtype) for x in (got, accounted, want)}) > 1 or not arrays.is_inexact(
            got
        ):
            return Difference(name)
        with np.errstate(all="ignore"):
            is_same = (got == accounted) | (np.isnan(got) & np.isnan(accounted))
            return self.measured(name, np.where(is_same, want, want + (got - accounted)))

    def beyond(self, excess: float) -> list[Difference]:
        """The results that are over that many times as far from float64 as the reference is."""
        return [found for found in self.differences if found.excess > excess]

    def roundoff(self, found: Difference) -> float:
        """That of a result's dtype, or of a coarser one that it may have been through."""
        native = self.expected.get(found.name)
        own = measure.roundoff(arrays.on_device(native).dtype) if arrays.is_array(native) else 0.0
        return max(own, self._coarsest)

    def is_large(self, found: Difference) -> bool:
        return found.error > most_rounding(self.roundoff(found))

    def is_allowed(self, found: Difference) -> bool:
        """Whether reduced precision may make a difference, also where only one side uses it."""
        return bool(self.reference.reduced) and not self.is_large(found)

    def is_far(self, found: Difference) -> bool:
        """Whether it takes more than the ordinary rounding of its dtype to explain a difference."""
        return found.excess > margin_for(self.roundoff(found))

    @property
    def far(self) -> list[Difference]:
        return list(filter(self.is_far, self.differences))

    def mismatch(self, found: Difference) -> Mismatch:
        told = results.mismatch_of(found.name, self.actual, self.expected, self.exact)
        return told or Mismatch(f"by a relative {found.error:.2g}")

    @functools.cached_property
    def _repeats(self) -> list[Results]:
        """What further runs of the reference make of the results that differ."""
        runs = (self.written(self.reference.run(False)) for _ in range(_REPEATS))
        return [{name: run[name] for name in self.differing if name in run} for run in runs]

    @functools.cached_property
    def doubt(self) -> str | None:
        """Why the compiler may not be the cause of a difference. Completes "..., since"."""
        if self.reference.unshared:
            return self.reference.unshared
        expected = {name: self.expected[name] for name in self.differing if name in self.expected}
        for run in self._repeats:
            moved = [self.measured(x, run.get(x)) for x in results.differing(run, expected)]
            if names := [found.name for found in moved if found.excess > AS_GOOD_AS_REFERENCE]:
                return (
                    f"the model is not deterministic: two runs of {self.reference.name} "
                    f"from the same state differ in {listing(names, most=3)}"
                )
        return None

    def malformed(self) -> list[Difference]:
        """The results with a shape, a dtype or a NaN that no run of the reference has."""

        def is_malformed(name: str) -> bool:
            forms = {_form(run.get(name)) for run in (self.expected, *self._repeats)}
            return len(forms) == 1 and _form(self.actual.get(name)) not in forms

        return [found for found in self.far if is_malformed(found.name)]

    def warnings(self) -> Iterator[str]:
        for name, value in {**self.expected, **self.actual}.items():
            got, want = self.actual.get(name), self.expected.get(name)
            is_minor = isinstance(value, Fact) and value.is_minor
            # Beside an array that differs, a fact about it adds nothing.
            if is_minor and value.about not in self.differing and not results.agree(got, want):
                yield f"Once compiled, {results.contrast(name, got, want)}."
        for name, unwritten in self.reference.unwritten.items():
            yield (
                f"Not compared: {unwritten.sum():,} of {unwritten.size:,} elements of {name} come "
                "from memory that the model never wrote."
            )
        yield from self.reference.warnings


def _form(value: Value | None) -> object:
    """All of a result that does not depend on which numbers were drawn."""
    if not arrays.is_array(value):
        return value
    array = arrays.on_device(value)
    pieces = measure.chunks(array) if arrays.is_inexact(array) else ()
    return array.shape, array.dtype, any(math.isnan(np.max(x, initial=0.0)) for (x,) in pieces)
