"""Varying the calls of one model, and the one report on all variations."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensortap._compare import inputs
from tensortap._compare.back_end import BackEnd
from tensortap._compare.invariance import variations
from tensortap._compare.invariance.judging import VARIATIONS, CallJudge
from tensortap._compare.invariance.runs import Runs, SharedResults
from tensortap._compare.invariance.variations import Case, DoesNotApply, Tokens
from tensortap._core import decoders, progress
from tensortap._core.errors import Error, first_line
from tensortap._core.side import Side
from tensortap._core.subject import Call
from tensortap._core.text import counted
from tensortap._diagnose import verdict
from tensortap._diagnose.checker import rank
from tensortap._diagnose.reporting import report_on
from tensortap._numerics.matching import LARGEST_ERROR
from tensortap._pipeline import choice
from tensortap._report import about
from tensortap._report.content import CLEARED, evidence_of, with_about, with_evidence
from tensortap._report.report import Report

_FIRST_SHARE = 0.25  # of the worst call's error, from which an earlier call is walked first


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
        contextlib.closing(choice.open_side(model, options)) as side,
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
        self._runs = Runs(side, back_end)
        self._named = decoders.without_empty_cache(inputs.by_name(call, side))
        self._judge = CallJudge(side, back_end, self._runs, is_exact)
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
                gaps.append(f"Not cleared: {kind}, since a call failed. {first_line(error)}")
                continue
            errors.append(max(x[-1].error for x in worst))
            compared.append(f"{kind} ({errors[-1]:.2g})")
            if all(x.verdict not in ("diverged", "fault") for x in reports):
                reports += self._reports(kind, worst)
            elif any(x[-1].needs_steps(self._is_exact) for x in worst):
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

    def _worst(self, kind: str) -> list[Sequence[SharedResults]]:
        if kind != "cache" or decoders.MASK not in self._named:
            return self._worst_of(self._cases(kind, True))
        with contextlib.suppress(Error):  # the next attempt fails too, unless the mask is the cause
            found = self._worst_of(self._cases(kind, True))
            if not any(way[-1].lacking for way in found):
                return found
        # A recurrent model has no use for the mask of earlier tokens, and `generate` passes none.
        found = self._worst_of(self._cases(kind, False))
        self._notes["Decoding does not work with the mask of all tokens, so it had none."] = None
        return found

    def _worst_of(self, cases: Iterator[Case]) -> list[Sequence[SharedResults]]:
        """For each way to vary the call: its worst results, after the first that are nearly so."""
        worst: dict[str, Sequence[SharedResults]] = {}
        for case in cases:
            found = list(self._runs.held(case))
            last = max(reversed(found), key=lambda x: x.severity)
            first = next(x for x in found if x.error >= _FIRST_SHARE * last.error)
            if case.how not in worst or last.severity > worst[case.how][-1].severity:
                worst[case.how] = list(dict.fromkeys([first, last]))
            for name in set(last.left_out).difference(last.lacking):
                self._notes[f"Not compared: {name}, which is one number for the whole call."] = None
        return list(worst.values())

    def _reports(self, kind: str, worst: Sequence[Sequence[SharedResults]]) -> Iterator[Report]:
        for held in (x for way in worst for x in way):
            yield (report := self._judge.report(kind, held))
            if report.verdict in ("diverged", "fault"):
                return
