"""A GGUF file as one side of a comparison."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensortap._compilers.llama import file, mistakes, runtime
from tensortap._compilers.llama.graph import GgmlGraph
from tensortap._compilers.llama.nodes import JoinedGraph
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Dataflow
from tensortap._core.side import Narrowness
from tensortap._models.sequences import LOGITS, SequenceSide


class GgufSide(SequenceSide):
    def __init__(self, model: Any, title: str) -> None:
        super().__init__(model, title)
        self._file = Path(model)
        self._weights = file.weights_of(self._file)
        self.narrowness = Narrowness(sum(x.block > 1 for x in self._weights.values()))

    def dataflow(self) -> Dataflow:
        # One graph for all tokens, whose values then have the same rows as another model's.
        together = {"kv_unified": True, "n_ubatch": self.tokens.calls[0].size}
        options = {**runtime.checked(self.options), **together}
        with contextlib.closing(runtime.Runtime(self._file, options)) as loaded:
            survey = JoinedGraph(loaded, self.tokens)
        exact, as_run = GgmlGraph(survey, is_exact=True), GgmlGraph(survey)
        used = ((k, x) for k, x in self._weights.items() if k in exact.nodes)
        return Dataflow(
            exact.source,
            exact.inputs,
            {LOGITS: LOGITS},
            precision=exact.precision,
            as_run=as_run.source,
            rounded={name: x for name, x in used if x.kind in file.ROUNDED and len(x.shape) > 1},
            mistakes=functools.partial(mistakes.mends, exact),
        )

    def save_with(self, weights: Mapping[str, Array], folder: Path) -> tuple[Path, str]:
        text = file.quantizer_arguments(self._weights, list(weights))
        return file.save_with(self._file, weights, folder), text
