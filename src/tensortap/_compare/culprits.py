"""The culprit of a comparison, with the code of both models."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeAlias

from tensortap._compare.layouts import is_numbers
from tensortap._core import lines
from tensortap._core.dataflow import Dataflow
from tensortap._core.findings import Counterpart, Divergence
from tensortap._core.graph import Operation
from tensortap._core.records import Line

Suspects: TypeAlias = tuple[Dataflow, Sequence[Operation]]  # likeliest first
_MOST_SHOWN = 6
_FOLDERS = re.compile(r"(?<![\w.])/[^\s,()]*/")  # as in `/encoder/layer.0/Add`


def divergence_at(own: Suspects, theirs: Suspects, sentences: Sequence[str]) -> Divergence:
    """One in these operations of the other model and of the reference."""
    return Divergence(
        tuple(sentences),
        tuple(dict.fromkeys(name for op in own[1] for name in op.outputs)),
        tuple(op.kind for op in own[1]),
        _code(*own),
        _lines(own[1]),
        next((op.module for op in theirs[1]), None),
        counterpart=Counterpart(_lines(theirs[1]), _code(*theirs)),
    )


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
