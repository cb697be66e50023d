"""Running the model as one stage leaves it, and judging the outcome."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensortap._backends.dynamo.compiled import run_once
from tensortap._backends.dynamo.redirect import Backend
from tensortap._backends.dynamo.stages import parting
from tensortap._backends.dynamo.stages.alignment import Alignment
from tensortap._backends.dynamo.stages.growth import Drift
from tensortap._backends.dynamo.stages.pool import Pool
from tensortap._backends.dynamo.stages.tracing import traced
from tensortap._backends.pytorch.model import TorchModel
from tensortap._backends.pytorch.translation import Translation
from tensortap._core.errors import Error
from tensortap._core.findings import Audit, Finding, Mismatch
from tensortap._core.records import Stage
from tensortap._core.subject import Results
from tensortap._numerics import results

# How eager refuses a copy between overlapping memory, which a compiled kernel just gets wrong.
_OVERLAP = "refer to a single memory location"


@dataclass(frozen=True)
class Rung:
    """A back end that stops after one stage, and runs the graphs that it has by then."""

    stage: Stage
    backend: Callable[[Pool, Mapping[str, Any]], Backend]


def _captured(pool: Pool, settings: Mapping[str, Any]) -> Backend:
    def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        run = pool.runner(module)
        return lambda *arguments: run(arguments)

    return backend


DYNAMO = Rung("dynamo", _captured)


class Ladder:
    """Judges rungs by the results in `wrong`, which the compiled model gets wrong."""

    def __init__(
        self, model: TorchModel, keywords: Mapping[str, Any], wrong: Collection[str]
    ) -> None:
        self._model = model
        self._keywords = keywords
        self._wrong = wrong
        self._eager = self._relevant(model.reference())

    def earliest(self, rungs: Sequence[Rung]) -> Audit:
        """The audit of the first rung that is wrong. If the last is right, none is."""
        last = self.audit(rungs[-1])
        earlier = (self.audit(rung) for rung in rungs[:-1] if last.findings)
        return next((audit for audit in earlier if audit.findings), last)

    def audit(self, rung: Rung) -> Audit:
        with contextlib.closing(Pool()) as pool:
            try:
                run = run_once(self._model, self._keywords, lambda own: rung.backend(pool, own))
            except Error as error:
                if _OVERLAP in str(error) and pool.failed_at is not None:
                    return Audit(findings=[_overlap(rung.stage, pool.failed_at)])
                raise
            theirs = self._relevant(run)
            if not results.differing(theirs, self._eager):
                return Audit()
            return self._explain(rung.stage, theirs, pool)

    def _explain(self, stage: Stage, theirs: Results, pool: Pool) -> Audit:
        model, alignment = self._model, Alignment(pool)
        ours = self._relevant(model.reference(around=traced(alignment.visit, model.function)))
        audit = Audit()
        wrong = results.first_mismatch(theirs, ours)
        if wrong is None:
            model.reference(around=traced(Drift(alignment.entries, audit).visit, model.function))
            audit.accumulated = results.largest_error(theirs, self._eager)[1]
            return audit
        roots = [alignment.writer_of(ours.get(name)) for name in results.differing(theirs, ours)]
        # A result that was copied out of the model cannot be told from any other end of the run.
        ends = [entry for entry in alignment.entries if None in roots and not entry.children]
        lost = parting.unmatched_behind([*filter(None, roots), *ends])
        if any(entry.is_random for entry in lost):
            audit.random = True
            audit.warnings.append("What follows a random draw was not checked before the kernels.")
            return audit
        name, mismatch = wrong
        untraced = None if alignment.writer_of(ours.get(name)) else theirs.get(name)
        found = parting.locate(stage, alignment.entries, lost, pool, mismatch, untraced)
        return Audit(findings=[found])

    def _relevant(self, found: Results) -> Results:
        return {name: value for name, value in found.items() if name in self._wrong}


def _overlap(stage: Stage, node: torch.fx.Node) -> Finding:
    """The write, and the views that it reads, between which a copy has gone missing."""
    translation = Translation(node.graph)
    write = translation.operations[node]
    # A write that a pass made has no line of its own, but what goes on to read its result has.
    near = [node, *node.all_input_nodes, *node.users]
    suspects = [translation.operations[x] for x in near if x in translation.operations]
    placed = tuple(op for op in suspects if op.lines) or (write,)
    return Finding(stage, Mismatch("in that it overwrites memory that it has yet to read"), placed)
