"""The ways in which a value of the other model finds its partner. Each pair is judged first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensortap._compare import layouts
from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.levels import unrounded
from tensortap._compare.pairs import NEAR, Pair, Pairs, is_telling
from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.dataflow import OperationFailed
from tensortap._core.graph import Operation
from tensortap._numerics import measure
from tensortap._numerics.matching import conformed
from tensortap._numerics.thresholds import HALF_ROUNDOFF

_FEWEST_ON_LEVELS = 4  # elements, since one number is near another by chance
_MOST_ON_LEVELS = 3  # partners that are measured in full
AS_NEAR = 1.5  # times a pair's error, within which another might be the true one


class Proposers:
    """`tail` gives the operations that follow one, and need nothing that is yet to be computed."""

    def __init__(self, pairs: Pairs, tail: Callable[[Operation], Sequence[Operation]]) -> None:
        self._pairs, self._store, self._tail = pairs, pairs.store, tail

    def pair_for(
        self, name: str, value: Array, found: Fingerprint, assumed: Pair | None = None
    ) -> Pair | None:
        """The pair in which a value is right but for its precision, if there is one.

        A quantized value that is wrong gets its pair too, so that no longer part hides it.
        """
        pairs = self._pairs
        pairs.coarsest = max(pairs.coarsest, measure.roundoff(value.dtype))
        if pairs.flow.levels and pairs.is_on_levels(pairs.own_part(name, assumed)):
            return self._on_levels(name, value, found, assumed)
        near = max(NEAR, 16 * pairs.coarsest)
        for proposed in (self._by_rows, self._by_numbers)[:: 1 if pairs.selector.is_used else -1]:
            for pair in proposed(name, value, found, near):
                if not (pair := pairs.judged(pair, value, assumed)).deviation.is_wrong:
                    is_finite = found.is_masked and bool(np.isfinite(value).all())
                    return replace(pair, is_finite=is_finite)
        return None

    def _fits(
        self, name: str, value: Array, origins: Sequence[str]
    ) -> Iterator[tuple[float, Pair]]:
        for twin in (twin for origin in origins for twin in self._store.twins[origin]):
            error, layout = layouts.nearest(self._store[twin], value)
            yield error, Pair(name, twin, layout, value.dtype)

    def _by_numbers(
        self, name: str, value: Array, found: Fingerprint, near: float
    ) -> Iterator[Pair]:
        """Values of the same size, in any order of axes."""
        fits = self._fits(name, value, self._store.alike(found, near, self._pairs.passed))
        # In a half type, a stream with a few huge elements looks alike in many layers.
        is_coarse = self._pairs.coarsest > HALF_ROUNDOFF
        ranked = sorted(fits, key=lambda x: x[0]) if is_coarse else fits
        return (pair for error, pair in ranked if error <= 4 * near)

    def _by_rows(self, name: str, value: Array, found: Fingerprint, near: float) -> Iterator[Pair]:
        """What the same code yields in the reference, for more or fewer samples or positions."""
        op = self._pairs.flow.source.producers[name]
        for partner in self._pairs.partners(op) if is_telling(value, found) else ():
            for twin in partner.outputs[op.outputs.index(name) :][:1]:
                if arrays.is_inexact(other := self._store.get(twin)) and is_numbers(other):
                    assert other is not None
                    fits = self._pairs.selector.nearest(other, value)
                    yield from (Pair(name, twin, x, value.dtype) for e, x in fits if e <= 4 * near)

    def _on_levels(
        self, name: str, value: Array, found: Fingerprint, assumed: Pair | None
    ) -> Pair | None:
        """The nearest of the next values, if levels explain the rest.

        A small bias is lost among the levels, so a value before it looks like the one after. Such
        a pair must be borne out by a later one. If it is not, a longer part is judged.
        """
        if value.size < _FEWEST_ON_LEVELS or not is_telling(value, found):
            return None
        pairs, store = self._pairs, self._store
        reads = (x for x in pairs.own_part(name, assumed).reads if x in pairs.pairs)
        read = [store.origins[pairs.pairs[x].counterpart] for x in reads]
        read += [store.origins[assumed.counterpart]] if assumed else store.flow.inputs
        origins = [x for x in read if np.size(store[x]) == value.size]
        origins += [*store.ahead(value.size, pairs.passed), *store.alike(found, 0.1, pairs.passed)]
        fits = self._fits(name, value, [x for x in dict.fromkeys(origins) if is_numbers(store[x])])
        nearest: dict[str, Pair] = {}
        for error, pair in sorted(fits, key=lambda x: x[0]):
            if error < layouts.CORRELATED and len(nearest) < _MOST_ON_LEVELS:
                nearest.setdefault(store.origins[pair.counterpart], pair)
        errors = {pair: self._error(value, pair) for pair in nearest.values()}
        least = min(errors.values(), default=math.inf)
        rivals = sorted((x for x in errors if errors[x] <= AS_NEAR * least), key=errors.__getitem__)
        judged = []
        for rival in rivals:
            judged.append(pair := pairs.judged(rival, value, assumed))
            if pair.deviation.is_wrong:
                continue
            # A pair in a trial only shows that what was assumed leads somewhere.
            if assumed or self._is_borne_out(pair):
                return pair
            if len(rivals) == 1 and not self._has_later_rival(pair, value, least):
                return pair
        is_wrong = judged and judged[0].deviation.is_wrong
        return judged[0] if is_wrong and not assumed and self._is_borne_out(judged[0]) else None

    def _error(self, value: Array, pair: Pair) -> float:
        expected = pair.layout.apply(self._store[pair.counterpart])
        return measure.relative_error(conformed(value, expected), expected)

    def _is_borne_out(self, pair: Pair) -> bool:
        pairs, origins = self._pairs, self._store.origins
        tail = self._tail(pairs.flow.source.producers[pair.name])
        for name, value in pairs.trial([op for op in tail if op not in pairs.flow.levels], pair):
            if is_numbers(value) and is_telling(value, found := Fingerprint.of(value)):
                is_exact = not pairs.is_on_levels(pairs.own_part(name, pair))
                later = is_exact and self.pair_for(name, value, found, pair)
                if later and origins[later.counterpart] != origins[pair.counterpart]:
                    return True
        return False

    def _has_later_rival(self, pair: Pair, value: Array, error: float) -> bool:
        """Whether a next operation, other than a conversion, comes nearer."""
        pairs, producers = self._pairs, self._pairs.flow.source.producers
        counterpart, seen = self._store[pair.counterpart], {pair.name: Fingerprint.of(value)}
        for name, later in pairs.trial(self._tail(producers[pair.name]), None):
            if not (is_numbers(later) and arrays.is_inexact(later) and later.size == value.size):
                continue
            seen[name], op = Fingerprint.of(later), producers[name]
            is_moved = any(x in seen and seen[x].is_twin(seen[name]) for x in op.inputs)
            rival = replace(pair, layout=layouts.nearest(counterpart, later)[1])
            if is_moved or op in pairs.flow.levels:
                continue
            if (other := self._error(later, rival)) <= AS_NEAR * error:
                ours, theirs = map(self._error_on_zeros, (pair, replace(rival, name=name)))
                if ours == math.inf or (theirs, other) < (ours, error):
                    return True
        return False

    def _error_on_zeros(self, pair: Pair) -> float:
        """There, the levels of a weight hide no bias."""
        try:
            probe = self._pairs.on_zeros(pair)
            value = conformed(probe.run(unrounded(self._pairs.flow.levels)), probe.expected)
        except OperationFailed:
            return math.inf
        return measure.relative_error(value, probe.expected, math.inf)
