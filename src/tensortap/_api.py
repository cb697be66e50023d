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
    """Compile a model, compare it with its reference, and name the line where it goes wrong.

    Args:
        model: A PyTorch module or function, an ONNX, OpenVINO or Relax model, the path of
            one, or "hf:ORG/NAME". It is left as it was, and so are its inputs and the seeds.
        inputs: A tuple, a mapping by name, one array, or `Calls`.
        kwargs: Further inputs, by name.
        backend: "inductor", "fx", "aoti", "onnxruntime", "openvino" or "tvm". By default the
            first for PyTorch, and for any other model its own runtime.
        options: The back end's settings, such as the keywords of `torch.compile`.
        backward: Whether to check the gradients too.
        budget: The seconds that may go to narrowing a fault and finding a workaround.

    Returns:
        A `Report`, whose verdict is "match", "benign", "fault" or "inconclusive".

    Raises:
        CompileError: The reference runs, and the compiled model does not.
        Error: An argument is wrong, or the model does not run on these inputs.

    >>> report = tt.check(torch.nn.Linear(4, 2), torch.ones(3, 4), backend="fx")
    >>> report.verdict
    'match'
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
    """Name the line where one model computes something else than another, or loses precision.

    Args:
        reference: The model that counts as right: any that `check` takes.
        other: Its export, port or lower-precision copy, or an AOTInductor package.
        inputs: As for `check`. They are matched by name, or else in order.
        kwargs: Further inputs, by name.
        backend: What runs `other`: by default eager PyTorch, or a file's own runtime.
        options: That back end's settings.
        max_error: The largest relative error to accept. For a lower-precision copy, the report
            then has the few places to keep in float.
        budget: The seconds that may go to ranking those places, and to that search.

    Returns:
        A `Report`. Its verdict is "diverged" where the models differ beyond rounding.

    Raises:
        CompileError: The back end cannot run `other`.
        Error: An argument is wrong, or the inputs do not fit both models.

    >>> report = tt.compare(lambda x: x.relu() + 1, lambda x: x.tanh() + 1, torch.randn(64))
    >>> report.verdict, report.culprit.ops
    ('diverged', ('tanh',))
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
    """Name the line where a sample comes to depend on its batch, its padding or the cache.

    Args:
        model: Any model that `check` takes. It runs as the other model of `compare` does.
        inputs: One batch, as for `check`. The other calls are made from it.
        kwargs: Further inputs, by name.
        to: "batch", "padding", "cache" or a list of them. By default, all that apply.
        backend: What runs the model: by default eager PyTorch, or a file's own runtime.
        options: That back end's settings.
        exact: Whether other bits count too. The report then lists the operations that make them.

    Returns:
        A `Report`. If its verdict is "diverged", `culprit.kind` is the variation at fault.

    Raises:
        Error: An argument is wrong, or the model does not run on these inputs.

    >>> report = tt.invariance(lambda x: x / x.max(), torch.rand(4, 16))
    >>> report.verdict, report.culprit.kind
    ('diverged', 'batch')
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
    """Compile a model in such a way that its steps can be observed.

    The arguments are those of `check`, and `inputs` is the example to compile for.

    Returns:
        A `Program`, whose kernels are those of a plain compile.

    Raises:
        Error: An argument is wrong, or the model does not compile.

    >>> def model(x):
    ...     doubled = x * 2
    ...     return doubled.sum()
    >>> program = tt.load(model, torch.ones(2), backend="fx")
    >>> program.get_output("doubled")
    tensor([2., 2.])
    """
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
