"""Exporting a PyTorch model without leaving a trace."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.subject import Call
from tensortap._models.pytorch.failures import explained
from tensortap._models.pytorch.model import TorchModel, one_at_a_time
from tensortap._torch import compat


@contextlib.contextmanager
def exporting(model: TorchModel, doing: str = "cannot be exported") -> Iterator[tuple[Any, Call]]:
    """The module or program, and the call, to hand to an exporter inside this block.

    Afterwards its side effects are undone. `doing` words a failure.
    """
    with (
        model.preserving(None) as scratch,
        explained(doing, "conversion"),
        torch.no_grad(),
        _quiet(),
        _whole_stacks(),
    ):
        yield model.exported or _as_module(model.function), scratch


def export(model: TorchModel) -> Any:
    """The `ExportedProgram` that `torch.export` captures, with no operator decomposed yet."""
    if model.exported is not None:
        return model.exported
    with exporting(model) as (module, scratch):
        return torch.export.export(module, scratch.args, dict(scratch.kwargs))


def decomposed(program: Any) -> Any:
    """A new program of core ATen operators, none of which writes to a tensor."""
    with one_at_a_time, explained("cannot be decomposed by torch.export", "conversion"), _quiet():
        return program.run_decompositions()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own use of deprecated code, which no user can act on."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def _whole_stacks() -> contextlib.AbstractContextManager[None]:
    """Record the lines of helper functions too. The exporter keeps only frames of `forward`."""
    compat.require("export")

    def widened(usual: Callable[..., traceback.StackSummary]) -> Callable[..., Any]:
        def keep(tracer: Any, stack: traceback.StackSummary) -> traceback.StackSummary:
            kept = {id(frame) for frame in usual(tracer, stack)}
            inside = itertools.dropwhile(lambda frame: frame.name != "forward", stack)
            frames = [f for f in inside if id(f) in kept or not lines.is_plumbing(f.filename)]
            return traceback.StackSummary.from_list(frames)

        return keep

    return compat.patched(torch.fx.proxy.TracerBase, "_filter_traceback_frames", widened)


def _as_module(function: Callable[..., Any]) -> Any:
    if isinstance(function, torch.nn.Module):
        return function

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # The exporter names the inputs after the signature. A builtin has none.
    with contextlib.suppress(TypeError, ValueError):
        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(forward)})().eval()
