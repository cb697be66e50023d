"""Exporting a PyTorch model without leaving a trace."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental import proxy_tensor

from tensortap._backends.pytorch.failures import explained
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core import lines
from tensortap._core.errors import Error
from tensortap._core.subject import Call


@contextlib.contextmanager
def exporting(
    model: TorchModel, call: Call | None, doing: str = "cannot be exported"
) -> Iterator[tuple[Any, Call]]:
    """The module or program, and the call, to hand to an exporter inside this block.

    Afterwards its side effects are undone. `doing` words a failure.
    """
    with (
        model.preserving(call) as scratch,
        explained(doing),
        torch.no_grad(),
        _quiet(),
        _whole_stacks(),
    ):
        yield model.exported or _as_module(model.function), scratch


def export(model: TorchModel, call: Call | None = None) -> Any:
    """The `ExportedProgram` that `torch.export` captures, with no operator decomposed yet."""
    if model.exported is not None:
        return model.exported
    with exporting(model, call) as (module, scratch):
        return torch.export.export(module, scratch.args, dict(scratch.kwargs))


def decomposed(program: Any) -> Any:
    """A new program of core ATen operators, none of which writes to a tensor."""
    with explained("cannot be decomposed by torch.export"), _quiet():
        return program.run_decompositions()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own use of deprecated code, which no user can act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


@contextlib.contextmanager
def _whole_stacks() -> Iterator[None]:
    """Record the lines of helper functions too. The exporter keeps only frames of `forward`."""
    tracer = getattr(proxy_tensor, "_ModuleStackTracer", None)
    if tracer is None or not hasattr(tracer, "_filter_traceback_frames"):
        raise Error(
            f"torch {torch.__version__} exports in a way that tensortap does not know. "
            "Install torch 2.13."
        )
    usual = tracer._filter_traceback_frames

    def keep(self: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
        kept = {id(frame) for frame in usual(self, stack)}
        inside = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
        frames = [f for f in inside if id(f) in kept or not lines.is_plumbing(f.filename)]
        return traceback.StackSummary.from_list(frames)

    with mock.patch.object(tracer, "_filter_traceback_frames", keep):
        yield


def _as_module(function: Callable[..., Any]) -> Any:
    if isinstance(function, torch.nn.Module):
        return function

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # The exporter names the inputs after the signature. A builtin has none.
    with contextlib.suppress(TypeError, ValueError):
        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(forward)})()
