"""Inductor as a Dynamo back end: plain, or with its steps reported."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import convert_frame
from torch._inductor import compile_fx, config

from tensortap._compilers.dynamo.captured import Captured
from tensortap._compilers.inductor import hooks, one_pass, tabulating
from tensortap._compilers.inductor.naming import Provenance
from tensortap._compilers.inductor.runtime import ObservedCall
from tensortap._core.errors import Error
from tensortap._core.observer import Observer
from tensortap._models.pytorch.evaluation import example_of
from tensortap._numerics import binades
from tensortap._torch import compat, tensors

# A hit would skip our hooks, and an entry of ours would be served to a plain compile. Built
# kernels are cached by their source, which we do not change.
_NO_GRAPH_CACHE = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
_NO_AUTOGRAD_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
# Replaying a CUDA graph runs no Python between its kernels, which are the same without it.
NO_CUDA_GRAPHS = {"triton.cudagraphs": False}
# Nor does any in these wrappers, which launch the kernels that the one in Python does.
IN_PYTHON = {"cpp_wrapper": False, "fx_wrapper": False}
_UNOBSERVABLE = {
    "cpp_wrapper": "no Python runs between its kernels",
    "fx_wrapper": "it writes no wrapper code",
    "freezing_discard_parameters": "it would erase the model's weights",
}


class PlainInductor:
    """Inductor with the given settings, compiling afresh."""

    compiler_name = "inductor"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        compat.require("inductor")
        self.settings = {**settings, **_NO_GRAPH_CACHE}
        self.has_cuda_graphs = False

    def __call__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        self.has_cuda_graphs |= uses_cuda_graphs(self.settings, module)
        return self.compile(module, examples, compile_fx.compile_fx_inner)

    def compile(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], inner: Callable[..., Any]
    ) -> Any:
        def in_turn(*args: Any, **kwargs: Any) -> Any:
            # A backward graph is lowered at its first run, where Dynamo does not hold its lock.
            with convert_frame.compile_lock:
                return inner(*args, **kwargs)

        with without_autograd_cache():
            return compile_fx.compile_fx(module, examples, in_turn, dict(self.settings))


class ObservedInductor(PlainInductor):
    """Inductor with graphs that report to what `observer` returns. `root` names the modules.

    Given `on_failure`, a graph that our hooks fail on is what that makes of it and of the error.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        observer: Callable[[], Observer | None],
        root: Callable[[], Any],
        on_failure: Callable[[Any, Exception], Any] | None = None,
    ) -> None:
        super().__init__({**settings, **NO_CUDA_GRAPHS})
        self._observer = observer
        self._root, self._on_failure = root, on_failure
        tensors.shortcuts.add(one_pass.range_and_sum)
        binades.kernels.add(tabulating.tabulate)

    def __call__(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        refuse_unobservable(self.settings)
        provenance = Provenance(Captured(module, self._root()))
        with _before_joint_passes(provenance.mark):
            return self.compile(module, examples, functools.partial(self._lower, provenance))

    def _lower(
        self, provenance: Provenance, module: torch.fx.GraphModule, *args: Any, **kwargs: Any
    ) -> Any:
        instrumentation = hooks.Instrumentation(provenance)
        with instrumentation.installed():
            compiled = compile_fx.compile_fx_inner(module, *args, **kwargs)
        if hasattr(compiled, "current_callable"):  # a graph without operators is not compiled
            call = compiled.current_callable
            try:
                graph, translation = instrumentation.graph(), instrumentation.translation
                compiled.current_callable = ObservedCall(call, graph, translation, self._observer)
            except Exception as error:
                if self._on_failure is None:
                    raise
                compiled.current_callable = self._on_failure(call, error)
        return compiled


@contextlib.contextmanager
def without_autograd_cache() -> Iterator[None]:
    with torch._functorch.config.patch(_NO_AUTOGRAD_CACHE):
        yield


def uses_cuda_graphs(settings: Mapping[str, Any], module: torch.fx.GraphModule) -> bool:
    is_on = settings.get("triton.cudagraphs", config.triton.cudagraphs)
    return is_on and any(tensors.is_on_gpu(example_of(node)) for node in module.graph.nodes)


def refuse_unobservable(settings: Mapping[str, Any]) -> None:
    for setting, reason in _UNOBSERVABLE.items():
        if settings.get(setting, getattr(config, setting)):
            raise Error(
                f"Inductor cannot be observed with {setting} on: {reason}. Leave it out of the "
                "options and of Inductor's config; the kernels stay the same."
            )


def _before_joint_passes(
    visit: Callable[[torch.fx.Graph], None],
) -> contextlib.AbstractContextManager[None]:
    visited: list[object] = []

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def run_passes(module: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            if not visited:  # later calls are for its subgraphs
                visited.append(module)
                visit(module.graph)
            return original(module, *args, **kwargs)

        return run_passes

    return compat.patched(compile_fx, "_recursive_joint_graph_passes", wrap)
