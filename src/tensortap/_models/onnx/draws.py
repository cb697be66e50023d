"""The random numbers of one run of an ONNX model, for its reference to draw in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensortap._core import arrays
from tensortap._core.graph import Graph, Kernel, Operation, Source
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Value

_BY_INPUT = ("Bernoulli", "Multinomial")  # their chances are their input


class OnnxDraws(Observer, Tap):
    """The random numbers of one run of `source`, and the observer that collects them."""

    def __init__(self, source: Source) -> None:
        self.operations = [op for op in source.operations if op.nature == "random"]
        self._source = source
        self.wanted = {op.outputs[0] for op in self.operations}
        self.wanted |= {op.inputs[0] for op in self.operations if op.kind == "Dropout"}
        self._seen: dict[str, Value] = {}

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        self._keep(inputs)
        return self

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        self._keep(values)

    def _keep(self, values: Mapping[str, Value]) -> None:
        self._seen.update((name, arrays.copy(values[name])) for name in self.wanted & {*values})

    def drawn_by(self, op: Operation) -> Value | None:
        """An operation's numbers, or the mask of a Dropout. None where they cannot be told apart
        from the work around them, as in a Loop or where the model computes the chances.
        """
        value = self._seen.get(op.outputs[0])
        if op.kind == "Dropout" and value is not None:
            return (value != 0) | (self._seen.get(op.inputs[0], 1) == 0)
        is_given = op.kind in _BY_INPUT and not any(
            x.inputs for x in self._source.behind(op.inputs)
        )
        return value if is_given or op.kind.startswith("Random") else None

    def in_place_of(
        self, op: Operation, inputs: Sequence[Value], own: Sequence[Value]
    ) -> Sequence[Value]:
        """The outputs of an operation with these draws. `own` are those with its own."""
        drawn = self.drawn_by(op)
        if drawn is None or drawn.shape != own[0].shape:
            return own
        if op.kind != "Dropout":
            return [drawn.astype(own[0].dtype)]
        rate = float(inputs[1]) if len(inputs) > 2 else 0.5
        return [np.asarray(inputs[0] * drawn / (1 - rate), own[0].dtype), drawn][: len(own)]
