"""Checking each call of a compiled function in a running program, just before it is made."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import torch

from tensortap._compilers.dynamo import redirect
from tensortap._compilers.dynamo.subject import DynamoSubject
from tensortap._core import lines, progress, registry
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, first_line
from tensortap._core.subject import Call
from tensortap._diagnose.checker import Checker
from tensortap._models.pytorch.model import TorchModel, one_at_a_time
from tensortap._report import about
from tensortap._torch import compat
from tensortap._watch.torch_compile import collectives
from tensortap._watch.torch_compile.attach import variables_of

_WHOLE_CALL = ("__call__", "_call_impl", "_wrapped_call_impl")


class LiveCheck:
    """The calls of all threads of this process, as they come to one `Checker`.

    `between_calls` runs before and after each is judged, and may end the program by raising.
    """

    def __init__(self, checker: Checker, between_calls: Callable[[], None]) -> None:
        self._checker, self._between_calls = checker, between_calls
        self._process = os.getpid()
        self._subjects: dict[tuple[Any, ...], DynamoSubject] = {}

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        compat.require("checking scripts")
        # Donating is decided at the first backward pass, which is ours and keeps its graph.
        keeping = torch._functorch.config.patch(donated_buffer=False)
        try:
            with keeping, redirect.routed_by_default(self._route):
                yield
        finally:
            while self._subjects:
                self._subjects.popitem()[1].close()

    def _route(self, callback: Any, caller: types.FrameType) -> Any:
        variables = variables_of(caller) if os.getpid() == self._process else None
        if variables is None or not _is_the_programs(variables["fn"], variables["self"]):
            return callback
        # The compiled functions that this one calls are a part of it.
        cleanups, inside = variables["cleanups"], contextlib.ExitStack()
        inside.enter_context(redirect.suspended())
        cleanups.append(inside.close)
        try:
            with one_at_a_time:
                self._between_calls()
                if reason := self._check(caller, variables):
                    cleanups.append(functools.partial(self._leave_out, reason))
                self._between_calls()
        except BaseException:
            for cleanup in cleanups:  # Dynamo runs them only once it has called the function
                cleanup()
            raise
        return callback

    def _leave_out(self, reason: str) -> None:
        """A call that raises, as it does in eager, has no results to be left unchecked."""
        trace = sys.exc_info()[2]
        if not (trace and trace.tb_frame is sys._getframe(1)):
            self._checker.leave_out(reason)

    def _check(self, caller: types.FrameType, variables: dict[str, Any]) -> str | None:
        """Returns the reason, if the call cannot be judged."""
        function, context = _model_of(variables["fn"]), variables["self"]
        name = _name_of(function)
        if self._checker.has_culprit:
            return None
        if torch._C._functorch.maybe_current_level() is not None:
            return f"{name} is called inside a transform of torch.func"
        if collectives.is_distributed(function):
            return f"{name} {collectives.NOT_TWICE}"
        is_routine = self._checker.seen > 0
        if self._checker.seen.bit_count() <= 1:
            progress.announce(f"judging call {self._checker.seen}, of {name}")
        try:
            with _quiet(), _apart_from_checkpoints(), progress.hidden(is_routine):
                call = Call(variables["args"], variables["kwargs"])
                model = TorchModel(function, call, torch.is_grad_enabled(), True, "script")
                subject = self._subject_for(model, context)
                subject.follow(model, _function_of(caller))
                compiler = about.compiler(_backend_name(context), subject.keywords)
                self._checker.about = {"Model": name, **compiler}
                self._judge(subject, name)
                subject.note_compiles()
        except collectives.Met:
            return f"{name} {collectives.NOT_TWICE}"
        except Error as error:
            return f"{name} could not be judged ({first_line(error).rstrip('.')})"
        return None

    def _judge(self, subject: DynamoSubject, name: str) -> None:
        with collectives.refused():
            subject.model.surveyed  # noqa: B018 (the first run of the model)
        try:
            self._checker.judge(subject, name)
        except Crash as crash:  # of the reference
            if crash.phase != "backward" or not subject.model.backward:
                raise
            subject.model.without_backward(
                f"Not compared: the gradients of {name}, since a backward pass from its outputs "
                f"fails in eager ({crash.reason})."
            )
            self._judge(subject, name)

    def _subject_for(self, model: TorchModel, context: Any) -> DynamoSubject:
        """One for all functions that share their compiled code, like the layers of one class."""
        backend, keywords = redirect.backend_in(context), redirect.keywords_in(context)
        function = getattr(model.function, "__func__", model.function)
        label = _backend_name(context)
        key = getattr(function, "__code__", type(function)), label, repr(keywords)
        if key not in self._subjects:
            is_inductor = redirect.is_inductor(backend)
            factory = registry.load(registry.COMPILERS["inductor" if is_inductor else "fx"].factory)
            self._subjects[key] = subject = factory(model, model.call, keywords, model.backward)
            if not is_inductor:
                subject.note(
                    f"The back end {label!r} is not Inductor. Its results were compared, but the "
                    "steps are those of the captured graph, not its own."
                )
        return self._subjects[key]


def _backend_name(context: Any) -> str:
    backend = redirect.backend_in(context)
    return str(getattr(backend, "compiler_name", type(backend).__name__))


def _is_the_programs(function: Any, context: Any) -> bool:
    """Not a checkpoint's second run of a call, an export, or PyTorch's own use of Dynamo."""
    if torch._C._current_autograd_node() or torch.compiler.is_exporting():
        return False
    backend = redirect.backend_in(context)
    if backend is None or getattr(context, "export", False):
        return False
    code = getattr(_model_of(function), "__code__", None)
    return redirect.is_inductor(backend) or not (code and lines.is_plumbing(code.co_filename))


def _model_of(function: Any) -> Any:
    """What the program gave to `torch.compile`."""
    wrappers = torch._dynamo.external_utils.__file__
    while inspect.isfunction(function) and function.__code__.co_filename == wrappers:
        inner = inspect.getclosurevars(function).nonlocals.get("fn")
        if inner is None:
            break
        function = inner
    owner = getattr(function, "__self__", None)
    is_whole = isinstance(owner, torch.nn.Module) and function.__name__ in _WHOLE_CALL
    return owner if is_whole else function


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__)).rpartition(">.")[2]


def _function_of(frame: types.FrameType) -> Callable[..., Any]:
    """A function like the one that runs in a frame. The frame does not know its own."""
    cells = tuple(types.CellType(frame.f_locals[name]) for name in frame.f_code.co_freevars)
    return types.FunctionType(frame.f_code, frame.f_globals, closure=cells)


def _apart_from_checkpoints() -> Any:
    """The hooks of a checkpoint around the call must not count the tensors that our runs save."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x)


class _Muted:
    """A stream that drops what the thread which made it writes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._thread else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """What the model prints, logs or warns of must come out once, from the real call."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout)))
        stack.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr)))
        yield
