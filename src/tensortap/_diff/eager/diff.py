"""Comparing two recordings of all operations, iteration by iteration."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator

from tensortap._core import progress
from tensortap._core.errors import Error
from tensortap._core.findings import Audit, Cause, Drift, Growth, Row
from tensortap._core.graph import as_operation
from tensortap._core.precision import FLOAT32_ROUNDOFF, TF32_ROUNDOFF
from tensortap._core.records import Step
from tensortap._core.text import counted, listing
from tensortap._diagnose import verdict
from tensortap._diagnose.reporting import report_on
from tensortap._diff.eager import ranks
from tensortap._diff.eager.allowance import Standing, roundoff_of, traits_of
from tensortap._diff.eager.blame import blame
from tensortap._diff.eager.graph import FoldedGraph, FoldedNode
from tensortap._diff.eager.pairing import Context, StretchPairing
from tensortap._diff.eager.partners import renamed
from tensortap._diff.eager.results import Results, title_of
from tensortap._diff.eager.run import RecordedRun, StretchIndex
from tensortap._numerics.joining import WHOLE
from tensortap._numerics.thresholds import UNRECOGNIZABLE, most_rounding
from tensortap._recording.operations import STEP, Site
from tensortap._recording.reader import Recording
from tensortap._report.content import Coverage, Distance, Unchecked, saying, with_evidence
from tensortap._report.report import Report

_KERNELS = ("torch", "CPU", "GPU", "cuDNN")  # the starts of the surroundings that choose them
_ROUNDOFFS = {"tf32": TF32_ROUNDOFF, "bf16": 2.0**-8}
_LEAP = 1e3  # times that a harmless difference must grow in one operation to be told of
_SHOWN_AFTER = 20  # iterations that the chart has beyond a divergence
_ONLY_HERE = "nothing in A has these numbers"
_HEALED = "it differs from its counterpart, as one rank's share may, but no compared result does"


def report(a: Recording, b: Recording, is_exact: bool) -> Report:
    return _Diff(RecordedRun(a), RecordedRun(b), is_exact).report()


class _Diff:
    """Two runs side by side. It holds their first stretch and the latest two."""

    def __init__(self, a: RecordedRun, b: RecordedRun, is_exact: bool) -> None:
        self._a, self._b, self._trains = a, b, bool(a.steps or b.steps)
        theirs, own = a.surroundings, b.surroundings
        self._around = {k: (x, theirs[k]) for k, x in own.items() if theirs.get(k, x) != x}
        has_same_kernels = all(
            theirs.get(k) == own.get(k) for k in {*own, *theirs} if k.startswith(_KERNELS)
        )
        reduced = max(_ROUNDOFFS.get(x, 0.0) for x in (*theirs.values(), *own.values(), ""))
        self._context = Context((a, b), is_exact, has_same_kernels, reduced)
        self._audit, self._gaps = Audit(), dict.fromkeys(_damage(a, b))
        self._distances: list[Distance] = []
        self._unchecked: dict[Unchecked, None] = {}
        self._growth: Growth | None = None
        self._first: tuple[int, Site] | None = None  # where the bits differ
        self._shown: StretchPairing | None = None
        self._operations = self._alone = self._results = self._offset = 0
        self._are_identical, self._has_differed = True, False
        try:
            if all(len(run.parts) == run.first.manifest.ranks for run in (a, b)):
                self._offset = _offset(a, b)
                self._walk()
        except Error as error:
            self._gaps[str(error)] = None

    def _moments(self) -> Iterator[tuple[StretchIndex, StretchIndex]]:
        a, b, offset = self._a, self._b, self._offset
        first, last = max(-offset, 0), min(b.steps, a.steps - offset)
        if first or last < b.steps:
            spans = [(0, first), (last, b.steps)]
            beyond = listing([_span(start, end) for start, end in spans if start < end])
            self._gaps[
                f"A has no counterpart of B's {beyond}. If A is the shorter run, swap them."
            ] = None
        has_one_end = last == b.steps == a.steps - offset
        for iteration in range(first, last + has_one_end):
            counts = a.stretches_in(iteration + offset), b.stretches_in(iteration)
            if counts[0] != counts[1] and not self._trains:
                self._gaps["One run calls its modules more often than the other."] = None
            for at in range(-min(counts), 0) if self._trains else range(min(counts)):
                yield StretchIndex(iteration + offset, at), StretchIndex(iteration, at)

    def _walk(self) -> None:
        context, left = self._context, _SHOWN_AFTER
        for moments in self._moments():
            iteration, digests = moments[1].iteration, self._b.digests(moments[1])
            if iteration % 100 == 99:
                progress.announce(f"comparing iteration {iteration + 1:,}")
            if self._distances and digests == self._a.digests(moments[0]):
                self._operations += sum(count for _, count in digests)
                errors = dict.fromkeys(self._distances[-1].errors, 0.0)
                self._distances += [Distance(iteration, errors)] * (iteration < self._b.steps)
                continue
            results = Results(pairing := StretchPairing(context, moments), self._trains)
            context.earlier = [*context.earlier[:1], *context.earlier[1:][-1:], pairing]
            errors = results.distances()
            is_last = self._trains and iteration == self._b.steps
            self._distances += [Distance(iteration, errors)] * (bool(errors) and not is_last)
            if self._audit.divergence:
                if (left := left - 1) == 0:
                    return
                continue
            self._operations += sum(count for _, count in digests)
            self._take(pairing, results)
            if not self._audit.divergence and max(errors.values(), default=0.0) > UNRECOGNIZABLE:
                known = f"The runs are known to agree up to iteration {iteration - 1}. "
                self._gaps[
                    f"{known * (iteration > 0)}In iteration {iteration}, rounding has "
                    "grown so large that nothing can be told from it."
                ] = None
                return

    def _take(self, pairing: StretchPairing, results: Results) -> None:
        self._results += len(results.paired)
        firsts = (x.outputs[0] for x in pairing.b.nodes.values() if not x.kind.startswith("<"))
        self._alone += sum(x.parts.count for x in firsts if not pairing.standings[x].partner)
        self._are_identical &= results.are_identical
        if wrong := results.first_wrong():
            collectives = ranks.wrong_collectives(self._b, pairing.moments[1])
            self._audit.divergence = next(collectives, None) or blame(pairing, wrong)
            self._shown = pairing
            return
        if results.weighted:
            reason = "it is scaled or split in another way, and only its gradients were compared"
            self._unchecked[Unchecked("the loss", reason)] = None
        for side, node, is_needed in results.unpaired():
            if is_needed:
                self._gaps[f"Only {side} has {title_of(node)}."] = None
            elif pairing.moments[1].iteration < self._b.steps or not self._trains:
                self._unchecked[Unchecked(title_of(node), f"only {side} has it")] = None
        noted = self._first, self._growth
        for value, found in pairing.standings.items():
            if found.agrees and found.error and not value.node.kind.startswith("<"):
                self._note(pairing, value.node, found)
        self._shown = (
            self._shown if self._shown and noted == (self._first, self._growth) else pairing
        )

    def _note(self, pairing: StretchPairing, node: FoldedNode, found: Standing) -> None:
        """A value that differs by rounding may be the first to, or make the steepest leap."""
        # The bits of a value that is spread in another way cannot be compared.
        if not self._has_differed and found.gap and found.gap.layout in ("same", "copied"):
            self._first = pairing.moments[1].iteration, node.site
        self._has_differed = True
        before = max((pairing.standings[x].error for x in node.inputs), default=0.0)
        factor = found.error / max(
            before, roundoff_of([*node.inputs, *node.outputs]), FLOAT32_ROUNDOFF
        )
        # A value that is zero but for rounding has a large error, and no effect.
        is_noise = found.error > UNRECOGNIZABLE or traits_of(node).sums
        if not is_noise and factor > (self._growth.factor if self._growth else _LEAP):
            cause: Cause = "tie" if traits_of(node).jumps and before else "rounding"
            operation = as_operation(node.kind, node.site.lines, node.site.module)
            self._growth = Growth(before, found.error, factor, operation, cause)

    def report(self) -> Report:
        audit, divergence = self._audit, self._audit.divergence
        audit.rows = (
            list(_rows(self._shown, not divergence)) if self._shown and self._results else []
        )
        errors = [
            x
            for x in self._distances
            if not divergence or x.iteration <= (divergence.iteration or 0)
        ]
        error = max((max(x.errors.values()) for x in errors), default=0.0)
        if not self._are_identical:
            growths = (self._growth,) if self._growth else ()
            audit.drifts.append(Drift(None, max(error, FLOAT32_ROUNDOFF / 2), growths))
        gaps = list(self._gaps)
        gaps = [*gaps[:4], *[f"{len(gaps) - 4:,} more things were not compared."] * (len(gaps) > 4)]
        if not (self._results or gaps):
            gaps = ["The recordings have no result in common to compare."]
        decision = verdict.decide(None, [audit] if self._results else [], gaps=gaps)
        if not self._results:
            decision = dataclasses.replace(decision, sentences=gaps)
        elif decision.is_cleared:
            decision = dataclasses.replace(decision, sentences=self._agreement(error))
        coverage = Coverage(self._operations, self._operations - self._alone)
        warnings = gaps if divergence else ()
        found = report_on(decision, [audit], [self._scope()], warnings, None, coverage)
        if decision.cause and self._first and not self._growth:
            site, shown = self._first[1], self._shown.b.nodes.values() if self._shown else ()
            step = next((at for at, x in enumerate(shown) if x.site == site), None)
            found = with_evidence(found, lines=site.lines[:1], module=site.module, step=step)
        if self._around:
            told = [f"{key} is {x}, and {y} in A" for key, (x, y) in self._around.items()]
            found = saying(found, f"Around the runs: {'; '.join(told)}.")
        found = dataclasses.replace(
            found,
            unchecked=tuple(self._unchecked),
            calls=len(errors),
            error=error if errors else None,
        )
        moment = self._shown.moments[1].iteration if self._shown else 0
        caption = (f"The operations are those of B, in iteration {moment}.",)
        distances = tuple(self._distances)
        return with_evidence(found, source=self._b.source, distances=distances, caption=caption)

    def _agreement(self, error: float) -> list[str]:
        if self._are_identical:
            return ["All results have the same bits."]
        told = f"The results differ only by rounding, and by at most about {error:.2g}."
        if self._first is None:
            return [told]
        iteration, site = self._first
        where = " of the backward pass" * (site.phase == "backward")
        where += "".join(f" ({line})" for line in site.lines[:1])
        return [told, f"Their bits first differ in iteration {iteration}, at {site.kind}{where}."]

    def _scope(self) -> str:
        counts = {len(x.parts) for x in (self._a, self._b)}
        ranks = f", on {len(self._b.parts):,} against {counted(len(self._a.parts), 'rank')}"
        operations = counted(self._operations - self._alone, "operation")
        done = f"Compared {operations}{ranks * (counts != {1})}"
        if not (self._trains and self._distances):
            return f"{done}."
        first, last = self._distances[0].iteration, self._distances[-1].iteration
        if self._audit.divergence and self._shown:
            last = self._shown.moments[1].iteration
        theirs = f", against A's {_span(first + self._offset, last + 1 + self._offset)}"
        is_whole = not self._offset and self._a.steps == self._b.steps
        rest = "" if is_whole else f"{theirs} of {self._a.steps:,}"
        return f"{done}, in {_span(first, last + 1)}{rest}."


def _span(start: int, end: int) -> str:
    return f"iteration {start}" if end - start == 1 else f"iterations {start} to {end - 1}"


def _damage(a: RecordedRun, b: RecordedRun) -> Iterator[str]:
    for side, run in (("A", a), ("B", b)):
        yield from run.recording.damage
        cut = [str(rank) for rank, part in run.parts.items() if not part.is_whole]
        if cut and not run.recording.damage:
            on = f", on rank {listing(cut)}" * (len(run.parts) > 1)
            yield f"{side} stops before the end of its run{on}."


def _offset(a: RecordedRun, b: RecordedRun) -> int:
    """How many iterations A is ahead where the runs have the same weights, as after resuming."""
    if not (a.steps and b.steps):
        return 0
    first_of_a, first_of_b = a.graph(StretchIndex(0)), b.graph(StretchIndex(0))
    errors = {0: _apart(first_of_a, first_of_b)}
    for offset in (*range(1, a.steps), *range(-1, -b.steps, -1)):
        if min(errors.values()) <= most_rounding(FLOAT32_ROUNDOFF) / 64:
            break
        later = a.graph(StretchIndex(offset)) if offset > 0 else b.graph(StretchIndex(-offset))
        errors[offset] = _apart(*((later, first_of_b) if offset > 0 else (first_of_a, later)))
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < errors[0] / 8 else 0


def _apart(a: FoldedGraph, b: FoldedGraph) -> float:
    """The typical error of the weights that are about to be stepped."""
    theirs, own = (
        {x.name: x.inputs[0] for x in y.nodes.values() if x.kind == STEP} for y in (a, b)
    )
    names = renamed(a, b)
    pairs = ((x, theirs.get(names.get(name or "", name))) for name, x in own.items())
    errors = [x.parts.gap(y.parts, WHOLE, False, True).error for x, y in pairs if y]
    return min(statistics.median_high(errors), 1.0) if errors else 1.0


def _rows(pairing: StretchPairing, results_agree: bool) -> Iterator[Row]:
    """One for each node, by its first value."""
    names: dict[FoldedNode, str] = {}
    for index, node in enumerate(pairing.b.nodes.values()):
        site, found = node.site, pairing.standings[node.outputs[0]]
        kind = node.kind.strip("<>")
        name = names[node] = f"{title_of(node)} ({kind})" if node.name else f"{kind}_{index}"
        reads = tuple(names[x.node] for x in node.inputs)
        call = f"{' + '.join(site.ops[::-1]) or kind}({', '.join(reads)})"
        code = name if node.name else f"{name} = {call}"
        step = Step(
            index, name, (name,), site.ops or (kind,), site.lines, site.module, site.phase, code
        )
        if found.gap and (found.agrees or not results_agree):
            allowance = None if found.agrees else found.allowance()
            yield Row(step, reads, min(found.gap.error, 1e3), allowance, wrong=not found.agrees)
        else:
            yield Row(step, reads, unchecked=_HEALED if found.gap else _ONLY_HERE)
