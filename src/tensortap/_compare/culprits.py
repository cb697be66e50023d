"""Putting a culprit into a report, with the code of both models."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from typing import TypeAlias

from tensortap._compare.layouts import is_numbers
from tensortap._core import lines
from tensortap._core.dataflow import Dataflow
from tensortap._core.graph import Operation
from tensortap._core.records import Line
from tensortap._report.content import Counterpart, Culprit, evidence_of, with_evidence
from tensortap._report.report import Report

Suspects: TypeAlias = tuple[Dataflow, Sequence[Operation]]  # likeliest first
_MOST_SHOWN = 6
_FOLDERS = re.compile(r"(?<![\w.])/[^\s,()]*/")  # as in `/encoder/layer.0/Add`


def saying(report: Report, *sentences: str) -> Report:
    return with_evidence(report, findings=(*sentences, *evidence_of(report).findings))


def beyond(max_error: float) -> str:
    return f"The results differ by more than the {max_error:g} that max_error allows."


def blaming(
    report: Report, own: Suspects, theirs: Suspects, module: str | None, values: Sequence[str] = ()
) -> Report:
    """A `diverged` report on these operations of the other model and of the reference."""
    own_lines, their_lines = _lines(own[1]), _lines(theirs[1])
    names = tuple(dict.fromkeys([*(name for op in own[1] for name in op.outputs), *values]))
    all_lines = tuple(dict.fromkeys([*own_lines, *their_lines]))
    kinds = tuple(op.kind for op in own[1])
    report = with_evidence(
        report,
        # Where both run the same line, the operations say more.
        lines=() if set(own_lines[:1]) <= set(their_lines) else own_lines,
        module=module,
        code=_code(*own),
        counterpart=Counterpart(their_lines, _code(*theirs)),
    )
    culprit = Culprit(None, None, "forward", kinds, names, all_lines, module)
    return dataclasses.replace(report, verdict="diverged", cause=None, culprit=culprit)


def _lines(operations: Sequence[Operation]) -> tuple[Line, ...]:
    """Without the callers inside a library."""
    stacks = (op.lines for op in operations)
    return lines.merge(
        (*x[:1], *(line for line in x[1:] if lines.is_users(line.file))) for x in stacks
    )


def _code(flow: Dataflow, operations: Sequence[Operation]) -> tuple[str, ...]:
    """In order, with short names, and with single numbers in place of their names."""
    found = []
    for op in flow.source.ordered(operations[:_MOST_SHOWN]):
        code = op.code()
        for name in set(op.inputs) - flow.variables:
            if is_numbers(value := flow.constant(name)) and value.size == 1:
                number = f"{value.item():.7g}"
                code = re.sub(rf"(?<=[( ]){re.escape(name)}(?=[,)])", number, code)
        found.append(_FOLDERS.sub("", code))
    return tuple(found)
