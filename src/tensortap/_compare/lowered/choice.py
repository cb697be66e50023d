"""Choosing the mix for two models that a walk has judged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tensortap._compare.lowered import flows, weights
from tensortap._compare.lowered.compared import Compared
from tensortap._compare.lowered.ranking import Mix
from tensortap._core import registry
from tensortap._numerics.thresholds import HALF_ROUNDOFF
from tensortap._pipeline import choice


@contextlib.contextmanager
def mix_for(compared: Compared) -> Iterator[Mix | None]:
    """The first that suits the models. None unless the second has a lower precision."""
    reference, other, walk = compared.reference, compared.other, compared.parts.walk
    is_lower = compared.is_quantized
    if walk:
        is_lower |= walk.pairs.run.coarsest() > max(HALF_ROUNDOFF, walk.pairs.store.run.coarsest())
    if is_lower and not (reference.draws() or other.draws()):
        own = choice.registration_of(other.model).mix
        makers = [registry.load(own)] if own and type(reference) is type(other) else []
        for make in (*makers, weights.mix_of, flows.mix_of):
            with make(compared) as mix:
                if mix:
                    yield mix
                    return
    yield None
