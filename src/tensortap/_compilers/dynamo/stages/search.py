"""Running the model as one stage leaves it, and judging the outcome."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensortap._compilers.dynamo.compiled import MakeBackend
from tensortap._compilers.dynamo.redirect import Backend
from tensortap._compilers.dynamo.stages import divergence
from tensortap._compilers.dynamo.stages.alignment import Alignment, Drifting
from tensortap._compilers.dynamo.stages.pool import Pool, runner
from tensortap._compilers.dynamo.stages.tracing import traced
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Audit, Drift, Finding, Mismatch
from tensortap._core.records import Stage
from tensortap._core.results import Fact, Results
from tensortap._models.pytorch.origins import ModulePaths
from tensortap._models.pytorch.reference import EagerReference
from tensortap._models.pytorch.translation import Translation, view_chain
from tensortap._numerics import results
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.difference import Difference
from tensortap._numerics.thresholds import AS_GOOD_AS_REFERENCE


@dataclass(frozen=True)
class StageBackend:
    """A back end that stops after one stage, and runs the graphs that it has by then."""

    stage: Stage
    make: MakeBackend


def _captured(settings: Mapping[str, Any]) -> Backend:
    def backend(module: torch.fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        run = runner(module)
        return lambda *arguments: run(arguments)

    return backend


DYNAMO = StageBackend("dynamo", _captured)


class StageSearch:
    """The search for the first stage that gets wrong the results in `wrong`.

    `run_with` runs the model under another back end.
    """

    def __init__(
        self,
        reference: EagerReference,
        run_with: Callable[[MakeBackend], Results],
        paths: ModulePaths,
        wrong: Collection[str],
    ) -> None:
        self._reference = reference
        self._run_with = run_with
        self._paths = paths
        self._wrong = wrong

    def earliest(self, backends: Sequence[StageBackend]) -> Audit:
        """The audit of the first stage that is wrong. If one is right, so are those before it."""
        last, audit = self.audit(backends[-1]), functools.cache(self.audit)
        # Most faults are in the passes, which one more compile then shows.
        with contextlib.suppress(Error):
            if len(backends) > 1 and last.findings and not audit(backends[-2]).findings:
                return last
        for backend in backends[:-1] if last.findings else ():
            try:
                if audit(backend).findings:
                    return audit(backend)
            except Error as error:
                findings = [dataclasses.replace(finding, stage=None) for finding in last.findings]
                unseen = f"the stage {backend.stage}: {first_line(error)}"
                return Audit(findings=findings, blind_spots=[unseen])
        return last

    def audit(self, backend: StageBackend) -> Audit:
        sharing = self._reference.sharing()
        with Pool(sharing or contextlib.nullcontext()) as pool:
            try:
                run = self._run_with(backend.make)
            except Error:
                if pool.failed_at is not None and _reads_what_it_writes(pool.failed_at):
                    return Audit(findings=[_overlap(backend.stage, pool.failed_at)])
                raise
            comparison = Comparison(run, self._reference)
            found = [x for x in comparison.beyond(AS_GOOD_AS_REFERENCE) if x.name in self._wrong]
            if found and (comparison.doubt or (sharing and sharing.unserved)):
                found = [x for x in comparison.malformed() if x in found]
                if not (found or comparison.doubt):
                    raise Error("it draws its random numbers differently")
            return self._explain(backend.stage, comparison, found, pool) if found else Audit()

    def _explain(
        self, stage: Stage, comparison: Comparison, found: Sequence[Difference], pool: Pool
    ) -> Audit:
        alignment = Alignment(pool)
        run = self._reference.run_inside(traced(alignment.visit, self._paths))
        theirs, ours = comparison.actual, comparison.comparable(run)
        left = (comparison.residue(x.name, ours.get(x.name)) for x in found)
        told = {
            x.name: results.mismatch_of(x.name, theirs, ours)
            for x in filter(comparison.is_far, left)
        }
        mismatches = {name: mismatch for name, mismatch in told.items() if mismatch}
        if not mismatches:
            drifting = Drifting(alignment.entries)
            self._reference.run_inside(traced(drifting.visit, self._paths))
            wholes = [Drift(*x.as_whole) for x in found if x.as_whole]
            return Audit(drifts=[*wholes, *drifting.drifts.values()])
        name, mismatch = next(iter(mismatches.items()))
        fact = next((x for x in (theirs.get(name), ours.get(name)) if isinstance(x, Fact)), None)
        if fact is not None:
            writer = alignment.writers.get(run.memory.get(fact.about or ""))
            makers = [writer] if writer else alignment.entries[-1:]
            suspects = tuple(entry.as_operation() for entry in makers)
            return Audit(findings=[Finding(stage, mismatch, suspects, result=name)])
        roots = [alignment.writers.get(run.memory.get(name)) for name in mismatches]
        # A result that no operator wrote cannot be told from any other end of the run.
        ends = [entry for entry in alignment.entries if None in roots and not entry.children]
        lost = divergence.unmatched_behind([*filter(None, roots), *ends])
        untraced = None if roots[0] else theirs.get(name)
        finding = divergence.locate(stage, alignment.entries, lost, pool, mismatch, untraced)
        return Audit(findings=[dataclasses.replace(finding, result=name)])


def _reads_what_it_writes(node: torch.fx.Node) -> bool:
    """Eager refuses a write between overlapping views, which a compiled kernel just gets wrong."""
    is_write = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    bases = [view_chain(operand)[0] for operand in node.all_input_nodes]
    return is_write and len(set(bases)) < len(bases)


def _overlap(stage: Stage, node: torch.fx.Node) -> Finding:
    """The write, and the views that it reads, between which a copy has gone missing."""
    translation = Translation(node.graph)
    write = translation.operations[node]
    # A write that a pass made has no line of its own, but what goes on to read its result has.
    near = [node, *node.all_input_nodes, *node.users]
    suspects = [translation.operations[x] for x in near if x in translation.operations]
    placed = tuple(op for op in suspects if op.lines) or (write,)
    return Finding(stage, Mismatch("in that it overwrites memory that it has yet to read"), placed)
