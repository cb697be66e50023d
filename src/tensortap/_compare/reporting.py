"""The verdict on one call of two models, and its report."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from tensortap._compare.blame import Blame, blame
from tensortap._compare.culprits import blaming, saying
from tensortap._compare.outcome import Outcome
from tensortap._compare.parts import quick_deviation
from tensortap._compare.rows import rows_of
from tensortap._compare.sides.side import Side
from tensortap._compare.store import Store
from tensortap._compare.walk import Walk
from tensortap._compare.weights import share_no_weight
from tensortap._core.dataflow import in_float64, stream
from tensortap._core.errors import Error, first_line, is_out_of_memory
from tensortap._core.graph import Operation
from tensortap._core.progress import announce
from tensortap._core.text import counted, listing
from tensortap._numerics import matching, measure
from tensortap._numerics.difference import most_rounding
from tensortap._report.content import (
    Coverage,
    Evidence,
    evidence_of,
    with_evidence,
)
from tensortap._report.report import Report

_MOST_PLACES = 8
_FAR = 0.1  # a relative error
_QUANTIZED = (
    "The other model is quantized, so its values cannot be paired with the reference's. "
    "To rank its nodes, compare a quantized ONNX file with the float ONNX file that it came from."
)


def report_on_call(reference: Side, other: Side, outcome: Outcome | None) -> Report:
    """Without an outcome, the other model has failed."""
    if drawing := [side.title for side in (reference, other) if side.draws()]:
        advice = "draws random numbers. Put it in eval mode before you compare or export it."
        return _unpaired(outcome, f"{drawing[0]} {advice}")
    if other.narrowness.quantized > reference.narrowness.quantized:
        return _unpaired(outcome, _QUANTIZED)
    try:
        return _paired(reference, other, outcome)
    except Exception as error:
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        return _unpaired(outcome, f"The operations cannot be run one by one: {first_line(error)}")


def _unpaired(outcome: Outcome | None, reason: str) -> Report:
    if outcome and not outcome.differing:
        report = Report("match", warnings=(f"Only the results were compared. {reason}",))
        return saying(report, outcome.sentence())
    return saying(Report("inconclusive"), *([outcome.sentence()] if outcome else []), reason)


def _paired(reference: Side, other: Side, outcome: Outcome | None) -> Report:
    announce("keeping the reference's values")
    theirs, own = reference.dataflow(), other.dataflow()
    steps, results = len(own.steps), []
    if outcome:
        theirs, own = outcome.restricted(theirs, own)
        results = list(zip(own.results.values(), theirs.results.values(), strict=True))
    with contextlib.closing(Store(theirs)) as store:
        announce("pairing the other model's values")
        walk = Walk(own, store, results)
        places = sorted(walk.places, key=lambda place: walk.positions.get(place.pair.name, -1))
        blames = [blame(place, walk) for place in places]
        rows = rows_of(walk)
        coverage = Coverage(steps, walk.steps_run)
        scope = (
            f"{coverage.checked:,} of {counted(steps, 'operation')} checked, in "
            f"{counted(len(rows), 'part')} that {'was' if len(rows) == 1 else 'were'} paired "
            "and judged alone."
        )
        report = with_evidence(
            Report("match", coverage=coverage), Evidence(scope=(scope,), rows=rows)
        )
        return _decided(report, walk, blames, outcome)


def _decided(report: Report, walk: Walk, blames: list[Blame], outcome: Outcome | None) -> Report:
    if outcome and not outcome.differing:
        warnings = [f"The results agree, though a part differs {_brief(x)}" for x in blames]
        warnings += _unrun(walk)
        return saying(dataclasses.replace(report, warnings=tuple(warnings)), outcome.sentence())
    said = [outcome.sentence()] if outcome else []
    if outcome and outcome.error > _FAR and share_no_weight(walk.places):
        if any(
            outcome.actual[b].shape != outcome.expected[a].shape for a, b in outcome.matched.items()
        ):
            raise matching.unmatched(outcome.expected, outcome.actual)
        unrelated = "The models seem unrelated: no weight of one resembles any of the other."
        return saying(dataclasses.replace(report, verdict="diverged"), unrelated, *said)
    if blames:
        return _diverged(report, blames, walk, said)
    if walk.failures:
        return _failed(report, walk, said)
    if outcome is None:
        return dataclasses.replace(report, verdict="inconclusive")
    return _without_a_place(report, walk, outcome)


def _diverged(report: Report, blames: Sequence[Blame], walk: Walk, said: list[str]) -> Report:
    first, *later = blames
    pair = first.place.pair
    assert pair.deviation.mismatch is not None
    counterpart = f", the reference's {pair.counterpart}," * (pair.counterpart != pair.name)
    differs = (
        f"From the same inputs, {pair.name}{counterpart} differs {pair.deviation.mismatch.text}."
    )
    others = [f"Also differs {_brief(x)}" for x in later[:_MOST_PLACES]]
    if len(later) > _MOST_PLACES:
        others.append(
            f"So do {listing([_module(x) or x.place.pair.name for x in later[_MOST_PLACES:]], 99)}."
        )
    others += _unrun(walk)
    rows = evidence_of(report).rows
    step = next(
        (at for at, row in enumerate(rows) if row.wrong and row.step.name == pair.name), None
    )
    own = first.own or _producer(first)
    parts = (first.place.own.flow, own), (first.place.reference.flow, first.reference)
    report = blaming(report, *parts, _module(first), (pair.name,))
    return saying(with_evidence(report, step=step), *first.reasons, differs, *said, *others)


def _producer(found: Blame) -> list[Operation]:
    op = found.place.own.flow.source.producers.get(found.place.pair.name)
    return [op] if op else []


def _module(found: Blame) -> str | None:
    """The reference's. Where it has no operation, the one that the other's belongs to."""
    if found.reference:
        return found.reference[0].module
    flow, name = found.place.reference.flow, found.place.reference.output
    modules = {op.module for op in flow.steps}
    if found.own and found.own[0].module and found.own[0].module in modules:
        return found.own[0].module
    around = [op.module or "" for op in flow.steps if name in op.outputs]
    return around[0] or None if around else None


def _brief(found: Blame) -> str:
    where = _module(found)
    line = next(
        (f" ({op.lines[0]})" for op in (*found.own[:1], *found.reference[:1]) if op.lines), ""
    )
    place = f"in {where}" if where else f"at {found.place.pair.name}"
    reason = found.reasons[0] if found.reasons else ""
    return f"{place}{line}: {reason[:1].lower()}{reason[1:]}"


def _unrun(walk: Walk) -> list[str]:
    return [
        f"Nothing was checked after {op.kind} ({op.outputs[0]}), which fails: {first_line(error)}"
        for op, error in walk.failures
    ]


def _failed(report: Report, walk: Walk, said: list[str]) -> Report:
    (op, error), flow = walk.failures[0], walk.pairs.store.flow
    if said or isinstance(error, NotImplementedError):  # the back end ran it, or it is unknown
        return saying(dataclasses.replace(report, verdict="inconclusive"), *said, *_unrun(walk))
    following = [x for x in flow.steps if x not in walk.pairs.passed and x.module == op.module][:3]
    sentences = (
        f"The other model fails on these inputs, where the reference runs: {first_line(error)}",
        "Tracing may have baked in a shape of its example. Export with dynamic shapes.",
    )
    return saying(
        blaming(report, (walk.pairs.flow, [op]), (flow, following), op.module), *sentences
    )


def _without_a_place(report: Report, walk: Walk, outcome: Outcome) -> Report:
    """Each part is right but for rounding. That must also explain the results."""
    own, theirs, coarsest = walk.pairs.flow, walk.pairs.store.flow, walk.pairs.coarsest
    sentences = [outcome.sentence(), "Every part computes the same, apart from rounding."]
    for name in outcome.differing:
        other = outcome.matched[name]
        if not (
            theirs.results.get(name) in theirs.variables and own.results.get(other) in own.variables
        ):
            found = quick_deviation(outcome.actual[other], outcome.expected[name], coarsest)
            if found.mismatch and found.is_wrong:
                told = f"The result {name} differs {found.mismatch.text}."
                why = "In at least one model, no tensor operations lead to it from the inputs."
                return saying(dataclasses.replace(report, verdict="diverged"), told, why)
        elif doubt := _doubt(walk, name, other, outcome.errors[name]):
            return saying(dataclasses.replace(report, verdict="inconclusive"), *sentences, doubt)
    return saying(dataclasses.replace(report, verdict="benign", cause="rounding"), *sentences)


def _doubt(walk: Walk, result: str, other_result: str, error: float) -> str | None:
    """Why rounding may not explain a large error. If it does, the error shrinks in float64."""
    if error <= most_rounding(walk.pairs.coarsest):
        return None
    announce("running both models in float64")
    own, theirs = walk.pairs.flow, walk.pairs.store.flow
    name, other = theirs.results[result], own.results[other_result]
    try:
        expected = dict(stream(theirs.source, [name], theirs.inputs, in_float64))[name]
        actual = dict(stream(own.source, [other], own.inputs, in_float64))[other]
    except Exception as failure:
        return f"That is large for rounding, and the run in float64 failed: {first_line(failure)}"
    if (left := measure.relative_error(actual, expected)) > error / 4:
        return (
            f"Yet they differ by {left:.2g} in float64 too: the model magnifies tiny differences."
        )
    return None
