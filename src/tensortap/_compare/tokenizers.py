"""Holding the tokenizer in a model's file to the reference's."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tensortap._compare import tokens
from tensortap._core import decoders, registry
from tensortap._core.findings import Divergence
from tensortap._core.text import counted
from tensortap._diagnose.reporting import report_on as report_on_decision
from tensortap._diagnose.verdict import Decision
from tensortap._pipeline import choice
from tensortap._report import about
from tensortap._report.content import with_about
from tensortap._report.report import Report

_SHOWN = 4  # tokens, from the first that differs


def report_on(
    reference: Any, other: Any, texts: Sequence[str], notes: dict[str, None]
) -> Report | None:
    """None unless they split a text in different ways. `notes` is told if none can be compared."""
    if not choice.registration_of(other).tokenizer:
        return None
    title = about.title_of(other)
    if (found := choice.own_tokens(other, texts)) is None:
        notes[f"Not compared: the tokenizer, since {title} holds none."] = None
        return None
    for at, (own, theirs) in enumerate(zip(found, _tokens_of(reference, texts), strict=True)):
        if own != theirs:
            which = f"text {at}" if len(texts) > 1 else "the text"
            first = f"The tokenizer of {title} splits {which} otherwise than the reference's."
            said = first, *_about(reference, own, theirs), "The models were not compared."
            divergence = Divergence(said, ("tokenizer",), call=0)
            report = report_on_decision(Decision(divergence=divergence))
            return with_about(report, about.two_models(reference, other, "none", None))
    return None


def _tokens_of(model: Any, texts: Sequence[str]) -> list[list[int]]:
    if found := choice.own_tokens(model, texts):
        return found
    inputs_for = registry.load("tensortap._models.pretrained.tokenizing:inputs_for")
    return [inputs_for(model, [text])[decoders.IDS][0].tolist() for text in texts]


def _about(reference: Any, own: list[int], theirs: list[int]) -> list[str]:
    def shown(row: list[int]) -> str:
        some = row[at : at + _SHOWN]
        return f"{some} ({', '.join(tokens.as_text(reference, some))})" if some else "nothing"

    at = next(at for at, (x, y) in enumerate(itertools.zip_longest(own, theirs)) if x != y)
    counts = f"It makes {counted(len(own), 'token')}, and the reference's {len(theirs):,}."
    shorter, longer = sorted((own, theirs), key=len)
    advice = "Look at its vocabulary, its merges and its pre-tokenizer."
    for end, rest in (("first", longer[1:]), ("last", longer[:-1])):
        advice = f"Only one of them adds a special {end} token." if rest == shorter else advice
    return [
        f"{counts} From position {at}, it has {shown(own)} in place of {shown(theirs)}.",
        advice,
    ]
