"""Choosing the mix for two models that a walk has judged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from tensortap._compare import inputs, padding
from tensortap._compare.auditing import Parts
from tensortap._compare.lowered.flows import QuantizedParts
from tensortap._compare.lowered.ranking import Mix
from tensortap._compare.lowered.weights import QuantizedWeights
from tensortap._core import registry
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._numerics.matching import Matched
from tensortap._numerics.thresholds import HALF_ROUNDOFF
from tensortap._pipeline import choice


@contextlib.contextmanager
def mix_for(
    sides: tuple[Side, Side],
    is_eager: bool,
    calls: Sequence[Call],
    worst: Matched,
    parts: Parts,
) -> Iterator[Mix | None]:
    """None unless the second side has a lower precision. `parts` are those of the `worst` call."""
    (reference, other), walk = sides, parts.walk
    is_lower = other.narrowness.quantized > reference.narrowness.quantized
    if walk:
        is_lower |= walk.pairs.run.coarsest() > max(HALF_ROUNDOFF, walk.pairs.store.run.coarsest())
    own = choice.registration_of(other.model).mix

    def turn_to(at: int) -> None:
        inputs.give(calls[at], reference, other)

    def again(at: int) -> Matched:
        turn_to(at)
        return padding.left_out(Matched.of(reference.results(), other.results()), reference)

    if (
        not is_lower
        or (parts.originals and parts.audit.divergence)
        or reference.draws()
        or other.draws()
    ):
        yield None
    elif own and is_eager and type(reference) is type(other):
        for side in (other, reference):  # a mix makes each call from the models' first state
            side.rewind()
        made = [worst] if len(calls) == 1 else list(map(again, range(len(calls))))
        with registry.load(own)(reference, other, made, turn_to) as mix:
            yield mix
    elif parts.originals and other.narrowness.quantized and walk and not walk.failures:
        with QuantizedWeights(sides, parts.originals, worst, calls) as mix:
            yield mix
    elif walk and walk.pairs.flow.levels and not (walk.places or walk.failures):
        with QuantizedParts(walk, worst) as mix:
            yield mix
    else:
        yield None
