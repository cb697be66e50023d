"""Varying the calls of one model, and the one report on all variations."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensortap._compare import inputs, tokens, widening
from tensortap._compare.auditing import DRAWS, Parts, parts_of_flows, unpaired
from tensortap._compare.back_end import BackEnd
from tensortap._compare.invariance import exact, variations
from tensortap._compare.invariance.chain import without_calls
from tensortap._compare.invariance.runs import Held, Runs, held_by
from tensortap._compare.invariance.variations import Case, DoesNotApply, Tokens
from tensortap._core import arrays, decoders, progress
from tensortap._core.dataflow import Dataflow, OperationFailed
from tensortap._core.errors import Error, Unrepeatable, first_line
from tensortap._core.findings import Audit, Divergence, Drift
from tensortap._core.precision import FLOAT32_ROUNDOFF, ReducedPrecision
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._core.text import counted, listing
from tensortap._diagnose import verdict
from tensortap._diagnose.checker import rank
from tensortap._diagnose.reporting import report_on
from tensortap._numerics import measure
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.matching import LARGEST_ERROR
from tensortap._numerics.thresholds import HALF_ROUNDOFF, MODEL_MARGINS
from tensortap._pipeline import choice
from tensortap._report import about
from tensortap._report.content import CLEARED, evidence_of, saying, with_about, with_evidence
from tensortap._report.report import Report

# Each variation, with what its reference is called.
VARIATIONS = {"batch": "the sample alone", "padding": "the unpadded call", "cache": "the full pass"}
# No step is judged for results that differ by less than a well-conditioned model rounds.
_WHOLE_MODEL = ReducedPrecision(operand_roundoff=MODEL_MARGINS * FLOAT32_ROUNDOFF)
_FIRST_SHARE = 0.25  # of the worst call's error, from which an earlier call is walked first
_AS_WRITTEN = "As written, the model gives the same results either way."


def invariance(
    model: Any,
    call: Call,
    to: str | Sequence[str] | None,
    backend: str | None,
    options: Mapping[str, Any] | None,
    is_exact: bool,
) -> Report:
    asked = [to] if isinstance(to, str) else list(VARIATIONS) if to is None else to
    is_known = isinstance(asked, list | tuple) and all(x in list(VARIATIONS) for x in asked)
    if not (is_known and asked):
        raise Error(f"to must be {', '.join(VARIATIONS)}, or a list of them, not {to!r}.")
    progress.announce("loading the model")
    with (
        contextlib.closing(choice.open_side(model)) as side,
        contextlib.closing(BackEnd(side.model, backend, options)) as back_end,
    ):
        inputs.give(call, side)
        kinds = [kind for kind in VARIATIONS if kind in asked]
        report = _Variations(side, back_end, call, is_exact).report(kinds, to is not None)
    told = {"Model": about.title_of(model), **about.compiler(back_end.name, options)}
    return with_about(report, told)


class _Variations:
    def __init__(self, side: Side, back_end: BackEnd, call: Call, is_exact: bool) -> None:
        self._side, self._back_end, self._call, self._is_exact = side, back_end, call, is_exact
        self._runs, self._named = Runs(side, back_end), inputs.by_name(call, side)
        self._notes: dict[str, None] = {}

    def report(self, kinds: Sequence[str], were_named: bool) -> Report:
        progress.announce("running the model as it was called")
        self._runs.results(self._call)  # where that fails, the inputs or the model are at fault
        reports, compared, errors, gaps, unfit = list[Report](), [], [], [], []
        for kind in kinds:
            progress.announce(f"varying the {kind}")
            try:
                worst = self._worst(kind)
            except DoesNotApply as reason:
                unfit.append(f"Not tried: {kind}, since {reason}.")
                continue
            except Error as error:
                if isinstance(error, Unrepeatable):
                    raise
                gaps.append(f"Not cleared: {kind}, since a call failed. {first_line(error)}")
                continue
            errors.append(max(x[-1].error for x in worst))
            compared.append(f"{kind} ({errors[-1]:.2g})")
            if all(x.verdict not in ("diverged", "fault") for x in reports):
                reports += self._reports(kind, worst)
            elif any(self._needs_steps(x[-1], self._is_exact) for x in worst):
                self._notes[f"Not judged: {kind}. Give --to {kind} for that."] = None
        gaps += unfit if were_named or not reports else []
        report = max(reports, key=rank, default=None)
        if report is None or (gaps and report.verdict in CLEARED):
            report = report_on(verdict.Decision(gaps))
        scope = f"Compared in {counted(self._runs.count, 'call')}, with the relative error:"
        scopes = [f"{scope} {', '.join(compared)}."] * bool(compared)
        said = evidence_of(report).findings
        notes = [*report.warnings, *gaps, *unfit, *self._notes, *self._side.notes]
        return dataclasses.replace(
            with_evidence(report, scope=(*scopes, *evidence_of(report).scope)),
            warnings=tuple(dict.fromkeys(x for x in notes if x not in said)),
            calls=self._runs.count,
            error=max(errors) if errors and max(errors) != LARGEST_ERROR else None,
        )

    def _cases(self, kind: str, has_mask: bool) -> Iterator[Case]:
        if kind == "batch":
            if any(decoders.is_cache(k) and inputs.is_object(x) for k, x in self._named.items()):
                raise DoesNotApply("the inputs hold a cache that cannot be split")
            return variations.in_a_batch(self._call)
        if kind == "cache" and self._lacks_cache:
            raise DoesNotApply(self._lacks_cache)
        found = Tokens(self._named, self._side, self._side.is_causal or not self._lacks_cache)
        if found.count > variations.MOST_SAMPLES:
            most = f"{variations.MOST_SAMPLES} of the {found.count:,} samples"
            self._notes[f"The {kind} was varied for {most}."] = None
        return found.padded() if kind == "padding" else found.decoded(has_mask)

    @functools.cached_property
    def _lacks_cache(self) -> str | None:
        """Why, if it does. An encoder of transformers takes one too."""
        takes = self._side.parameters.names
        if not any(map(decoders.is_cache, takes)):
            return "the model takes no cache"
        on = {"use_cache": True} if "use_cache" in takes else {}
        call = Call((), {**self._named, **on})
        [outcome] = self._runs.outcomes([call], True, self._side.parameters.is_python)
        return None if outcome.cache else "the model returns no cache"

    def _worst(self, kind: str) -> list[Sequence[Held]]:
        if kind != "cache" or decoders.MASK not in self._named:
            return self._worst_of(self._cases(kind, True))
        with contextlib.suppress(Error):  # the next attempt fails too, unless the mask is the cause
            found = self._worst_of(self._cases(kind, True))
            if not any(_lacking(way[-1]) for way in found):
                return found
        # A recurrent model has no use for the mask of earlier tokens, and `generate` passes none.
        found = self._worst_of(self._cases(kind, False))
        self._notes["Decoding does not work with the mask of all tokens, so it had none."] = None
        return found

    def _worst_of(self, cases: Iterator[Case]) -> list[Sequence[Held]]:
        """For each way to vary the call: its worst results, after the first that are nearly so."""
        worst: dict[str, Sequence[Held]] = {}
        for case in cases:
            found = list(self._runs.held(case))
            last = max(reversed(found), key=lambda x: (bool(_lacking(x)), x.error))
            first = next(x for x in found if x.error >= _FIRST_SHARE * last.error)
            kept = [*worst.get(case.how, ())], list(dict.fromkeys([first, last]))
            worst[case.how] = max(
                filter(None, kept), key=lambda x: (bool(_lacking(x[-1])), x[-1].error)
            )
            for name in set(last.left_out).difference(_lacking(last)):
                self._notes[f"Not compared: {name}, which is one number for the whole call."] = None
        return list(worst.values())

    def _reports(self, kind: str, worst: Sequence[Sequence[Held]]) -> Iterator[Report]:
        for held in (x for way in worst for x in way):
            yield (report := self._on(kind, held))
            if report.verdict in ("diverged", "fault"):
                return

    def _comparison(self, held: Held, name: str = "", audit: Audit | None = None) -> Comparison:
        plain = held.matched.comparison(name)
        declared = audit or Audit(reduced=[_WHOLE_MODEL])
        return Comparison(plain.actual, plain.reference.with_declared_precision([declared]))

    def _needs_steps(self, held: Held, is_exact: bool) -> bool:
        """In a half type, rounding moves the results as much as a fault does."""
        results = filter(arrays.is_inexact, held.matched.expected.values())
        is_half = any(measure.roundoff(x.dtype) > HALF_ROUNDOFF for x in results)
        return held.error > 0 if is_half or is_exact else bool(self._comparison(held).far)

    def _on(self, kind: str, held: Held) -> Report:
        name, case = VARIATIONS[kind], held.case
        is_judged = self._needs_steps(held, self._is_exact)
        parts = self._parts(kind, held) if is_judged else Parts(Audit(reduced=[_WHOLE_MODEL]))
        audit = parts.audit
        if parts.walk and not (audit.divergence or self._back_end.is_eager or self._is_exact):
            if (checked := self._on_back_end(held)) and checked.verdict not in CLEARED:
                return _of_kind(checked, kind)
            audit.drifts.append(Drift(None, checked.error or 0.0))
        if self._is_exact and held.error and not (audit.divergence or self._side.draws()):
            audit.divergence = self._inexact(parts, held)
        gaps = [f"Not compared: {listing(_lacking(held))}, whose shapes share no rows."]
        decision = verdict.decide(
            self._comparison(held, name, audit), [audit], gaps=gaps * bool(_lacking(held))
        )
        report = report_on(decision, [audit], parts.scope, coverage=parts.coverage)
        said = evidence_of(report).findings
        if report.verdict in CLEARED:
            said = ("The results do not depend on how the model is called, but for rounding.",)
            said = said if report.cause else (said[0].replace(", but for rounding", ""),)
            said = (*said, *evidence_of(report).findings[1:]) if is_judged else said
        else:
            token = f", at token {case.calls[held.at].first}" * bool(held.at)
            said = (f"Sample {case.sample} differs when it is {case.how}{token}.", *said)
        report = with_evidence(_reworded(report, said, name), counterpart=None)
        if report.culprit:
            report = with_evidence(_of_kind(report, kind), lines=report.culprit.lines)
        first = case.calls[held.at].first
        told = tokens.sentences(held.matched, self._side, first) if is_judged else []
        return saying(dataclasses.replace(report, error=held.error), *told)

    def _parts(self, kind: str, held: Held) -> Parts:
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

    def _walked(self, kind: str, held: Held, theirs: Dataflow, own: Dataflow) -> Parts:
        comparison = held.matched.comparison(VARIATIONS[kind])
        return parts_of_flows(theirs, own, held.matched, comparison, held.rows, kind)

    def _in_float32(self, kind: str, held: Held, *flows: Dataflow) -> Parts | None:
        """Both calls have the same weights, so a fault that a half type hides shows in float32."""
        theirs, own = map(widening.whole_in_float32, flows)
        try:
            wide = held_by(held, theirs, own)
            is_due = self._needs_steps(wide, False)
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

    def _on_back_end(self, held: Held) -> Report:
        """That of `check`, on the worse of the two calls."""
        reports = []
        for calls in ([held.case.reference], [x.call for x in held.case.calls[: held.at + 1]]):
            list(self._runs.outcomes(calls, len(calls) > 1))
            reports.append(self._back_end.checked(self._side, _AS_WRITTEN, progress.DEFAULT_BUDGET))
            if reports[-1].verdict not in CLEARED:
                break
        return max(reports, key=rank)

    def _inexact(self, parts: Parts, held: Held) -> Divergence:
        names = [name for name, error in held.matched.errors.items() if error]
        said = [f"The bits of {listing(names, 3)} differ, by a relative {held.error:.2g}."]
        if not self._back_end.is_eager:
            said.append(
                f"The kernels of {self._back_end.name} cannot be run alone, so none is named."
            )
        found = exact.inexact(parts.walk, said) if parts.walk and self._back_end.is_eager else None
        return found or Divergence(tuple(said), tuple(names))


def _lacking(held: Held) -> list[str]:
    """The results that should have been compared. A single number, like a loss, has no rows."""
    return [name for name, axes in held.left_out.items() if axes]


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
