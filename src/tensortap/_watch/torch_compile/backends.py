"""Choosing the observed back end that stands in for a compiled function's own."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo.redirect import Backend, is_inductor
from tensortap._core import errors
from tensortap._core.errors import Error
from tensortap._watch.torch_compile.compiled_call import running_call

_NO_CUDA_GRAPHS = (
    "CUDA graphs are off under a watch, which sees the same kernels launched one by one. "
    "`tensortap check` compares the results of the replays."
)


class Backends:
    """Ours for each of the program's. Under `is_check`, also for one that cannot be observed."""

    def __init__(self, is_check: bool) -> None:
        self._is_check, self._lock = is_check, threading.Lock()
        # Dynamo shares code between equal back ends, and so must we. They cannot be hashed.
        self._chosen: list[tuple[Backend, Backend]] = []

    def choose(self, own: Backend) -> Backend | None:
        with self._lock:
            found = next((ours for theirs, ours in self._chosen if theirs == own), None)
            if found is None and (found := self._watched(own)) is not None:
                self._chosen.append((own, found))
            return found

    def _watched(self, own: Any) -> Backend | None:
        inner = getattr(own, "compiler_fn", None)
        if str(getattr(inner, "__module__", "")).startswith("tensortap."):
            # `tensortap.compile` wraps the real compiler. An earlier import would hook Dynamo.
            from tensortap._printing import backend as printing

            if inner is printing.registered_backend:
                inner = printing.Backend(
                    printing.compiler_for({"backend": "inductor", **own.kwargs})
                )
            if isinstance(inner, printing.Backend):
                watched = self._watched(inner.compiler)
                return watched and dataclasses.replace(inner, compiler=watched)
        return _Watched(own, self._is_check) if is_inductor(own) or self._is_check else None


def name_of(own: Backend) -> str:
    return str(getattr(own, "compiler_name", None) or getattr(own, "__name__", type(own).__name__))


def why_unobserved(own: Backend) -> str:
    return f"the back end {name_of(own)!r} is not Inductor"


class _Watched:
    def __init__(self, own: Any, is_check: bool) -> None:
        self.compiler_name = self.__name__ = name_of(own)
        self._own, self._is_check = own, is_check

    def __call__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        # Inductor reads the environment when it is imported, which must not be early.
        from tensortap._compilers.dynamo.captured import Captured
        from tensortap._watch.torch_compile.captured_graph import CapturedGraph
        from tensortap._watch.torch_compile.graph_check import judged

        call = running_call.get()
        root = call and call.owner()
        root = root if isinstance(root, torch.nn.Module) else None
        settings = self._own.config if is_inductor(self._own) else None
        obstacle = self._obstacle(module)
        try:
            if obstacle and not self._is_check:
                return _unobserved(self._own(module, examples), obstacle)
            graph = CapturedGraph(Captured(module, root), settings, is_observed=not obstacle)
            backend = self._own if obstacle else self._observed(module, root)
        except Exception as error:
            if obstacle and not self._is_check:
                raise
            reason = f"following the compiler failed with {errors.described(error)}"
            return _unobserved(self._own(module, examples), reason)
        if call:  # in case the compiler fails
            call.failed_graph = (
                functools.partial(graph.keep_for, examples) if graph.is_inductors else None
            )
        compiled = judged(backend(module, examples), graph)
        if call:
            call.failed_graph = None
        if self._is_check and not (obstacle or graph.has_state or _is_inside_ddp()):
            graph.plain = self._plain(module, examples)
        return _unobserved(compiled, obstacle, is_judged=True) if obstacle else compiled

    def _plain(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Backend:
        """The program's own compile, which unlike ours may come from a cache."""
        try:
            compiled: Backend = self._own(module, examples)
        except Exception as error:
            return functools.partial(_raising, error)
        return compiled

    def _obstacle(self, module: torch.fx.GraphModule) -> str | None:
        """Why the steps cannot be seen. Unlike a watch, a check leaves CUDA graphs on."""
        from tensortap._compilers.inductor.compiler import refuse_unobservable, uses_cuda_graphs

        if not is_inductor(self._own):
            return why_unobserved(self._own)
        if self._is_check and uses_cuda_graphs(self._own.config, module):
            return "no Python runs between the kernels of a CUDA graph"
        try:
            refuse_unobservable(self._own.config)
        except Error as refusal:
            return str(refusal).rstrip(".")
        return None

    def _observed(self, module: torch.fx.GraphModule, root: Any) -> Backend:
        from tensortap._compilers.dynamo.captured import Captured
        from tensortap._compilers.inductor.compiler import ObservedInductor, uses_cuda_graphs
        from tensortap._watch.torch_compile.driver import WatchDriver
        from tensortap._watch.torch_compile.eager import Eager

        warning = _NO_CUDA_GRAPHS if uses_cuda_graphs(self._own.config, module) else None
        driver = WatchDriver(Eager(Captured(module, root), self._own.config), warning)
        return ObservedInductor(self._own.config, lambda: driver, lambda: root, _failing)

    def reset(self) -> None:
        getattr(self._own, "reset", lambda: None)()


def _is_inside_ddp() -> bool:
    """It keeps count of the compiles of its buckets."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def _raising(error: Exception, *_: Any) -> None:
    raise error


def _failing(compiled: Backend, error: Exception) -> Backend:
    return _unobserved(compiled, f"following the compiler failed with {errors.described(error)}")


def _unobserved(compiled: Backend, reason: str, is_judged: bool = False) -> Backend:
    def run(*arguments: Any) -> Any:
        if call := running_call.get():
            call.blind_spots[reason] = is_judged
        return compiled(*arguments)

    return run
