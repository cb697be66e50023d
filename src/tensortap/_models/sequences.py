"""A decoder that takes tokens, drops padding, counts positions and keeps its cache to itself.

What stands for the cache is the tokens of the earlier calls, which are decoded again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensortap._core import arrays, decoders
from tensortap._core.arrays import Array
from tensortap._core.dataflow import stream
from tensortap._core.decoders import IDS, MASK, POSITIONS
from tensortap._core.errors import Error
from tensortap._core.inputs import InputSpec, bind
from tensortap._core.model import Feed, Model, Outputs
from tensortap._core.observer import LazyValues
from tensortap._core.results import Results
from tensortap._core.side import Outcome, Parameters, Side
from tensortap._core.subject import Call

CACHE, LOGITS, TOKENS = "cache", "logits", "tokens"
NAMES = (IDS, MASK, POSITIONS, CACHE)
NO_TOKEN = -1


class TokenCalls(NamedTuple):
    """The tokens of the calls that a sequence model has had."""

    calls: Array  # with the axes call, sequence and token; the last call is the current one
    length: int  # of its sequences, with their padding

    @property
    def real(self) -> Array:
        return np.asarray(self.calls != NO_TOKEN)

    def batches(self) -> Iterator[list[list[int]]]:
        """For each call, each of its tokens with its position and its sequence."""
        counts = self.real.sum(2)
        positions = (counts.cumsum(0) - counts)[..., None] + self.real.cumsum(2) - 1
        for ids, at, real in zip(self.calls, positions, self.real, strict=True):
            yield np.stack([ids[real], at[real], real.nonzero()[0]], 1).tolist()

    def placed(self, rows: Array) -> Array:
        """The logits of the current call, from a row for each token. Padding gets zeros."""
        real = self.real[-1, :, -self.length :]
        if real.all():
            return rows.reshape(*real.shape, -1)
        logits = np.zeros((*real.shape, rows.shape[-1]), rows.dtype)
        logits[real] = rows
        return logits


def input_specs(model: object) -> list[InputSpec]:
    shape = "sequences", "tokens"
    return [InputSpec(name, np.dtype(np.int64), shape, name != IDS) for name in NAMES[:3]]


def tokens_of(call: Call) -> TokenCalls:
    named = {NAMES[at]: x for at, x in bind(call, NAMES, range(1, len(NAMES))).items()}
    given = {x.name: x.conform(_wide(named[x.name])) for x in input_specs(None) if x.name in named}
    ids = given[IDS]
    real = given.get(MASK, np.ones_like(ids))[:, -ids.shape[1] :] != 0
    if real.shape != ids.shape:
        raise Error(f"The {MASK} has shape {list(real.shape)}, and the {IDS} {list(ids.shape)}.")
    if not real.any() or ids[real].min() < 0:
        raise Error(f"The {IDS} must hold a token that is not masked, and none below 0.")
    earlier = named.get(CACHE, np.empty((0, len(ids), 0), np.int64))
    tokens = np.full((len(earlier) + 1, len(ids), max(ids.shape[1], earlier.shape[2])), NO_TOKEN)
    tokens[:-1, :, : earlier.shape[2]] = earlier
    tokens[-1, :, -ids.shape[1] :] = np.where(real, ids, NO_TOKEN)
    counted = decoders.positions_for(real) + (earlier != NO_TOKEN).sum((0, 2))[:, None]
    positions = given.get(POSITIONS, counted)
    if positions.shape[1] != ids.shape[1] or ((positions != counted) & real).any():
        raise Error(f"This model counts each sequence's tokens from 0. Leave out the {POSITIONS}.")
    return TokenCalls(tokens, ids.shape[1])


class SequenceModel(Model):
    """Such a decoder with its example inputs. Its feed has their `TokenCalls`."""

    def turn_to(self, call: Call) -> bool:
        self.call, self.feed = call, self.feed_of(call)
        return True

    def feed_of(self, call: Call) -> Feed:
        return {TOKENS: tokens_of(call)}

    def returned(self, outputs: Outputs) -> object:
        return outputs[LOGITS]

    def results(self, outputs: Outputs) -> Results:
        return dict(outputs)


class SequenceSide(Side):
    """Such a decoder as one side of a comparison."""

    is_causal = drops_padding = True
    # As if it needed positions, so that another model is given those that it counts.
    parameters = Parameters(NAMES, [IDS], specs=[InputSpec(POSITIONS, np.dtype(np.int64), None)])

    def turn_to(self, call: Call) -> None:
        self.call, self.tokens = call, tokens_of(call)

    def results(self) -> Results:
        flow = self.dataflow()
        return dict(stream(flow.source, [LOGITS], flow.inputs))

    def advance(self, found: Results | None, with_cache: bool) -> Outcome:
        found = LazyValues([LOGITS], lambda x: self.results()[x]) if found is None else found
        return Outcome(found, {}, {CACHE: self.tokens.calls})


def _wide(value: object) -> object:
    array = arrays.to_numpy(value) if arrays.is_array(value) else None
    return array.astype(np.int64) if array is not None and array.dtype.kind in "biu" else value
