"""If, Loop and Scan, with their bodies evaluated like any other graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from tensortap._core.records import Value
from tensortap._models.onnx.nodes import Proto

# Runs the graph in the attribute of that name on some inputs.
RunBody: TypeAlias = Callable[[str, Sequence[Value]], list[Value]]


def _if(run: RunBody, inputs: Sequence[Value], settings: Mapping[str, Any]) -> list[Value]:
    return run("then_branch" if inputs[0].item() else "else_branch", ())


def _loop(run: RunBody, inputs: Sequence[Value], settings: Mapping[str, Any]) -> list[Value]:
    trips, condition, *state = [*inputs, None][: max(len(inputs), 2)]
    going = np.asarray(True) if condition is None else condition
    rounds: list[list[Value]] = []
    while going.item() and (trips is None or len(rounds) < trips.item()):
        going, *outputs = run("body", [np.asarray(len(rounds), np.int64), going, *state])
        state = outputs[: len(state)]
        rounds.append(outputs[len(state) :])
    if not rounds:
        return [*state, *map(_no_rounds, settings["body"].output[1 + len(state) :])]
    return [*state, *(np.stack(column) for column in zip(*rounds, strict=True))]


def _no_rounds(declared: Proto) -> Value:
    tensor = declared.type.tensor_type
    shape = [0, *(dim.dim_value for dim in tensor.shape.dim)]
    return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def _scan(run: RunBody, inputs: Sequence[Value], settings: Mapping[str, Any]) -> list[Value]:
    def listed(name: str, index: int) -> int:
        return int(settings[name][index]) if name in settings else 0

    count = settings["num_scan_inputs"]
    state = list(inputs[:-count])
    scanned = [
        np.moveaxis(x, listed("scan_input_axes", i), 0)[
            :: -1 if listed("scan_input_directions", i) else 1
        ]
        for i, x in enumerate(inputs[-count:])
    ]
    rounds = []
    for items in zip(*scanned, strict=True):
        outputs = run("body", [*state, *map(np.asarray, items)])
        state = outputs[: len(state)]
        rounds.append(outputs[len(state) :])
    for i, column in enumerate(zip(*rounds, strict=True)):
        ordered = column[::-1] if listed("scan_output_directions", i) else column
        state.append(np.stack(ordered, listed("scan_output_axes", i)))
    return state


OPERATORS = {"If": _if, "Loop": _loop, "Scan": _scan}
