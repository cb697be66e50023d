"""Making the calls of a case, each sequence from the model's first state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tensortap._compare import inputs, widening
from tensortap._compare.back_end import BackEnd
from tensortap._compare.invariance.chain import chained
from tensortap._compare.invariance.variations import Case, DoesNotApply, Varied
from tensortap._compare.selections import Selection
from tensortap._core.dataflow import Dataflow, stream
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Audit
from tensortap._core.results import Results
from tensortap._core.side import Outcome, Side
from tensortap._core.subject import Call
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import Matched
from tensortap._numerics.thresholds import FULL_MARGIN, MODEL_MARGINS


@dataclass(frozen=True, eq=False)
class SharedResults:
    """The results of one varied call and of its reference, cut to the rows that they share."""

    case: Case
    at: int  # among the case's calls
    matched: Matched
    rows: dict[str, Selection]
    left_out: dict[str, int]  # the results that have no such rows, with their numbers of axes

    @cached_property
    def error(self) -> float:
        return self.matched.error

    @property
    def lacking(self) -> list[str]:
        """The results that should have been compared. A single number, like a loss, has no rows."""
        return [name for name, axes in self.left_out.items() if axes]

    @cached_property
    def is_far(self) -> bool:
        """Whether a band of some result differs by more than a well-conditioned model rounds."""
        return bool(self.comparison("", Audit()).beyond(MODEL_MARGINS * FULL_MARGIN))

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return bool(self.lacking), self.is_far, self.error

    def comparison(self, name: str, audit: Audit) -> Comparison:
        """With the precision that the audit declares. `name` is that of the reference."""
        plain = self.matched.comparison(name)
        return Comparison(plain.actual, plain.reference.with_declared_precision([audit]))

    def needs_steps(self, is_exact: bool) -> bool:
        """In a half type, rounding moves the results as much as a fault does."""
        is_half = any(map(widening.is_half, self.matched.expected.values()))
        return self.error > 0 if is_half or is_exact else self.is_far


class Runs:
    """A maker of calls, which keeps the latest results."""

    def __init__(self, side: Side, back_end: BackEnd) -> None:
        self._side, self._back_end = side, back_end
        self.count = 0  # of the calls that were made
        # Cases in a row share their reference, or their batch.
        self._latest: list[tuple[Call, Results]] = []

    def outcomes(
        self, calls: Sequence[Call], with_cache: bool, as_written: bool = False
    ) -> Iterator[Outcome]:
        """Each call gets the cache of the one before. The model's state is put back at the end."""
        side, cache = self._side, Outcome({}).cache
        try:
            for at, call in enumerate(calls):
                if at and not cache:
                    raise Error("The model returns no cache after a call that was given one.")
                self.turn_to(Call(call.args, {**call.kwargs, **cache}))
                found, self.count = None, self.count + 1
                if not (self._back_end.is_eager or as_written):
                    found = self._back_end.results(side, (lambda: None) if at else side.rewind)
                yield (outcome := side.advance(found, with_cache))
                cache = outcome.cache
        finally:
            side.rewind()

    def turn_to(self, call: Call) -> None:
        try:
            inputs.give(call, self._side)
        except Error as error:
            cause = first_line(error.__cause__ or error).rstrip(".")
            raise DoesNotApply(f"the model does not take such inputs ({cause})") from error

    def results(self, call: Call) -> Results:
        found = next((x for made, x in self._latest if made is call), None)
        if found is None:
            [found] = (x.results for x in self.outcomes([call], False))
        self._latest = [(call, found), *[x for x in self._latest if x[0] is not call][:1]]
        return found

    def held(self, case: Case) -> Iterator[SharedResults]:
        expected, calls = self.results(case.reference), [x.call for x in case.calls]
        found = (x.results for x in self.outcomes(calls, True))
        for at, actual in enumerate(found if len(calls) > 1 else [self.results(calls[0])]):
            held = _held(case, at, expected, actual) if case.calls[at].rows else None
            if held and (held.matched.names or held.lacking or case.calls[at].is_last):
                yield held

    def dataflows(self, held: SharedResults) -> tuple[Dataflow, Dataflow]:
        """The reference's, and that of all calls up to the one that is held to it."""
        side, cache = self._side, Outcome({}).cache
        flows: list[tuple[Dataflow, Results]] = []
        self.turn_to(held.case.reference)
        theirs = side.dataflow()
        try:
            for varied in held.case.calls[: held.at + 1]:
                self.turn_to(Call(varied.call.args, {**varied.call.kwargs, **cache}))
                flow = side.dataflow()
                outcome = side.advance(None, True) if len(flows) < held.at else Outcome({})
                flows.append((flow, outcome.cached))
                cache = outcome.cache
        finally:
            side.rewind()
        return theirs, chained(flows)


def held_by(held: SharedResults, theirs: Dataflow, own: Dataflow) -> SharedResults:
    """The same call, with the results that these flows compute."""

    def results(flow: Dataflow) -> Results:
        names = {name: x for name, x in flow.results.items() if name in held.matched.names}
        values = dict(stream(flow.source, names.values(), flow.inputs))
        return {name: values[x] for name, x in names.items()}

    return _held(held.case, held.at, results(theirs), results(own))


def _held(case: Case, at: int, expected: Results, actual: Results) -> SharedResults:
    varied: Varied = case.calls[at]
    theirs, own, rows, left_out = {}, {}, {}, {}
    for name, value in expected.items():
        other = actual.get(name)
        if other is not None and other.shape[1:] == value.shape and other.ndim:
            value = value[None]  # a batch of one has been squeezed
        if other is not None and (found := varied.selection(value.shape, other.shape)):
            theirs[name], own[name], rows[name] = found.apply(value), found.shared(other), found
        elif other is None or np.shape(other) != value.shape or not value.ndim:
            left_out[name] = value.ndim
        elif varied.is_last:  # it has no axis of tokens, or only the last of them
            theirs[name], own[name] = value, other
    return SharedResults(
        case, at, Matched(theirs, own, {name: name for name in theirs}), rows, left_out
    )
