"""Choosing the observed back end that stands in for a compiled function's own."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo.redirect import Backend, is_inductor
from tensortap._core.errors import Error
from tensortap._watch.torch_compile.scope import running_call

_NO_CUDA_GRAPHS = (
    "CUDA graphs are off under a watch, which sees the same kernels launched one by one. "
    "`tensortap check` also compares the results of a replay."
)
_lock = threading.Lock()
# Dynamo shares code between equal back ends, and so must we. They cannot be hashed.
_chosen: list[tuple[Backend, Backend]] = []


def choose(own: Backend) -> Backend | None:
    with _lock:
        found = next((ours for theirs, ours in _chosen if theirs == own), None)
        if found is None and (found := _observed(own)) is not None:
            _chosen.append((own, found))
        return found


def _observed(own: Any) -> Backend | None:
    if is_inductor(own):
        return _WatchedInductor(own)
    inner = getattr(own, "compiler_fn", None)
    if not str(getattr(inner, "__module__", "")).startswith("tensortap."):
        return None
    # `tensortap.compile` wraps the real compiler. Importing it any sooner would hook into Dynamo.
    from tensortap._printing import backend as printing

    if inner is printing.registered_backend:
        inner = printing.Backend(printing.compiler_for({"backend": "inductor", **own.kwargs}))
    if isinstance(inner, printing.Backend) and is_inductor(inner.compiler):
        return dataclasses.replace(inner, compiler=_WatchedInductor(inner.compiler))
    return None


def why_unobserved(own: Backend) -> str:
    name = getattr(own, "compiler_name", None) or getattr(own, "__name__", type(own).__name__)
    return f"the back end {name!r} is not Inductor"


class _WatchedInductor:
    compiler_name = "inductor"

    def __init__(self, own: Any) -> None:
        self._own = own

    def __call__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        # Inductor reads the environment when it is imported, which must not be early.
        from tensortap._compilers.dynamo.captured import Captured
        from tensortap._compilers.inductor.compiler import (
            ObservedInductor,
            refuse_unobservable,
            uses_cuda_graphs,
        )
        from tensortap._watch.torch_compile.driver import WatchDriver
        from tensortap._watch.torch_compile.eager import Eager

        try:
            refuse_unobservable(self._own.config)
        except Error as refusal:
            return _unobserved(self._own(module, examples), str(refusal).rstrip("."))
        call = running_call.get()
        root = call and call.owner()
        root = root if isinstance(root, torch.nn.Module) else None
        warning = _NO_CUDA_GRAPHS if uses_cuda_graphs(self._own.config, module) else None
        driver = WatchDriver(Eager(Captured(module, root), self._own.config), warning)
        return ObservedInductor(self._own.config, lambda: driver, lambda: root)(module, examples)

    def reset(self) -> None:
        self._own.reset()


def _unobserved(compiled: Backend, reason: str) -> Backend:
    def run(*arguments: Any) -> Any:
        if call := running_call.get():
            call.blind_spots[reason] = None
        return compiled(*arguments)

    return run
