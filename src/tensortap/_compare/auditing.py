"""The audit of one call of two models, whose values pair by their numbers."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tensortap._compare import padding, reach
from tensortap._compare.blame import Blame, blame
from tensortap._compare.culprits import divergence_at
from tensortap._compare.originals import Original, originals_of, restored
from tensortap._compare.precision import at_a_glance
from tensortap._compare.rows import rows_of
from tensortap._compare.selections import Selection
from tensortap._compare.store import Store
from tensortap._compare.walk import Result, Walk
from tensortap._compare.weights import share_no_weight
from tensortap._core.dataflow import Dataflow, OperationFailed, stream
from tensortap._core.findings import Audit, Divergence, Drift, Row
from tensortap._core.graph import Operation, Source
from tensortap._core.precision import ON_LEVELS, ReducedPrecision
from tensortap._core.progress import announce
from tensortap._core.records import Line
from tensortap._core.side import Side
from tensortap._core.text import counted, listing
from tensortap._diagnose import explain
from tensortap._effects.process import return_free_memory
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import Matched
from tensortap._numerics.thresholds import most_rounding
from tensortap._report.content import Coverage

_MOST_PLACES = 8
_MOST_ALIKE = 2  # later places in one model, whose layers mostly repeat a fault
_UNRELATED_FROM = 0.1  # a relative error
DRAWS = "draws random numbers. Put it in eval mode first."
_HIDES_LEVELS = "The other model is quantized, and its layers hide their weights."


@dataclass(frozen=True)
class PairedParts:
    """The judged parts of two models, and a sentence on how much they cover."""

    audit: Audit
    coverage: Coverage = Coverage(0, 0)  # noqa: RUF009
    scope: tuple[str, ...] = ()
    walk: Walk | None = None  # its values are gone, and its pairs are not
    # The error of each result as the other model is written, if it was followed.
    as_written: Mapping[str, float] = field(default_factory=dict)
    originals: Mapping[str, Original] = field(default_factory=dict)  # of its rounded weights


def unpaired(reason: str) -> PairedParts:
    warning = f"Only the results were compared. {reason}"
    return PairedParts(Audit(blind_spots=[reason], warnings=[warning]))


def restricted(matched: Matched, theirs: Dataflow, own: Dataflow) -> tuple[Dataflow, Dataflow]:
    """The reference and the other model with only the matched results, in one order."""
    both = [(a, b) for a, b in matched.names.items() if a in theirs.results and b in own.results]
    return (
        dataclasses.replace(theirs, results={a: theirs.results[a] for a, _ in both}),
        dataclasses.replace(own, results={b: own.results[b] for _, b in both}),
    )


def _without_padding(flow: Dataflow, names: Iterable[str], matched: Matched) -> Dataflow:
    """`names` has the reference's name for each of the flow's results."""
    operations, results = list(flow.source.operations), dict(flow.results)
    for name, (key, value) in zip(names, flow.results.items(), strict=True):
        if name in matched.kept and (last := flow.source.producers.get(value)):
            results[key] = f"{value} without padding"
            operations.append(
                Operation(
                    "unpad",
                    (value,),
                    (results[key],),
                    lambda given, _, name=name: [matched.blanked(name, given[0])],  # type: ignore[misc]
                    last.code,
                    last.lines,
                    last.module,
                )
            )
    return dataclasses.replace(flow, source=Source(operations), results=results)


def parts_of(reference: Side, other: Side, matched: Matched, comparison: Comparison) -> PairedParts:
    """Nothing is `matched` where the other model has failed on its back end."""
    if drawing := [side.title for side in (reference, other) if side.draws()]:
        return unpaired(f"{drawing[0]} {DRAWS}")
    announce("keeping the reference's values")
    theirs, own = reference.dataflow(), other.dataflow()
    return_free_memory()  # a recorded run has had a copy of the weights
    if own.as_run:
        return _without_rounding((reference, other), theirs, own, matched, comparison)
    if other.narrowness.quantized <= reference.narrowness.quantized:
        own = dataclasses.replace(own, levels={})
    elif not own.levels:
        return unpaired(_HIDES_LEVELS)
    return parts_of_flows(theirs, own, matched, comparison)


def _without_rounding(
    sides: tuple[Side, Side],
    theirs: Dataflow,
    own: Dataflow,
    matched: Matched,
    comparison: Comparison,
) -> PairedParts:
    """For a model that rounds on purpose. It is walked without that, on the reference's weights."""
    originals, (reference, other) = originals_of(own, theirs), sides

    def with_results(source: Source, flow: Dataflow, like: Matched) -> Matched:
        values = dict(stream(source, flow.results.values(), flow.inputs))
        found = {b: like.blanked(a, values[flow.results[b]]) for a, b in like.names.items()}
        return dataclasses.replace(like, actual=found)

    exact, as_run, own = matched, 0.0, restored(own, originals)
    assert own.as_run is not None
    with contextlib.suppress(OperationFailed):  # the walk ends at that operation, and says so
        as_run = with_results(own.as_run, own, matched).error
        exact = with_results(own.source, own, matched)
        with padding.worst_sample_alone(exact, reference, other) as is_alone:
            if is_alone:
                theirs, own = reference.dataflow(), restored(other.dataflow(), originals)
                exact = with_results(own.source, own, Matched(reference.results(), {}, exact.names))
    parts = parts_of_flows(theirs, own, exact, comparison)
    parts.audit.drifts.append(Drift(None, as_run))
    parts.audit.reduced += [ON_LEVELS] * bool(other.narrowness.quantized)
    held = f"{len(originals):,} of {counted(len(own.rounded), 'weight')} held to the"
    scope = (*parts.scope, *[f"{held} reference's, and replaced by those."] * bool(own.rounded))
    return dataclasses.replace(parts, scope=scope, originals=originals)


def parts_of_flows(
    theirs: Dataflow,
    own: Dataflow,
    matched: Matched,
    comparison: Comparison,
    rows: Mapping[str, Selection] | None = None,
    kind: str | None = None,
) -> PairedParts:
    """`rows` has those that `matched` was cut to, by the results' names, under that variation."""
    steps, results = len(own.steps), []
    if matched.names:
        theirs, own = restricted(matched, theirs, own)
        theirs, own = (_without_padding(x, theirs.results, matched) for x in (theirs, own))
        both = zip(own.results.values(), theirs.results.items(), strict=True)
        results = [Result(x, twin, (rows or {}).get(name)) for x, (name, twin) in both]
    try:
        with contextlib.closing(Store(theirs)) as store:
            announce("pairing the values")
            walk = Walk(own, store, results)
            audit = (auditing := _Auditing(walk, matched, comparison, kind)).audit()
            walk.pairs.live.clear()
    except OperationFailed as error:
        return unpaired(f"The operations cannot be run one by one: {error}")
    checked = min(walk.steps_run, steps)
    parts = f"{counted(len(audit.rows), 'part')} that {'was' if len(audit.rows) == 1 else 'were'}"
    scope = f"{checked:,} of {counted(steps, 'operation')} checked, in {parts} paired"
    drifts = zip(theirs.results, (auditing.drifts.get(x.name) for x in results), strict=False)
    written = {name: drift.error for name, drift in drifts if drift}
    return PairedParts(
        audit, Coverage(steps, checked), (f"{scope} and judged alone.",), walk, written
    )


class _Auditing:
    def __init__(
        self, walk: Walk, matched: Matched, comparison: Comparison, kind: str | None
    ) -> None:
        self._walk, self._matched, self._comparison, self._kind = walk, matched, comparison, kind
        self._own, self._theirs = walk.pairs.flow, walk.pairs.store.flow
        self._places = sorted(walk.places, key=lambda x: walk.positions.get(x.pair.name, -1))
        self._said = [explain.result(comparison, x) for x in comparison.differences[:1]]
        self._unrun = [
            f"Nothing was checked after {x.operation.kind} ({x.operation.outputs[0]}), which "
            f"fails: {x}"
            for x in walk.failures
        ]

    def audit(self) -> Audit:
        walk, places = self._walk, self._places
        coarsest = walk.pairs.coarsest
        audit = Audit(blind_spots=list(self._unrun), warnings=list(self._unrun))
        audit.reduced.append(ReducedPrecision(operand_roundoff=coarsest))
        audit.reduced += [ON_LEVELS] * any(op in self._own.levels for op in self._behind_results())
        harmless = self._harmless()
        is_followed = self._said and harmless == len(places) and not walk.failures
        self.drifts = drifts = reach.drifts_of(walk) if is_followed else {}
        audit.rows, audit.drifts = rows_of(walk, drifts), list(drifts.values())
        # In one model, they are mostly the culprit again, in an earlier call.
        told = places[:harmless] if not self._kind or harmless == len(places) else []
        for found in (blame(place, walk, self._kind) for place in told[:_MOST_PLACES]):
            audit.warnings.append(f"The results do not show it, but a part differs {_brief(found)}")
        if harmless and self._matched.error > most_rounding(coarsest):
            audit.blind_spots.append("a part differs, and the results do by more than rounding")
        kinds = self._unrelated(), self._at_places(harmless, audit.rows), self._failed()
        audit.divergence = next(itertools.chain(*kinds, self._untraced()), None)
        return audit

    def _behind_results(self) -> Sequence[Operation]:
        return self._own.source.behind(self._own.results.values()) if self._own.levels else ()

    def _errors(self) -> dict[str, float]:
        """Those of the differing results, by the other model's values."""
        names = ((x, self._matched.names[x]) for x in self._comparison.differing)
        results = self._own.results
        return {results[b]: self._matched.errors[a] for a, b in names if b in results}

    def _harmless(self) -> int:
        if self._matched.names and not self._said:
            return len(self._places)
        if self._walk.failures or not self._matched.names:
            return 0
        try:
            return reach.harmless_places(self._walk, self._places, self._errors())
        except OperationFailed:  # for what was mended, which has had an effect then
            return 0

    def _unrelated(self) -> Iterator[Divergence]:
        matched = self._matched
        is_comparable = not (self._kind or self._own.levels)
        if is_comparable and matched.error > _UNRELATED_FROM and share_no_weight(self._places):
            pairs = matched.names.items()
            if any(matched.actual[b].shape != matched.expected[a].shape for a, b in pairs):
                raise matched.refusal()
            unrelated = "The models seem unrelated: no weight of one resembles any of the other."
            yield Divergence((unrelated, *self._said))

    def _at_places(self, start: int, rows: Sequence[Row]) -> Iterator[Divergence]:
        if not (places := self._places[start:]):
            return
        told = places[: 1 + (_MOST_ALIKE if self._kind else _MOST_PLACES)]
        blames = (blame(place, self._walk, self._kind) for place in told)
        first, later = next(blames), list(itertools.islice(blames, 1))
        # One mistake in every layer is told twice, and then only listed.
        later += blames if later and later[0].reasons != first.reasons else ()
        pair = first.place.pair
        assert pair.deviation.mismatch is not None
        # The user knows a value of a graph by the name that it had before it was quantized.
        is_renamed = self._own.levels and not any(op.lines for op in first.reference)
        name = pair.counterpart if is_renamed else pair.name
        theirs = f", the reference's {pair.counterpart}," * (
            pair.counterpart != name and not self._kind
        )
        differs = f"From the same inputs, {name}{theirs} differs {pair.deviation.mismatch.text}."
        others = list(dict.fromkeys(f"Also differs {_brief(x)}" for x in later))
        if rest := [
            Blame(x, x.own.steps[::-1], x.reference.steps[::-1], ())
            for x in places[1 + len(later) :]
        ]:
            names = list(dict.fromkeys(x.module or x.place.pair.name for x in rest))
            others.append(f"So do {listing(names, _MOST_PLACES if self._kind else 99)}.")
        own = first.own or list(filter(None, [self._own.source.producers.get(pair.name)]))
        sentences = (*first.reasons, differs, *self._said, *others)
        found = divergence_at((self._own, own), (self._theirs, first.reference), sentences)
        if self._walk.pairs.selector.is_used and own and isinstance(site := own[0].site, Line):
            # The user's own lines only make the two calls.
            found = dataclasses.replace(found, lines=tuple(dict.fromkeys([site, *found.lines])))
        values = (name, *found.values) if is_renamed else (*found.values, name)
        yield dataclasses.replace(
            found,
            module=first.module,
            values=tuple(dict.fromkeys([*values, *first.constants])),
            row=next(
                (at for at, x in enumerate(rows) if x.wrong and x.step.name == pair.name), None
            ),
        )

    def _failed(self) -> Iterator[Divergence]:
        """An operation that fails here and on the back end too, and that is not just unknown."""
        for failure in self._walk.failures if not self._matched.names else ():
            if not isinstance(failure.__cause__, NotImplementedError):
                op, passed = failure.operation, self._walk.pairs.passed
                theirs = [
                    x for x in self._theirs.steps if x not in passed and x.module == op.module
                ]
                sentences = (
                    f"The other model fails on these inputs, where the reference runs: {failure}",
                    "Tracing may have baked in a shape of its example. Export with dynamic shapes.",
                )
                found = divergence_at((self._own, [op]), (self._theirs, theirs[:3]), sentences)
                yield dataclasses.replace(found, module=op.module)

    def _untraced(self) -> Iterator[Divergence]:
        own, theirs, matched = self._own, self._theirs, self._matched
        for name in self._comparison.differing:
            other = matched.names[name]
            if (
                theirs.results.get(name) in theirs.variables
                and own.results.get(other) in own.variables
            ):
                continue
            values = matched.actual[other], matched.expected[name]
            if (
                found := at_a_glance(*values, self._walk.pairs.coarsest)
            ).mismatch and found.is_wrong:
                why = "In at least one model, no tensor operations lead to it from the inputs."
                yield Divergence((f"The result {name} differs {found.mismatch.text}.", why))


def _brief(found: Blame) -> str:
    line = next(
        (f" ({op.lines[0]})" for op in (*found.own[:1], *found.reference[:1]) if op.lines), ""
    )
    place = f"in {found.module}" if found.module else f"at {found.place.pair.name}"
    return " ".join([f"{place}{line}.", *found.reasons[:1]])
