"""Hooking the followers of eager code into PyTorch, for one thread and those that it starts."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import optimizer as optimizers
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._torch import compat
from tensortap._watch import backward_thread, returns
from tensortap._watch.eager.events import EventFollower
from tensortap._watch.eager.judging import JudgingFollower
from tensortap._watch.eager.nans import NanFollower
from tensortap._watch.eager.operators import operator_of
from tensortap._watch.eager.program import EagerProgram
from tensortap._watch.eager.recorder import OperationRecorder

if TYPE_CHECKING:
    from tensortap._watch.watch import Watch

_TRACING = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_FLAG = "set_is_in_mode_without_ignore_compile_internals"
_INTERNAL = ("tensortap.", "torch._", "torch.fx.")  # the modules of modes that are not the user's
_thread = threading.local()  # has the `program` that covers it


@contextlib.contextmanager
def attached(watch: Watch) -> Iterator[None]:
    compat.require("watching eager code")
    program, settings = EagerProgram(watch), watch.settings
    if settings.eager and watch.recorder:
        program.followers.append(recorder := OperationRecorder(program, watch.recorder))
        watch.observers.append(recorder.kernels)
    if settings.eager and (settings.callback or settings.on_event or settings.select):
        program.followers.append(EventFollower(program))
    if settings.eager and settings.check_every:
        program.followers.append(JudgingFollower(program, settings.check_every))
    if watch.ledger:
        program.followers.append(NanFollower(program, watch.ledger))
    watch.before_closing.append(program.close)
    with _patches, _covering(program):
        yield
    program.close()


class _Mode(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, program: EagerProgram) -> None:
        super().__init__()
        self._program = program

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Under any other mode, `torch.compile` compiles nothing."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch's way would import Dynamo before the program has set its options."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        program, kwargs = self._program, kwargs or {}
        is_traced = torch._C._len_torch_dispatch_stack() and any(
            map(torch._C._get_dispatch_mode, _TRACING)
        )
        if is_traced or not program.is_on or (operator := operator_of(op)) is None:
            return op(*args, **kwargs)
        if any(map(_dispatches, types)) and isinstance(op, torch._ops.OpOverload):
            return NotImplemented  # a subclass, like DTensor, comes back with its plain tensors
        program.watch.operations += 1
        return program.run(operator, args, kwargs)


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@contextlib.contextmanager
def _covering(program: EagerProgram) -> Iterator[None]:
    """Entering the mode would set flags for the whole process, which other threads must not see."""
    outer, _thread.program = getattr(_thread, "program", None), program
    torch._C._push_on_torch_dispatch_stack(mode := _Mode(program))
    try:
        yield
    finally:
        _thread.program, count = outer, torch._C._len_torch_dispatch_stack()
        if count and torch._C._get_dispatch_stack_at(count - 1) is mode:
            torch._C._pop_torch_dispatch_stack(None)


def _inheriting(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        if (program := getattr(_thread, "program", None)) and "run" not in vars(thread):
            vars(thread)["run"] = functools.partial(_run_covered, program, thread)
        start(thread)

    return start_thread


def _run_covered(program: EagerProgram, thread: threading.Thread) -> None:
    del vars(thread)["run"]
    with _covering(program):
        thread.run()


def _stepping(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if (program := getattr(_thread, "program", None)) and program.is_on:
        return program.stepping(optimizer, args, kwargs, sys._getframe(1))
    return None


def _stepped(optimizer: Any, *_: object) -> None:
    if (program := getattr(_thread, "program", None)) and program.is_on:
        program.stepped(optimizer, sys._getframe(1))


def _unless_internal(set_flag: Callable[[bool], None]) -> Callable[[bool], None]:
    """This flag of the process makes compiled code mind a mode, and so recompile under `_Mode`.

    The modes of a compile or of our references, which run in some other thread, must leave it.
    PyTorch's value is not used, since modes that overlap in two threads leave it set for good.
    """

    def set_from_stack(toggled: Any = None) -> None:
        modes = {*_python_dispatch._get_current_dispatch_mode_stack()} ^ {toggled}
        set_flag(any(_is_users(x) and not x.ignore_compile_internals() for x in modes - {None}))

    def set_for_mode(_: bool) -> None:  # called before the mode is pushed or popped
        if _is_users(mode := sys._getframe(1).f_locals.get("self")):
            set_from_stack(mode)

    set_from_stack()
    return set_for_mode


def _is_users(mode: object) -> bool:
    return not type(mode).__module__.startswith(_INTERNAL)


def _patch(stack: contextlib.ExitStack) -> None:
    for function in (_Mode.__torch_dispatch__, _stepping, _stepped):
        compat.never_compile(function)
    stack.enter_context(returns.in_use)
    stack.enter_context(backward_thread.kept)
    stack.enter_context(compat.patched(threading.Thread, "start", _inheriting))
    stack.enter_context(compat.patched(_python_dispatch, _FLAG, _unless_internal))
    stack.enter_context(optimizers.register_optimizer_step_pre_hook(_stepping))
    stack.enter_context(optimizers.register_optimizer_step_post_hook(_stepped))


_patches = compat.Shared(_patch)
