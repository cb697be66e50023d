"""Operations that were recorded in a half type, computed in float32."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from tensortap._compare.layouts import is_numbers
from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow, is_stored, stream
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value


def is_half(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.itemsize == 2 and arrays.is_inexact(value)


def widened(value: Value) -> Value:
    return value.astype(np.float32) if is_half(value) else value


def in_float32(op: Operation) -> Operation:
    return dataclasses.replace(op, evaluate=functools.partial(_evaluate, op))


def _evaluate(op: Operation, inputs: Sequence[Value], precise: bool) -> list[Value]:
    outputs = op.evaluate(list(map(widened, inputs)), precise)
    if any(map(is_half, outputs)) and not is_stored(op):  # its own settings name the type
        wide = op.evaluate(list(map(arrays.widen, inputs)), True)
        return [x.astype(np.float32) if arrays.is_inexact(x) else x for x in wide]
    return list(map(widened, outputs))


def whole_in_float32(flow: Dataflow) -> Dataflow:
    inputs = {name: widened(x) for name, x in flow.inputs.items()}
    return Dataflow(Source(map(in_float32, flow.source.operations)), inputs, flow.results)


def decide_alike(first: Dataflow, second: Dataflow) -> bool:
    """Whether two forms of one flow have the same integers and truth values.

    A flow has the branches of Python that its own run took, such as the experts that got a token.
    """
    names = [name for op in first.steps for name in op.outputs]
    runs = (stream(flow.source, names, flow.inputs) for flow in (first, second))
    pairs = ((x, y) for (_, x), (_, y) in zip(*runs, strict=True) if is_numbers(x))
    return all(arrays.is_inexact(x) or np.array_equal(x, y) for x, y in pairs)
