"""A PyTorch model as one side of a comparison."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensortap._core import arrays, decoders
from tensortap._core.dataflow import Dataflow
from tensortap._core.records import Value
from tensortap._core.results import Results
from tensortap._core.side import Narrowness, Outcome, Parameters, Side
from tensortap._core.subject import Call
from tensortap._models.pytorch import caches, files, levels, objects
from tensortap._models.pytorch.dataflow import dataflow_of, outermost_module
from tensortap._models.pytorch.failures import explained
from tensortap._models.pytorch.model import TorchModel, compiled_functions_in_eager, uncompiled
from tensortap._models.pytorch.run import named_outputs
from tensortap._numerics.results import identical

_HALVES = (torch.float16, torch.bfloat16)


class TorchSide(Side):
    def __init__(self, model: Any, title: str) -> None:
        super().__init__(model, title)
        self.model = loaded = files.load_exported(self.path) if self.path else model
        is_exported = isinstance(loaded, torch.export.ExportedProgram)
        function = loaded.module() if is_exported else uncompiled(loaded)
        self.parameters = _parameters(getattr(function, "forward", function))
        self._weights = list(function.parameters()) if hasattr(function, "parameters") else []
        self._function, self.root = function, outermost_module(function)
        self._modules = modules = list(self.root.modules()) if self.root is not None else []
        self.narrowness = Narrowness(sum(map(levels.is_quantized, modules)))
        self.is_causal = any(getattr(x, "is_causal", None) is True for x in modules)
        token = getattr(getattr(self.root, "config", None), "pad_token_id", None)
        self.pad_token = token if isinstance(token, int) and token >= 0 else 0
        self._first: TorchModel | None = None
        self._returned_cache: Any = None
        self._caches: dict[int, tuple[Any, Any]] = {}  # by id, each with this side's own
        self._undo = contextlib.ExitStack()
        self._has_saved_weights = False

    def turn_to(self, call: Call) -> None:
        names = [*self.parameters.names, *[""] * len(call.args)]
        args = tuple(map(self._argument, names, call.args))
        self.call = Call(args, {name: self._argument(name, x) for name, x in call.kwargs.items()})
        self._model = TorchModel(self.model, self.call)
        self._first = self._first or self._model

    def _argument(self, name: str, value: Any) -> Any:
        """A cache is copied, since both sides would write to the same object."""
        if value is self._returned_cache is not None:
            return caches.converted(value, lambda x: x)
        if not (decoders.is_cache(name) and objects.attributes(value)):
            return pytree.tree_map_only((np.ndarray, torch.Tensor), self._fit, value)
        if id(value) not in self._caches:
            self._caches[id(value)] = value, caches.converted(value, self._fit)
        return self._caches[id(value)][1]

    def cache_from(self, named: Mapping[str, Value]) -> Value:
        tensors = {k: self._fit(arrays.to_numpy(x)) for k, x in named.items()}
        return caches.assembled(self._function, tensors)

    def leaves_of(self, name: str, cache: Value) -> Mapping[str, Value]:
        found = objects.named_leaves(self._argument(name, cache), name)
        return {path: x for path, x in found if arrays.is_tensor(x) and x.numel()}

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

    def advance(self, found: Results | None, with_cache: bool) -> Outcome:
        if not self._has_saved_weights:
            # The first call has shown which weights stay as they are, so those need no copy.
            assert self._first is not None
            self._first.surveyed  # noqa: B018
            self._undo.enter_context(self._first.preserving(None))
            self._has_saved_weights = True
        if found is not None and not with_cache:
            return super().advance(found, with_cache)
        with compiled_functions_in_eager(), explained("fails in eager PyTorch"):
            returned = self._model.invoke(self._model.function, None)
        self._caches.clear()  # the next call starts from the cache that it is given
        takes = [name for name in self.parameters.names if name in decoders.CACHE_NAMES]
        cache = caches.among(returned, bool(takes)) if self.parameters.takes_tokens else None
        self._returned_cache, outputs = cache, named_outputs(returned)
        leaves = set(map(id, caches.tensors_in(cache)))
        inside = {name: x for name, x in outputs.items() if id(x) in leaves}
        found = self.returned(outputs) if found is None else caches.filled(inside, found)
        # Copies, since a later call or `rewind` may write to what they are views of.
        results = {name: np.array(x) for name, x in found.items() if name not in inside}
        cached = {name: np.array(x) for name, x in found.items() if name in inside and with_cache}
        return Outcome(results, cached, dict.fromkeys(takes[:1] if leaves else (), cache))

    def rewind(self) -> None:
        self._undo.close()
        self._has_saved_weights = False
        self._caches.clear()

    def draws(self) -> bool:
        """Some models draw whether to drop a layer even in eval mode, and drop none."""
        if not self._model.surveyed.draws:
            return False
        if any(module.training for module in self._modules):
            return True
        first = self.results()
        with torch.random.fork_rng():
            torch.manual_seed(torch.initial_seed() + 1)
            return not identical(self.results(), first)

    def results(self) -> Results:
        return self.returned(self._model.reference())

    def returned(self, results: Results) -> Results:
        """Without the state, which two models need not hold alike."""
        named = (x for x in results if x.partition("[")[0].partition(".")[0] == "output")
        found = {x: arrays.to_numpy(results[x]) for x in named if arrays.is_array(results[x])}
        return {name: x for name, x in found.items() if x.ndim or not _is_cache_setting(name)}

    def dataflow(self) -> Dataflow:
        return dataflow_of(self._model, bool(self.narrowness.quantized))


def _is_cache_setting(name: str) -> bool:
    """Whether a single number is an attribute of a cache, by which that keeps its books."""
    return decoders.is_cache(name) and "." in name.removeprefix("output.")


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
