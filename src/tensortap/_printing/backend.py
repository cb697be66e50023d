"""The `torch.compile` backend that marks a compilation as ours, and then hands the graph on."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from tensortap._printing import hooks
from tensortap._printing.fallback import Fallback
from tensortap._torch import compat


@dataclasses.dataclass
class Backend:
    """A compiler marked as ours. Dynamo shares code only between equal backends."""

    compiler: Any
    fallback: Fallback | None = None

    @property
    def __name__(self) -> str:
        return str(self.compiler.compiler_name)

    def __call__(self, graph: Any, inputs: list[Any], **_already_in_compiler: Any) -> Any:
        if self.fallback is None:
            return self.compiler(graph, inputs)
        # Once the forward pass has run, it is too late to fall back for the backward pass.
        with compat.autograd_config.patch(force_non_lazy_backward_lowering=True):
            return self.compiler(graph, inputs)

    def reset(self) -> None:
        self.compiler.reset()


def compiler_for(keywords: dict[str, Any]) -> Any:
    """The compiler that `torch.compile` would use with these keywords; None if it is off."""
    if keywords.get("options"):
        keywords = {**keywords, "options": dict(keywords["options"])}  # torch pops from it
    probe = torch.compile(torch.nn.Identity(), **keywords)
    if isinstance(probe, torch.nn.Identity):
        return None
    return compat.innermost_backend(probe.dynamo_ctx.callback)


def registered_backend(graph: Any, inputs: list[Any], **keywords: Any) -> Any:
    """`torch.compile(backend="tensortap")`: Inductor, with output kept in the graph."""
    return compiler_for({"backend": "inductor", **keywords})(graph, inputs)


def _ours(wrapped: Any) -> Backend | Callable[..., Any] | None:
    """Find our backend under the wrappers that Dynamo and DistributedDataParallel add."""
    if not callable(wrapped):
        return None
    backend = compat.innermost_backend(wrapped)
    if splitter := getattr(getattr(backend, "__self__", None), "backend_compile_fn", None):
        return _ours(splitter)
    backend = getattr(backend, "compiler_fn", backend)
    return backend if isinstance(backend, Backend) or backend is registered_backend else None


hooks.install(
    is_ours=lambda wrapped: _ours(wrapped) is not None,
    fallback_of=lambda wrapped: getattr(_ours(wrapped), "fallback", None),
)
