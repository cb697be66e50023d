"""Text as the inputs of a model, and tokens as text, by the model's own tokenizer."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from tensortap._core import decoders
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._models.pretrained.loading import reading

_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")


def tokenizer_of(model: Any, may_download: bool = True) -> Any:
    """That in the model's folder, or of its name. None if it has none."""
    if isinstance(model, str | os.PathLike):  # an export often lies in a folder below
        places = [str(folder) for folder in Path(model).absolute().parents[:2]]
    else:
        places = list(filter(None, [str(getattr(model, "name_or_path", ""))]))
    for place in places:
        if os.path.isdir(place):
            has_one = any(Path(place, name).is_file() for name in _FILES)
        else:
            has_one = may_download or _is_cached(place)
        if has_one:
            with reading(place):
                keywords = {"trust_remote_code": False, "local_files_only": not may_download}
                return transformers.AutoTokenizer.from_pretrained(place, **keywords)
    return None


def _is_cached(name: str) -> bool:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        return any(isinstance(try_to_load_from_cache(name, file), str) for file in _FILES)
    except errors.HFValidationError:  # a folder that is gone
        return False


def inputs_for(model: Any, texts: Sequence[str]) -> dict[str, Array]:
    """A batch, padded on the side that the tokenizer pads."""
    if (tokenizer := tokenizer_of(model)) is None:
        raise Error(
            "--text needs a tokenizer, and none lies with this model. Save one into its folder, "
            "or give --inputs."
        )
    with reading(tokenizer.name_or_path):
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        named = dict(tokenizer(list(texts), padding=True, return_tensors="np"))
    ids, mask = named[decoders.IDS], named.get(decoders.MASK, named[decoders.IDS][:, :1] + 1)
    if not (ids.size and mask.any(1).all()):
        raise Error("A --text has no tokens. Give some words.")
    config = getattr(model, "config", None)
    if config is not None and config.is_encoder_decoder:
        start = getattr(config, "decoder_start_token_id", None) or config.pad_token_id or 0
        named["decoder_input_ids"] = np.concatenate([ids[:, :1] * 0 + start, ids[:, :-1]], 1)
    return {name: np.asarray(value, np.int64) for name, value in named.items()}


def text_of(model: Any, tokens: Sequence[int]) -> list[str] | None:
    """None where no tokenizer is at hand."""
    tokenizer = tokenizer_of(model, may_download=False)
    is_known = tokenizer is not None and max(tokens) < len(tokenizer)
    return [tokenizer.decode([token]) for token in tokens] if is_known else None
