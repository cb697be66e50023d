"""A PyTorch model as one side of a comparison."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow
from tensortap._core.results import Results
from tensortap._core.side import Narrowness, Parameters, Side
from tensortap._core.subject import Call
from tensortap._models.pytorch import files
from tensortap._models.pytorch.dataflow import dataflow_of
from tensortap._models.pytorch.model import TorchModel, uncompiled
from tensortap._models.pytorch.objects import is_wrapper

_HALVES = (torch.float16, torch.bfloat16)


class TorchSide(Side):
    def __init__(self, model: Any, title: str) -> None:
        super().__init__(model, title)
        self.model = loaded = files.load_exported(self.path) if self.path else model
        is_exported = isinstance(loaded, torch.export.ExportedProgram)
        function = loaded.module() if is_exported else uncompiled(loaded)
        self.parameters = _parameters(getattr(function, "forward", function))
        self._weights = list(function.parameters()) if hasattr(function, "parameters") else []
        modules = function.modules() if hasattr(function, "modules") else ()
        self.narrowness = Narrowness(sum(map(_is_quantized, modules)))
        self._undo = contextlib.ExitStack()
        self._has_saved_weights = False

    def turn_to(self, call: Call) -> None:
        arguments = call.args, dict(call.kwargs)
        self.call = Call(*pytree.tree_map_only((np.ndarray, torch.Tensor), self._fit, arguments))
        self._model = TorchModel(self.model, self.call)

    def _fit(self, value: Any) -> torch.Tensor:
        first = self._weights[0] if self._weights else torch.empty(0)
        tensor: torch.Tensor = arrays.like(value, first) if isinstance(value, np.ndarray) else value
        is_half = first.dtype in _HALVES and all(x.dtype == first.dtype for x in self._weights)
        if is_half and tensor.dtype == torch.float32:
            self.notes[f"Inputs were cast to {arrays.dtype_name(first)} for {self.title}."] = None
            return tensor.to(first.dtype)
        return tensor

    def carry_out(self) -> None:
        model = self._model
        model.save(self.call, not self._has_saved_weights, self._undo)
        self._has_saved_weights = True
        model.invoke(model.function, self.call)

    def draws(self) -> bool:
        return self._model.surveyed.draws

    def results(self) -> Results:
        return self.returned(self._model.reference())

    def returned(self, results: Results) -> Results:
        """Without the state, which two models need not hold alike."""
        named = (x for x in results if x.partition("[")[0].partition(".")[0] == "output")
        return {x: arrays.to_numpy(results[x]) for x in named if arrays.is_array(results[x])}

    def dataflow(self) -> Dataflow:
        return dataflow_of(self._model)

    def close(self) -> None:
        self._undo.close()


def _is_quantized(module: torch.nn.Module) -> bool:
    """PyTorch's own quantized layers hide their weights, and torchao's wrap them."""
    own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    has_levels = any(is_wrapper(x) or (x.dtype == torch.int8 and x.ndim > 1) for x in own)
    return has_levels or ".quantized" in type(module).__module__


def _parameters(function: Any) -> Parameters:
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a builtin
        return Parameters((), (), True, 0, True, True)
    kinds = {p.kind for p in listed}
    named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return Parameters(
        [p.name for p in named],
        {p.name for p in named if p.default is p.empty},
        True,
        sum(p.kind != p.KEYWORD_ONLY for p in named),
        inspect.Parameter.VAR_POSITIONAL in kinds,
        inspect.Parameter.VAR_KEYWORD in kinds,
    )
