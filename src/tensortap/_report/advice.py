"""What to do about a report: its next step, and its workaround in the form to paste."""

from __future__ import annotations

import dataclasses
import re
import textwrap
from pathlib import Path

from tensortap._core.records import Line
from tensortap._numerics.thresholds import LARGE_ERROR
from tensortap._report.content import Evidence, ReportContent, Workaround, evidence_of

_IN_PLACE_OF = re.compile(r"# In place of (.+?):(\d+),")


def next_step(report: ReportContent) -> str | None:
    """A sentence for every verdict but `match`."""
    match report.verdict:
        case "fault" | "crash":
            return _after_fault(report)
        case "diverged" if report.keep and report.workaround and report.workaround.verified:
            return "Use the workaround, and try it on other samples."
        case "diverged" if report.keep is not None and report.losses:
            return "Keep the first of these in float, or allow a larger error."
        case "diverged" if report.culprit:
            return "Remove this difference and run again, since it may hide later ones."
        case "diverged":
            return "Open the page (--html), to see in which step the error grows."
        case "inconclusive":
            return "This is not an all-clear. Remove the reason above, and run again."
        case "benign" if is_large(report) and report.losses and report.keep is None:
            return "If that is too much for your task, --max-error finds what to keep in float."
        case "benign" if is_large(report):
            return "If that is too much for your task, use more precision where the error grows."
        case "benign":
            return "There is nothing to mend."
    return None


def _after_fault(report: ReportContent) -> str:
    evidence = evidence_of(report)
    is_compilers = bool(report.culprit and report.culprit.stage)
    if evidence.headline in ("NaN", "INFINITY") and not is_compilers:
        return "Keep the operands of that line in its range, as with a clamp or an epsilon."
    if not (evidence.save_repro or report.workaround):
        way = "Do that line in another way, or in eager" if evidence.lines else "Run it uncompiled"
        return f"{way}, and report the bug upstream."
    use = "Use the workaround" if report.workaround else "Try a larger --budget for a workaround"
    script = ": --repro writes a script for that" if evidence.save_repro else ""
    return f"{use}, and report the bug upstream{script}."


def is_large(report: ReportContent) -> bool:
    """Whether two models or runs differ harmlessly, and yet by too much to pass over.

    A check's error may be that of a gradient which is zero but for rounding, and says nothing.
    """
    evidence = evidence_of(report)
    return (
        bool(report.cause and (evidence.models or evidence.is_diff))
        and (report.error or 0) >= LARGE_ERROR
    )


def as_pasted(workaround: Workaround, evidence: Evidence) -> Workaround:
    """Indented like the statement that it replaces.

    Its first line is a comment, so it fits whether or not the old indentation is pasted over.
    """
    if place := _IN_PLACE_OF.match(workaround.text):
        for file in (x.file for x in evidence.lines if Path(x.file).name == place[1]):
            if old := evidence.indented(Line(file, int(place[2]))):
                indented = textwrap.indent(workaround.text, old.removesuffix(old.lstrip()))
                return dataclasses.replace(workaround, text=indented)
    return workaround
