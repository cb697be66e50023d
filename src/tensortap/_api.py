"""`check`, `compare`, `invariance` and `load`: where a model meets its back end."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tensortap._compare import compare as comparing
from tensortap._compare.invariance import invariance as varying
from tensortap._core import progress, protected
from tensortap._core.lazy import Mapped
from tensortap._core.subject import Call, calls_of
from tensortap._diagnose.checker import Checker
from tensortap._pipeline import choice
from tensortap._program import Program, caveat_on
from tensortap._report import about
from tensortap._report.content import with_evidence
from tensortap._report.report import CompileError, Report


def check(
    model: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    backward: bool = False,
    budget: float = progress.DEFAULT_BUDGET,
) -> Report:
    """Compile `model`, compare it with its reference, and say where it goes wrong, if it does.

    `inputs` is a tuple, a mapping by name, one array, or `Calls`. `backward` checks the gradients
    too. `budget` is the seconds that may go to narrowing a fault, finding a workaround and naming
    the pass. The model, its inputs and the random state are left as they were.

    Raises `CompileError` where the reference runs and the compiled model does not.
    """
    checker, calls = Checker(budget), calls_of(inputs, kwargs)
    with progress.shown_on_terminal(), protected.inputs() as read:
        opened = choice.loaded(model)
        calls = Mapped(functools.partial(choice.completed, opened), calls)
        subject = choice.open_subject(opened, calls[0], backend, options, backward)
        checker.about = {"Model": about.title_of(model), **about.compiler_of(subject, options)}
        with contextlib.closing(subject):
            checker.judge_calls(subject, calls)
    report = with_evidence(checker.report(), inputs=tuple(read))
    if report.verdict == "crash":
        raise CompileError(report) from checker.crash
    return report


def compare(
    reference: Any,
    other: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    max_error: float | None = None,
    budget: float = progress.DEFAULT_BUDGET,
) -> Report:
    """Say where `other` computes something else than `reference`, or where it loses precision.

    Each is any model that `check` takes. `backend` and `options` say how `other` runs: by default
    eager for PyTorch, and ONNX Runtime for ONNX. Inputs are matched by name, else in order.
    `other` may also be an AOTInductor package, loaded or as a file.

    With `max_error`, a larger relative error is `diverged`, and for a quantized or half-precision
    ONNX model the report has few nodes to keep in float. `budget` is the seconds that may go to
    ranking the nodes and to that search.
    """
    calls = calls_of(inputs, kwargs)
    with progress.shown_on_terminal(), protected.inputs() as read:
        try:
            report = comparing.compare(reference, other, calls, backend, options, max_error, budget)
        except CompileError as error:
            error.report = with_evidence(error.report, inputs=tuple(read))
            raise
    return with_evidence(report, inputs=tuple(read))


def invariance(
    model: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    to: str | Sequence[str] | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    exact: bool = False,
) -> Report:
    """Say where a sample's results come to depend on its batch, its padding or the cache.

    `to` is "batch", "padding", "cache" or a list of them; by default, all that apply. The model
    runs as the other model of `compare` does. With `exact`, other bits are `diverged` too, and
    the report lists the operations that make them.
    """
    call = Call.of(inputs, kwargs)
    with progress.shown_on_terminal(), protected.inputs() as read:
        report = varying.invariance(model, call, to, backend, options, exact)
    return with_evidence(report, inputs=tuple(read))


def load(
    model: Any,
    inputs: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Program:
    """Compile `model` for the example `inputs`, in such a way that its steps can be observed."""
    program = open_program(model, Call.of(inputs, kwargs), backend, options)
    if caveat := caveat_on(program, unless_identical=True):
        warnings.warn(caveat, stacklevel=2)
    return program


def open_program(
    model: Any, call: Call, backend: str | None, options: Mapping[str, Any] | None
) -> Program:
    with progress.shown_on_terminal():
        model = choice.loaded(model)
        call = choice.completed(model, call)
        subject = choice.open_subject(model, call, backend, options, backward=False)
        progress.announce(f"compiling and running with {subject.name}")
        return Program(subject)
