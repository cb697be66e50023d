"""Workarounds that keep a part of the model away from `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tensortap._compilers.dynamo.compiled import run_once
from tensortap._compilers.dynamo.fragments.graphs import GraphFragments
from tensortap._compilers.dynamo.history import History
from tensortap._compilers.dynamo.redirect import Backend
from tensortap._core.experiments import Failure, UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.results import Results
from tensortap._models.pytorch import code, rewrite
from tensortap._models.pytorch.model import TorchModel

Run = Callable[[], Results]


def leaving_to_eager(model: TorchModel, finding: Finding, run: Run) -> Iterator[UntriedWorkaround]:
    """One statement at a time, and then the module. `run` compiles the model afresh."""
    for edit in rewrite.edits_for(finding.all_lines):
        may_cure = functools.partial(_may_cure, edit)
        edited = edit.applied()(run)
        yield UntriedWorkaround("operation", str(edit), edited, may_cure, replaces=edit.covers)
    path = next((op.module for op in finding.suspects), None)
    root = getattr(model.function, "__self__", model.function)
    if path and isinstance(root, torch.nn.Module) and path in dict(root.named_modules()):
        forward = f"model{code.attribute_path(path)}.forward"
        text = f"{forward} = torch.compiler.disable({forward})"
        yield UntriedWorkaround("function", text, _disabled(root.get_submodule(path))(run))


def lower_backend(history: History, name: str, keywords: Mapping[str, Any]) -> UntriedWorkaround:
    def make(settings: Mapping[str, Any]) -> Backend:
        """A new object, since Dynamo shares compiled code between equal back ends."""
        return functools.partial(torch._dynamo.lookup_backend(name))

    run = functools.partial(run_once, history, keywords, make)
    return UntriedWorkaround("backend", f"backend={name!r}", run)


def _may_cure(edit: rewrite.Edit, failure: Failure) -> bool:
    if not isinstance(failure.fragments, GraphFragments):
        return True
    edited = [op for op in failure.operations if edit.covers(op.lines)]
    return failure.fragments.is_right_without(edited, failure.operations)


@contextlib.contextmanager
def _disabled(module: torch.nn.Module) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = torch.compiler.disable(module.forward)
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own
