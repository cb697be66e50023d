"""What a difference in logits means for the tokens that a language model picks."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensortap._compare import inputs
from tensortap._core import arrays, decoders, registry
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.side import Side
from tensortap._numerics import results
from tensortap._numerics.matching import Matched, conformed


def sentences(matched: Matched, side: Side, first: int = 0) -> list[str]:
    """None unless logits differ. `side` is the reference, and `first` their first position."""
    ids = inputs.by_name(side.call, side).get(decoders.IDS)
    # Scores for a few classes are called logits too.
    least = int(ids.max()) + 1 if ids is not None and arrays.is_array(ids) else 0
    for name, other in matched.names.items():
        expected, actual = matched.expected[name], matched.actual[other]
        is_alike = np.ndim(expected) == 3 and np.shape(actual) == expected.shape and expected.size
        if "logits" in name + other and is_alike and expected.shape[-1] >= least:
            is_same = results.agree(conformed(actual, expected), expected)
            return [] if is_same else list(_about(expected, actual, side.model, first))
    return []


def _about(expected: Array, actual: Array, model: Any, first: int) -> Iterator[str]:
    gaps, flips = [], []
    for sample, position in np.ndindex(*expected.shape[:2]):
        rows = [_log_probabilities(x[sample, position]) for x in (expected, actual)]
        with np.errstate(invalid="ignore"):
            gaps.append(np.where(rows[0] == rows[1], 0.0, np.abs(rows[0] - rows[1])).max())
        if len(set(likeliest := [int(row.argmax()) for row in rows])) > 1:
            flips.append((position, sample, likeliest))
    if not np.isfinite(gaps).all():
        return
    gap = f"The largest gap in log-probability is {max(gaps):.2g}"
    if not flips:
        yield f"{gap}, and the likeliest token is the same at every position."
        return
    position, sample, likeliest = min(flips)
    theirs, own = as_text(model, likeliest)
    where = f"position {first + position}" + f" of sample {sample}" * (len(expected) > 1)
    yield f"{gap}. The likeliest token first differs at {where}: {own} in place of {theirs}."


def _log_probabilities(logits: Array) -> Array:
    with np.errstate(all="ignore"):
        shifted = arrays.widen(logits) - float(logits.max())
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def as_text(model: Any, tokens: Sequence[int]) -> list[str]:
    """A model that transformers has not loaded has no tokenizer."""
    name = "tensortap._models.pretrained.tokenizing:text_of"
    try:
        texts = registry.load(name)(model, tokens) if "transformers" in sys.modules else None
    except Error:  # the numbers say as much, and nobody has asked for the tokenizer
        texts = None
    return list(map(repr, texts or tokens))
