"""The report on one varied call, which is followed step by step if its results ask for that."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence

from tensortap._compare import tokens, widening
from tensortap._compare.auditing import DRAWS, PairedParts, parts_of_flows, unpaired
from tensortap._compare.back_end import BackEnd
from tensortap._compare.invariance import exact
from tensortap._compare.invariance.chain import without_calls
from tensortap._compare.invariance.runs import Runs, SharedResults, held_by
from tensortap._core import progress
from tensortap._core.dataflow import Dataflow, OperationFailed
from tensortap._core.findings import Audit, Divergence, Drift
from tensortap._core.side import Side
from tensortap._core.text import listing
from tensortap._diagnose import verdict
from tensortap._diagnose.checker import rank
from tensortap._diagnose.reporting import report_on
from tensortap._numerics.thresholds import HALF_ROUNDOFF
from tensortap._report.content import CLEARED, evidence_of, saying, with_evidence
from tensortap._report.report import Report

# Each variation, with what its reference is called.
VARIATIONS = {"batch": "the sample alone", "padding": "the unpadded call", "cache": "the full pass"}
_AS_WRITTEN = "As written, the model gives the same results either way."
_INDEPENDENT = "The results do not depend on how the model is called"


class CallJudge:
    """The judge of the varied calls of one model."""

    def __init__(self, side: Side, back_end: BackEnd, runs: Runs, is_exact: bool) -> None:
        self._side, self._back_end, self._runs, self._is_exact = side, back_end, runs, is_exact

    def report(self, kind: str, held: SharedResults) -> Report:
        name, case = VARIATIONS[kind], held.case
        is_judged = held.needs_steps(self._is_exact)
        # What any model builds up by rounding needs no steps to show it.
        usual = PairedParts(Audit(drifts=[Drift(None, held.error)]))
        parts = self._parts(kind, held) if is_judged else usual
        audit = parts.audit
        if parts.walk and not (audit.divergence or self._back_end.is_eager or self._is_exact):
            if (checked := self._on_back_end(held)) and checked.verdict not in CLEARED:
                return _of_kind(checked, kind)
            audit.drifts.append(Drift(None, checked.error or 0.0))
        if self._is_exact and held.error and not (audit.divergence or self._side.draws()):
            audit.divergence = self._inexact(parts, held)
        gaps = [f"Not compared: {listing(held.lacking)}, whose shapes share no rows."]
        decision = verdict.decide(
            held.comparison(name, audit), [audit], gaps=gaps * bool(held.lacking)
        )
        report = report_on(decision, [audit], parts.scope, coverage=parts.coverage)
        said = evidence_of(report).findings
        if report.verdict in CLEARED:
            growths = said[1:] if is_judged else ()
            said = (f"{_INDEPENDENT}{', but for rounding' * bool(report.cause)}.", *growths)
        else:
            token = f", at token {case.calls[held.at].first}" * bool(held.at)
            said = (f"Sample {case.sample} differs when it is {case.how}{token}.", *said)
        report = with_evidence(_reworded(report, said, name), counterpart=None)
        if report.culprit:
            report = with_evidence(_of_kind(report, kind), lines=report.culprit.lines)
        first = case.calls[held.at].first
        told = tokens.sentences(held.matched, self._side, first) if is_judged else []
        return saying(dataclasses.replace(report, error=held.error), *told)

    def _parts(self, kind: str, held: SharedResults) -> PairedParts:
        self._runs.turn_to(held.case.reference)
        if self._side.draws():
            return unpaired(f"{self._side.title} {DRAWS}")
        progress.announce(f"following sample {held.case.sample}, {held.case.how}")
        # Both calls have the same levels, so those excuse no difference between them.
        theirs, own = (dataclasses.replace(x, levels={}) for x in self._runs.dataflows(held))
        parts = self._walked(kind, held, theirs, own)
        if parts.walk and parts.walk.pairs.coarsest > HALF_ROUNDOFF and not parts.audit.divergence:
            return self._in_float32(kind, held, theirs, own) or parts
        return parts

    def _walked(
        self, kind: str, held: SharedResults, theirs: Dataflow, own: Dataflow
    ) -> PairedParts:
        comparison = held.matched.comparison(VARIATIONS[kind])
        return parts_of_flows(theirs, own, held.matched, comparison, held.rows, kind)

    def _in_float32(self, kind: str, held: SharedResults, *flows: Dataflow) -> PairedParts | None:
        """Both calls have the same weights, so a fault that a half type hides shows in float32."""
        theirs, own = map(widening.whole_in_float32, flows)
        try:
            wide = held_by(held, theirs, own)
            is_due = wide.needs_steps(False)
            if not (is_due and all(map(widening.decide_alike, flows, (theirs, own)))):
                return None
        except OperationFailed:  # on other decisions than those that were recorded
            return None
        parts = self._walked(kind, wide, theirs, own)
        if (found := parts.audit.divergence) is None:
            return None
        how = "These numbers are from a run in float32, since the model's own type hides them."
        parts.audit.divergence = dataclasses.replace(found, sentences=(*found.sentences, how))
        return parts

    def _on_back_end(self, held: SharedResults) -> Report:
        """That of `check`, on the worse of the two calls."""
        reports = []
        for calls in ([held.case.reference], [x.call for x in held.case.calls[: held.at + 1]]):
            list(self._runs.outcomes(calls, len(calls) > 1))
            reports.append(self._back_end.checked(self._side, _AS_WRITTEN, progress.DEFAULT_BUDGET))
            if reports[-1].verdict not in CLEARED:
                break
        return max(reports, key=rank)

    def _inexact(self, parts: PairedParts, held: SharedResults) -> Divergence:
        names = [name for name, error in held.matched.errors.items() if error]
        said = [f"The bits of {listing(names, 3)} differ, by a relative {held.error:.2g}."]
        if not self._back_end.is_eager:
            said.append(
                f"The kernels of {self._back_end.name} cannot be run alone, so none is named."
            )
        found = exact.inexact(parts.walk, said) if parts.walk and self._back_end.is_eager else None
        return found or Divergence(tuple(said), tuple(names))


def _of_kind(report: Report, kind: str) -> Report:
    if (culprit := report.culprit) is None:
        return report
    values = tuple(dict.fromkeys(map(without_calls, culprit.values)))
    return dataclasses.replace(
        report, culprit=dataclasses.replace(culprit, kind=kind, values=values)
    )


def _reworded(report: Report, findings: Sequence[str], reference: str) -> Report:
    """The engine speaks of two models, and here they are two calls."""

    def reworded(sentence: str) -> str:
        for words, new in (("reference", reference), ("other model", "the varied call")):
            sentence = re.sub(rf"\b([Tt])he {words}\b", rf"\1{new[1:]}", sentence)
        return without_calls(sentence)

    warned = dataclasses.replace(report, warnings=tuple(map(reworded, report.warnings)))
    return with_evidence(warned, findings=tuple(map(reworded, findings)))
