"""From `--text` to a call of the model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensortap._core import decoders, registry
from tensortap._core.errors import Error
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._pipeline.choice import open_side, own_tokens

_OF_TRANSFORMERS = "tensortap._models.pretrained.tokenizing:inputs_for"


def call_for(model: Any, texts: Sequence[str], backend: str | None) -> Call:
    """With those of the tokenizer's arrays that the model takes."""
    named = _by_own_tokenizer(model, texts) or registry.load(_OF_TRANSFORMERS)(model, texts)
    takes = (side := open_side(model)).parameters
    if decoders.IDS not in takes.names:
        names = listing(takes.names) or "no input by name"
        raise Error(f"--text gives {decoders.IDS}, but the model takes {names}. Give --inputs.")
    given = {name: x for name, x in named.items() if name in takes.names}
    entry = registry.COMPILERS.get(backend or "")
    is_exported = entry and (entry.precompiled or "PyTorch" not in entry.accepts)
    if is_exported and "use_cache" in takes.names:  # torch.export takes no cache as a result
        given["use_cache"] = False
    if not takes.is_python:
        return Call((), given)
    side.turn_to(Call((), given))  # which makes tensors of them
    return side.call


def _by_own_tokenizer(model: Any, texts: Sequence[str]) -> dict[str, Any] | None:
    """A batch that is padded on the right, if the model's file holds a tokenizer."""
    if not (rows := own_tokens(model, texts)):
        return None
    if not all(rows):
        raise Error("A --text has no tokens. Give some words.")
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    return {decoders.IDS: ids, decoders.MASK: mask.astype(np.int64)}
