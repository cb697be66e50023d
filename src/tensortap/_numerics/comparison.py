"""The results of a compiled run, held to their reference."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from tensortap._core import arrays
from tensortap._core.findings import Mismatch
from tensortap._core.precision import FLOAT32_ROUNDOFF
from tensortap._core.records import Value
from tensortap._core.results import Fact, Reference, Results
from tensortap._core.text import listing
from tensortap._numerics import measure, results
from tensortap._numerics.difference import Difference, difference
from tensortap._numerics.thresholds import (
    AS_GOOD_AS_REFERENCE,
    GROWTH_BETWEEN_CALLS,
    ILL_CONDITIONED,
    JITTER_SHARE,
    margin_for,
    most_rounding,
)
from tensortap._numerics.usual import Usual

_JITTER_TRIALS = 3  # where a few sums decide the error, one trial may move little by chance
_SAME_PATH = 0.25  # a relative error
_REPEATS = 3  # a coin may fall the same way twice


class Comparison:
    """The results of a run beside those of its reference.

    The reference runs again, or in float64, only for a property that needs it. `usual` knows the
    differences of earlier calls, and learns from this one. `stepwise` is the largest error that a
    step of this run has been cleared of.
    """

    def __init__(
        self,
        actual: Results,
        reference: Reference,
        usual: Usual | None = None,
        stepwise: float = 0.0,
    ) -> None:
        self.reference, self._usual, self._stepwise = reference, usual, stepwise
        self._coarsest = max(reference.coarsest, reference.reduced)
        self.actual = self.comparable(actual)
        self.expected = self.comparable(reference.results)
        self.differing = results.differing(self.actual, self.expected)

    def comparable(self, found: Results) -> Results:
        """The results, less the hidden ones and with zeros for unwritten elements."""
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
        return self.comparable(self.reference.exact)

    @functools.cached_property
    def differences(self) -> list[Difference]:
        """Those that rounding explains least come first, and among them the largest."""
        if self.is_usual:
            found = list(map(self._as_usual, self.differing))
        else:
            found = [self.measured(name, self.actual.get(name)) for name in self.differing]
            for near in itertools.filterfalse(self.is_far, found):
                room = margin_for(self.roundoff(near)) / near.excess if near.excess else math.inf
                if self._usual:
                    times = min(room, GROWTH_BETWEEN_CALLS)
                    self._allow(self._usual, near.name, self.actual.get(near.name), times)
        return sorted(found, key=lambda x: (not self.is_far(x), -x.error))

    def _pair(self, name: str) -> tuple[Value, Value]:
        return self.actual.get(name), self.expected.get(name)

    @functools.cached_property
    def is_usual(self) -> bool:
        """Whether every difference is known to be rounding, at less than the cost of float64."""
        if (usual := self._usual) is None:
            return False

        def is_unknown(name: str) -> bool:
            roundoff = self.roundoff(Difference(name))
            # A step in a half type errs by about as much as a whole model may.
            stepwise = min(self._stepwise, most_rounding(FLOAT32_ROUNDOFF))
            least = JITTER_SHARE * margin_for(roundoff) * roundoff + GROWTH_BETWEEN_CALLS * stepwise
            return not any(x.covers(name, *self._pair(name), least) for x in (usual, this_call))

        this_call = Usual(ILL_CONDITIONED)  # which says nothing of the next call's inputs
        unknown = list(filter(is_unknown, self.differing))
        for trial in range(_JITTER_TRIALS):
            if not (unknown and all(arrays.is_inexact(self.actual.get(name)) for name in unknown)):
                break
            jittered = self.comparable(self.reference.jittered(trial))
            for name in jittered:
                times = JITTER_SHARE * margin_for(self.roundoff(Difference(name)))
                for each in [usual, *[this_call] * (name in unknown)]:
                    self._allow(each, name, jittered[name], times)
            del jittered
            unknown = list(filter(is_unknown, unknown))
        return not unknown

    def _allow(self, usual: Usual, name: str, other: Value, times: float) -> None:
        roundoff = self.roundoff(Difference(name))
        usual.allow(name, other, self.expected.get(name), times, roundoff, self._scale)

    @functools.cached_property
    def _scale(self) -> float:
        floats = (arrays.on_device(x) for x in self.expected.values() if arrays.is_inexact(x))
        return max((measure.magnitude(x, x.dtype)[1] for x in floats), default=0.0)

    def _as_usual(self, name: str) -> Difference:
        """An error beyond all rounding is that of a result which is really zero."""
        error, roundoff = self._errors[name], self.roundoff(Difference(name))
        is_noise = error > max(margin_for(roundoff) * most_rounding(roundoff), ILL_CONDITIONED)
        error, size = 0.0 if is_noise else error, math.prod(self.expected[name].shape)
        return Difference(name, error, 0.0, as_whole=(size, error))

    @functools.cached_property
    def _errors(self) -> dict[str, float]:
        pairs = {name: self._pair(name) for name in self.differing}
        return {
            name: measure.relative_error(*x, math.inf) if all(map(arrays.is_array, x)) else math.inf
            for name, x in pairs.items()
        }

    @functools.cached_property
    def largest_error(self) -> float | None:
        """The relative L2 error of the worst result. None if there is no such number."""
        if self.is_empty or self.reference.unshared:
            return None
        errors = self._errors.values()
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
        found = difference(name, value, native, exact, self._coarsest, self._may_cancel)
        if found.as_whole and not self.reference.is_compiled:
            # Without float64, a band that is zero but for rounding would seem all wrong.
            return dataclasses.replace(found, error=found.as_whole[1])
        return found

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
    def _repeats(self) -> list[tuple[list[str], dict[str, object]]]:
        """For each further run of the reference, the results that move, and the forms of all."""

        def repeat() -> tuple[list[str], dict[str, object]]:
            run = self.comparable(self.reference.run(False))
            ours = ({x: y[x] for x in self.differing if x in y} for y in (run, self.expected))
            moved = (self.measured(name, run.get(name)) for name in results.differing(*ours))
            names = [found.name for found in moved if found.excess > AS_GOOD_AS_REFERENCE]
            return names, {name: _form(run.get(name)) for name in self.differing}

        return [repeat() for _ in range(_REPEATS)]

    @functools.cached_property
    def doubt(self) -> str | None:
        """Why the compiler may not be the cause of a difference. Completes "..., since"."""
        if self.reference.unshared or self.is_usual:
            return self.reference.unshared
        if names := next((names for names, _ in self._repeats if names), None):
            return (
                f"the model is not deterministic: two runs of {self.reference.name} "
                f"from the same state differ in {listing(names, most=3)}"
            )
        return None

    def malformed(self) -> list[Difference]:
        """The results with a shape, a dtype or a NaN that no run of the reference has."""

        def is_malformed(name: str) -> bool:
            forms = {_form(self.expected.get(name)), *(forms[name] for _, forms in self._repeats)}
            return len(forms) == 1 and _form(self.actual.get(name)) not in forms

        return [found for found in self.far if is_malformed(found.name)]

    def warnings(self) -> Iterator[str]:
        alike: dict[object, list[str]] = {}  # as the strides of each layer's cache are
        for name, value in {**self.expected, **self.actual}.items():
            got, want = self._pair(name)
            is_minor = isinstance(value, Fact) and value.is_minor
            # Beside an array that differs, a fact about it adds nothing.
            if is_minor and value.about not in self.differing and not results.agree(got, want):
                alike.setdefault(results.contrast("", got, want), []).append(name)
        for first, *others in alike.values():
            more = " So it is with others." * bool(others)
            yield f"Once compiled, {results.contrast(first, *self._pair(first))}.{more}"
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
