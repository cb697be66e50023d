"""Exporting a PyTorch model without leaving a trace."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
import linecache
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tensortap._core import lines
from tensortap._core.errors import Error
from tensortap._core.records import Stage
from tensortap._core.subject import Call
from tensortap._models.pytorch import origins
from tensortap._models.pytorch.failures import explained
from tensortap._models.pytorch.model import TorchModel, one_at_a_time
from tensortap._torch import compat

# `dynamic_shapes=True` in a script whose `inputs` are flat.
ALL_DYNAMIC = "[[torch.export.Dim.AUTO] * x.ndim if torch.is_tensor(x) else None for x in inputs]"


@contextlib.contextmanager
def exporting(
    model: TorchModel, doing: str = "cannot be exported", stage: Stage | None = "conversion"
) -> Iterator[tuple[Any, Call]]:
    """The module or program, and the call, to hand to an exporter inside this block.

    Afterwards its side effects are undone. `doing` words a failure.
    """
    with (
        model.preserving(None) as scratch,
        explained(doing, stage),
        _blaming_the_shapes(),
        torch.no_grad(),
        _quiet(),
        _whole_stacks(),
    ):
        yield model.exported or _as_module(model.function), scratch


def export(model: TorchModel, dynamic_shapes: Any = None, strict: bool = False) -> Any:
    """The `ExportedProgram` that `torch.export` captures, with no operator decomposed yet."""
    if model.exported is not None:
        return model.exported
    with exporting(model) as (module, scratch):
        shapes = shapes_for(dynamic_shapes, module, scratch)
        return torch.export.export(
            module, scratch.args, dict(scratch.kwargs), dynamic_shapes=shapes, strict=strict
        )


def shapes_for(dynamic_shapes: Any, module: Any, call: Call) -> Any:
    """The option as `torch.export` takes it. A name stands for a size that varies, and True for
    all that can.
    """
    if dynamic_shapes is True:
        sizes = torch.export.ShapesCollection()
        for tensor in filter(torch.is_tensor, pytree.tree_leaves((call.args, dict(call.kwargs)))):
            sizes[tensor] = dict.fromkeys(range(tensor.ndim), torch.export.Dim.AUTO)
        return sizes.dynamic_shapes(module, call.args, dict(call.kwargs))
    return pytree.tree_map_only(str, lambda _: torch.export.Dim.DYNAMIC, dynamic_shapes or None)


def _is_about_shapes(error: BaseException | None) -> bool:
    kinds = torch._dynamo.exc.UserErrorType
    return getattr(error, "error_type", None) in (kinds.INVALID_INPUT, kinds.CONSTRAINT_VIOLATION)


@contextlib.contextmanager
def _blaming_the_shapes() -> Iterator[None]:
    """A size that the model fixes is a mistake in the options, and not a crash of the exporter."""
    try:
        yield
    except Exception as error:
        if not _is_about_shapes(error):
            raise
        reason = " ".join(line.strip() for line in str(error).splitlines()[:2])[:500]
        raise Error(f"The model cannot be exported with these dynamic_shapes: {reason}") from error


def decomposed(program: Any, table: Any = None) -> Any:
    """A new program in which nothing writes to a tensor, by default of core ATen operators."""
    with one_at_a_time, explained("cannot be decomposed by torch.export", "conversion"), _quiet():
        return program.run_decompositions(table)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn about their own use of deprecated code, which no user can act on.

    Before torch 2.13, one that fails also leaves a hook on every module's buffers.
    """
    hooks = compat.patched(torch.nn.modules.module, "_global_buffer_registration_hooks", copy.copy)
    with warnings.catch_warnings(), hooks:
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
            if any(f.filename.startswith("<eval_with_key") for f in stack):
                # Those without source are wrappers that torch has generated.
                frames = [f for f in frames if f.line] + _captured_frames()
            return traceback.StackSummary.from_list(frames)

        return keep

    return compat.patched(torch.fx.proxy.TracerBase, "_filter_traceback_frames", widened)


def _captured_frames() -> list[traceback.FrameSummary]:
    """The user's lines behind a graph that is running. Dynamo makes one of each `cond` or loop."""
    for frame, number in traceback.walk_stack(None):
        if frame.f_code.co_filename.startswith("<eval_with_key"):
            name = linecache.getline(frame.f_code.co_filename, number).partition("=")[0].strip()
            nodes = getattr(getattr(frame.f_locals.get("self"), "graph", None), "nodes", ())
            stack = next((origins.lines_of(node) for node in nodes if node.name == name), ())
            own = [line for line in reversed(stack) if not lines.is_plumbing(line.file)]
            return [traceback.FrameSummary(line.file, line.line, "forward") for line in own]
    return []


def _as_module(function: Callable[..., Any]) -> Any:
    if isinstance(function, torch.nn.Module):
        return function

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # The exporter names the inputs after the signature. A builtin has none.
    with contextlib.suppress(TypeError, ValueError):
        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return type("Function", (torch.nn.Module,), {"forward": staticmethod(forward)})().eval()
