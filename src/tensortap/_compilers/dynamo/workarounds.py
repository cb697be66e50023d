"""Workarounds that keep a part of the model away from `torch.compile`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tensortap._compilers.dynamo.compiled import run_once
from tensortap._compilers.dynamo.history import History
from tensortap._compilers.dynamo.redirect import Backend
from tensortap._core import lines
from tensortap._core.experiments import UntriedWorkaround
from tensortap._core.findings import Finding
from tensortap._core.records import Line
from tensortap._core.results import Results
from tensortap._models.pytorch import code, rewrite
from tensortap._models.pytorch.model import TorchModel

_MOST_EDITS = 4

Run = Callable[[], Results]


def line_edits(finding: Finding) -> Iterator[rewrite.Edit]:
    """One at a time, since each compiles its file and searches all live functions."""
    own = (line for line in finding.all_lines if not lines.is_plumbing(line.file))
    statements: set[Line] = set()
    for edit in filter(None, map(rewrite.in_eager, own)):
        if edit.line not in statements:
            statements.add(edit.line)
            yield edit
        if len(statements) == _MOST_EDITS:
            return


def leaving_to_eager(model: TorchModel, finding: Finding, run: Run) -> Iterator[UntriedWorkaround]:
    """One statement at a time, and then the module. `run` compiles the model afresh."""
    for edit in line_edits(finding):
        edited = functools.partial(_run_inside, edit.applied, run)
        yield UntriedWorkaround("operation", str(edit), edited, replaces=edit.covers)
    path = next((op.module for op in finding.suspects), None)
    root = getattr(model.function, "__self__", model.function)
    if path and isinstance(root, torch.nn.Module) and path in dict(root.named_modules()):
        forward = f"model{code.attribute_path(path)}.forward"
        disabling = functools.partial(_disabled, root.get_submodule(path))
        text = f"{forward} = torch.compiler.disable({forward})"
        yield UntriedWorkaround("function", text, functools.partial(_run_inside, disabling, run))


def lower_backend(history: History, name: str, keywords: Mapping[str, Any]) -> UntriedWorkaround:
    def make(settings: Mapping[str, Any]) -> Backend:
        """A new object, since Dynamo shares compiled code between equal back ends."""
        return functools.partial(torch._dynamo.lookup_backend(name))

    run = functools.partial(run_once, history, keywords, make)
    return UntriedWorkaround("backend", f"backend={name!r}", run)


def _run_inside(change: Callable[[], contextlib.AbstractContextManager[None]], run: Run) -> Results:
    with change():
        return run()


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
