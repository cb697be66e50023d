"""RNN, GRU and LSTM. onnx.reference ignores their sequence lengths, clipping and activations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensortap._core.arrays import Array

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "tanh": np.tanh,
}


@dataclass(frozen=True)
class _Direction:
    """The parameters of one direction. A cell gets its input with the weights already applied."""

    recurrence: Array  # transposed
    bias: Array  # of the recurrence
    peepholes: Array | None
    activations: Sequence[str]
    settings: dict[str, Any]

    def activate(self, which: int, x: Array, clipped: bool = True) -> Any:
        if clipped and "clip" in self.settings:
            x = x.clip(-self.settings["clip"], self.settings["clip"])
        return _ACTIVATIONS[self.activations[which].lower()](x)

    def rnn(self, x: Array, h: Array) -> list[Array]:
        return [self.activate(0, x + h @ self.recurrence + self.bias)]

    def gru(self, x: Array, h: Array) -> list[Array]:
        gates = 2 * h.shape[1]
        recurred = h @ self.recurrence + self.bias
        update, reset = np.split(self.activate(0, x[:, :gates] + recurred[:, :gates]), 2, 1)
        if self.settings.get("linear_before_reset"):
            kept = reset * recurred[:, gates:]
        else:
            kept = (reset * h) @ self.recurrence[:, gates:] + self.bias[gates:]
        return [(1 - update) * self.activate(1, x[:, gates:] + kept) + update * h]

    def lstm(self, x: Array, h: Array, c: Array) -> list[Array]:
        i, o, f, fresh = np.split(x + h @ self.recurrence + self.bias, 4, 1)
        peep = [0, 0, 0] if self.peepholes is None else np.split(self.peepholes, 3)
        i = self.activate(0, i + peep[0] * c)
        f = 1 - i if self.settings.get("input_forget") else self.activate(0, f + peep[2] * c)
        c = f * c + i * self.activate(1, fresh)
        return [self.activate(0, o + peep[1] * c) * self.activate(2, c, clipped=False), c]


_CELLS: dict[str, tuple[Callable[..., list[Array]], list[str], int]] = {
    # The cell, its default activations and the number of its states.
    "RNN": (_Direction.rnn, ["tanh"], 1),
    "GRU": (_Direction.gru, ["sigmoid", "tanh"], 1),
    "LSTM": (_Direction.lstm, ["sigmoid", "tanh", "tanh"], 2),
}


def recurrent(op_type: str, *inputs: Any, **settings: Any) -> tuple[Array, ...]:
    cell, defaults, state_count = _CELLS[op_type]
    x, weights, recurrence, *optional = inputs
    bias, lengths, *initial, peepholes = [*optional, *[None] * 5][:5]
    batch_first = settings.get("layout")
    if batch_first:
        x = x.swapaxes(0, 1)
        initial = [None if state is None else state.swapaxes(0, 1) for state in initial]
    steps, batch = x.shape[:2]
    directions, rows, hidden = recurrence.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    bias = np.zeros((directions, 2 * rows), x.dtype) if bias is None else bias
    blank = np.zeros((directions, batch, hidden), x.dtype)
    states = [(blank if given is None else given).copy() for given in initial[:state_count]]
    y = np.zeros((steps, *blank.shape), x.dtype)
    for d in range(directions):
        names = settings.get("activations", ())[d * len(defaults) :]
        activations = [name.decode() for name in names] or defaults
        peeps = None if peepholes is None else peepholes[d]
        direction = _Direction(recurrence[d].T, bias[d, rows:], peeps, activations, settings)
        projected = x @ weights[d].T + bias[d, :rows]
        backwards = d == 1 or settings.get("direction") == "reverse"
        for t in range(steps)[:: -1 if backwards else 1]:
            running = t < lengths
            new = cell(direction, projected[t], *(state[d] for state in states))
            for state, value in zip(states, new, strict=True):
                state[d, running] = value[running]
            y[t, d, running] = new[0][running]
    if batch_first:
        return y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)
    return y, *states
