"""The nodes of a call as operations, either as llama.cpp runs them or without its roundings."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensortap._compilers.llama import file, operators
from tensortap._compilers.llama.file import Weight
from tensortap._compilers.llama.nodes import JoinedGraph
from tensortap._compilers.llama.operators import FREQUENCIES, OPERATORS, PRODUCTS, VIEWS, Node
from tensortap._core import arrays
from tensortap._core.dataflow import constant
from tensortap._core.graph import Operation, Source, UnusedNames
from tensortap._core.precision import ReducedPrecision, in_narrower_type
from tensortap._core.records import Value
from tensortap._models.sequences import LOGITS

IN_HALF, IN_BFLOAT = (in_narrower_type("", dtype) for dtype in ("float16", "bfloat16"))
FROM_A_TABLE = ("GELU", "GELU_QUICK", "GEGLU")  # of float16, on a CPU
_MOVES = (*VIEWS, "CONT", "GET_ROWS", "CONCAT", "REPEAT")
_SUMS: dict[str, Any] = dict.fromkeys((*PRODUCTS, "FLASH_ATTN_EXT"), "product")
_SUMS |= {"NORM": "axis", "RMS_NORM": "axis", "SOFT_MAX": "axis", "SUM_ROWS": "reduction"}
# Far below zero, their results cancel or underflow.
_NATURES: dict[str, Any] = dict.fromkeys((*FROM_A_TABLE, "GELU_ERF", "GEGLU_ERF"), "saturates")
_SUMS_IN_HALF = (3, 7)  # the kernels of Q4_1 and Q5_1 keep the sum of each block of the input


class GgmlGraph:
    """If it `is_exact`, every value is float32, and every weight an array."""

    def __init__(self, survey: JoinedGraph, is_exact: bool = False) -> None:
        self._survey, self._is_exact = survey, is_exact
        self.nodes = {node.name: node for node in survey.nodes}
        self.inputs = {k: x.data for k, x in self.nodes.items() if x.site == "inp_tokens"}
        self.keys: dict[str, str] = {}  # that of the metadata, for each setting
        self._names = UnusedNames(self.nodes)
        self._settings: dict[tuple[str, float], str] = {}
        self._layer: str | None = None
        self.source = Source([*(op for x in survey.nodes for op in self._of(x)), self._logits()])

    def _of(self, node: Node) -> Iterator[Operation]:
        if node.kind == "ROPE":
            own = Node(self._names.unused("frequencies"), "", FREQUENCIES, node.sources[2:3])
            own.shape, own.params = (-1,), node.params
            yield from self._of(own)
            node = dataclasses.replace(node, sources=[*node.sources[:2], own])
        if not node.kind:
            if node.name not in self.inputs:
                yield constant(node.name, functools.partial(_data, node, self._is_exact))
            return
        listed = operators.SETTINGS.get(node.kind, {}).items()
        settings = [
            (key, node.param(at, "i4" if key.endswith("count") else "f4")) for at, key in listed
        ]
        for key, number in settings if self._is_exact else ():  # so that others can be tried
            if (key, number) not in self._settings:
                self._settings[key, number] = name = self._names.unused(key)
                self.keys[name] = key
                yield constant(name, {name: np.asarray(number, np.float32)}.__getitem__)
        yield self._operation(dataclasses.replace(node, is_exact=self._is_exact), settings)

    def _operation(self, node: Node, settings: list[tuple[str, float]]) -> Operation:
        # The second source of a copy is where it goes.
        sources = list(filter(None, node.sources[: 1 if node.kind == "CPY" else None]))
        named = [self._settings[x] for x in settings if self._is_exact]
        fixed = [np.asarray(x, np.float32) for _, x in settings if not self._is_exact]
        names = (*(x.name for x in sources), *named)
        weight = next((x.name.rpartition(".")[0] for x in sources if x.is_weight and x.data), None)
        if (layer := re.search(r"(?:-|blk\.)(\d+)", weight or node.site)) or weight:
            self._layer = f"blk.{layer[1]}" if layer else None
        quantizes = any(x.type not in file.DTYPES for x in sources) and node.kind not in _MOVES
        return Operation(
            node.kind,
            names,
            (node.name,),
            lambda given, precise: _evaluate(node, len(sources), [*given, *fixed], precise),
            lambda: (
                f"{node.name} = {node.kind}({', '.join([*names, *map('{:.7g}'.format, fixed)])})"
            ),
            internal=node.kind == FREQUENCIES,
            module=weight or self._layer,
            sums=_SUMS.get(node.kind),
            nature="quantizes" if quantizes and not node.is_exact else _NATURES.get(node.kind),
            settings=(*(x.name for x in sources if not (x.kind or x.is_weight)), *named),
            moves=node.kind in _MOVES,
            site=re.sub(r"(node|leaf)_\d+", "", node.site),
        )

    def _logits(self) -> Operation:
        survey = self._survey

        def evaluate(given: Sequence[Value], precise: bool) -> list[Value]:
            rows = np.concatenate([x.reshape(-1, x.shape[-1]) for x in given])
            return [survey.tokens.placed(rows[survey.order])]

        names = tuple(node.name for node in survey.results)
        code = f"{LOGITS} = {', '.join(names)}"
        return Operation("Logits", names, (LOGITS,), evaluate, lambda: code, moves=True)

    def precision(self, op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
        if self._is_exact or op.sums != "product":
            return IN_HALF if op.kind in FROM_A_TABLE else None
        node = self.nodes[op.outputs[0]]
        if weight := node.multiplied:
            return IN_HALF if weight.kind in _SUMS_IN_HALF or not node.is_on_host else None
        kinds = {x.type for x in node.sources if x}
        return IN_BFLOAT if file.BF16 in kinds else None if kinds == {file.F32} else IN_HALF


def _data(node: Node, is_exact: bool, name: str) -> Value:
    if isinstance(node.data, Weight):
        return node.data.whole() if is_exact or len(node.data.shape) == 1 else node.data
    return _in(np.float32, node.data) if is_exact else node.data


def _in(dtype: type, value: Value) -> Value:
    return value.astype(dtype, copy=False) if arrays.is_inexact(value) else value


def _evaluate(node: Node, count: int, given: list[Value], precise: bool) -> list[Value]:
    slots = operators.SOURCES.get(node.kind, count)
    if node.kind not in OPERATORS or count > sum(map(bool, node.sources[:slots])):
        raise NotImplementedError(f"tensortap has no formula for {node.kind}")
    wide = np.float64 if precise else np.float32
    # These take a few rows of their first source at a time.
    for at in range(node.kind in (*PRODUCTS, "GET_ROWS"), len(given)):
        value = operators.whole(given[at]) if at < count else given[at]
        given[at] = value if node.kind in VIEWS else _in(wide, value)
    sources = [given.pop(0) if x else None for x in node.sources[:slots]]
    result = OPERATORS[node.kind](node, *sources, *given).reshape(node.shape)
    dtype = file.DTYPES.get(node.type, np.dtype(wide))
    is_wide = (precise or node.is_exact) and arrays.float_info(dtype) is not None
    return [result.astype(wide if is_wide else dtype, copy=False)]
