"""Eager PyTorch as the reference for one compiled run, with that run's random numbers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from tensortap._core.results import Reference, Results
from tensortap._models.pytorch import generators
from tensortap._models.pytorch.draws import Drawn, Draws
from tensortap._models.pytorch.run import Run
from tensortap._models.pytorch.sharing import Replaying, Sharing
from tensortap._numerics import results

NAME = "eager PyTorch"

Around: TypeAlias = contextlib.AbstractContextManager[Any]
# Runs the model in eager, in float64 if told so, and inside the given contexts, outermost first.
RunEager: TypeAlias = Callable[[bool, list[Around]], Run]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EagerReference(Reference):
    """A reference that can run again under further modes."""

    sharing: Callable[[], Sharing | None]  # gives whatever runs inside it the compiled run's draws
    run_eager: RunEager

    def run_inside(self, around: Around) -> Run:
        return self.run_eager(False, [*filter(None, [self.sharing()]), around])


def sharing_draws(run_eager: RunEager, record: Draws, own: Drawn | None = None) -> EagerReference:
    """`record` is the compiled run's. `own` spares a run where no graph drew anything."""
    sharing = Sharing(record)
    if record.graphs or own is None or own.draws.end != record.end:
        is_random = bool(record.graphs) or own is not None or record.end != record.start
        own = run_eager(False, [sharing] * is_random)
    else:
        is_random = own.draws.end != own.draws.start
    unshared = _unshared(run_eager, record, sharing, own)
    seeds = itertools.count(1)

    def run(precise: bool) -> Results:
        if unshared and not precise:
            return run_eager(False, [_seeded(next(seeds))])
        if not (is_random and precise):
            return run_eager(precise, [Sharing(record)] * is_random)
        keeping = Sharing(record, keeps=True)
        run_eager(False, [keeping])
        return run_eager(True, [Replaying(keeping.kept)])

    return EagerReference(
        NAME,
        own,
        run,
        shares_draws=bool(record.graphs) and not unshared,
        unshared=unshared,
        sharing=lambda: Sharing(record) if is_random else None,
        run_eager=run_eager,
    )


def _unshared(run_eager: RunEager, record: Draws, sharing: Sharing, found: Drawn) -> str | None:
    if record.others not in (found.draws.others, None):
        return "the compiled model does not draw from Python's or NumPy's generator as eager does"
    places = [sorted(draw.lines, key=str) for draw in sharing.unserved]
    if sharing.strays and not places:
        # The compiler leaves out a draw that nothing depends on.
        filled = (Sharing(record, dict.fromkeys(sharing.strays, number)) for number in (0, 1))
        if not all(results.identical(run_eager(False, [mode]), found) for mode in filled):
            places = [list(place.lines) for place in sharing.strays.values()]
    if not places and (sharing.has_reached_end or record.end in (found.draws.end, None)):
        return None
    where = next((f" at {lines[0]}" for lines in places if lines), "")
    return f"the random numbers that are drawn{where} cannot be shared with {NAME}"


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """A run of the model puts the generators back afterwards."""
    generators.seed(seed, with_numpy=True)
    yield
