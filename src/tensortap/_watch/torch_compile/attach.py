"""Hooking a watch into the process, for one thread and those that it starts, or for all."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo import eval_frame

from tensortap._compilers.dynamo import redirect
from tensortap._torch import compat
from tensortap._watch import backward_thread, returns
from tensortap._watch.torch_compile import backends, engine, frames
from tensortap._watch.torch_compile.compiled_call import CompiledCall, running_call
from tensortap._watch.torch_compile.scope import Scope

if TYPE_CHECKING:
    from tensortap._watch.watch import Watch

_NESTED = "Another watch began inside this one, and took over the calls that were made in it."

_own: ContextVar[Scope | None] = ContextVar("scope", default=None)
_inherited: weakref.WeakKeyDictionary[threading.Thread, Scope] = weakref.WeakKeyDictionary()
_everywhere: list[Scope] = []


@contextlib.contextmanager
def attached(watch: Watch, everywhere: bool = False) -> Iterator[None]:
    compat.require("watching")
    scope, watch.is_own_code = Scope(watch), redirect.is_active
    if outer := _scope():
        outer.watch.warn(_NESTED)
    with _patches, contextlib.ExitStack() as stack:
        stack.callback(scope.close)
        if everywhere:
            _everywhere.insert(0, scope)
            stack.callback(_everywhere.remove, scope)
        else:
            stack.callback(_own.set, _own.get())
            _own.set(scope)
        yield


def _scope() -> Scope | None:
    scopes = (_own.get(), _inherited.get(threading.current_thread()), *_everywhere)
    # A forked child, like a data loader's worker, must not write to its parent's recording.
    ours = (x for x in scopes if x and (x.process == os.getpid() or x.watch.settings.is_check))
    return next((x for x in ours if x.watch.is_open), None)


@functools.cache
def _redirect(is_check: bool) -> redirect.Redirect:
    """One for the process, so that a second watch compiles nothing again."""
    return redirect.Redirect(backends.Backends(is_check).choose, takes_over=is_check)


def _route(callback: Any, caller: FrameType) -> Any:
    call = running_call.get()
    scope = call.scope if call else _scope()
    if scope is None or (variables := frames.variables_of(caller)) is None:
        return callback
    is_check = scope.watch.settings.is_check
    if is_check and not frames.is_the_programs(variables):
        return callback
    if call is None:
        try:
            call = _begin(scope, variables)
        except BaseException:
            for cleanup in variables["cleanups"]:  # Dynamo runs them only once it has called
                cleanup()
            raise
    twin = _redirect(is_check).callback_for(callback)
    if twin is callback:
        call.blind_spots[backends.why_unobserved(eval_frame.innermost_backend(callback))] = False
    return twin


def _begin(scope: Scope, variables: dict[str, Any]) -> CompiledCall:
    _between_calls(is_over=True)
    call, is_new = scope.begin(variables)
    running_call.set(call)
    # Dynamo runs these when the function is over, also for one that was compiled before us.
    variables["cleanups"].append(functools.partial(_leave, call if is_new else None))
    return call


def _leave(call: CompiledCall | None) -> None:
    running_call.set(None)
    if call is None:
        return
    caller, error = sys._getframe(1), sys.exception()
    if error and error.__traceback__ and error.__traceback__.tb_frame is caller:
        with redirect.suspended():
            call.raised(error)
        if isinstance(error, Exception):
            _between_calls(is_over=True)
        return
    variables = caller.f_locals
    finish = functools.partial(_finish, call, (variables["args"], variables["kwargs"]))
    if "result" in variables or not (call.watched.search or call.capture):  # which read the result
        finish(variables.get("result"))
    else:
        returns.pass_on(caller, finish)


def _finish(call: CompiledCall, arguments: Any, result: Any) -> None:
    with redirect.suspended():
        call.finish(result, arguments)
    _between_calls(is_over=not call.awaits_backward)


def _between_calls(is_over: bool) -> None:
    """Unless the program is inside a call or a backward pass, or the code that runs is ours."""
    is_inside = running_call.get() or torch._C._current_graph_task_id() >= 0
    if not (is_inside or redirect.is_active()) and (scope := _scope()):
        with redirect.suspended():
            scope.watch.between_calls(is_over)


def _inheriting(start: Callable[[threading.Thread], None]) -> Callable[[threading.Thread], None]:
    @functools.wraps(start)
    def start_thread(thread: threading.Thread) -> None:
        if scope := _scope():
            _inherited[thread] = scope
        start(thread)

    return start_thread


def _noting_scale(method: Callable[..., Any]) -> Any:
    """From a gradient scaler's `scale` until its `update`, gradients may overflow."""

    @functools.wraps(method)
    def noting(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(scaler, *args, **kwargs)
        if (scope := _scope()) and scaler.is_enabled():
            if method.__name__ == "scale":
                scope.watch.scales[threading.get_ident()] = scaler.get_scale()
            else:
                scope.watch.scales.pop(threading.get_ident(), None)
        return result

    return torch.compiler.disable(noting)


def _patch(stack: contextlib.ExitStack) -> None:
    stack.enter_context(returns.in_use)
    stack.enter_context(backward_thread.kept)
    stack.enter_context(redirect.routed_by_default(_route))
    stack.enter_context(engine.followed(functools.partial(_between_calls, is_over=True)))
    stack.enter_context(compat.patched(threading.Thread, "start", _inheriting))
    for scaler in (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()):
        for name in {"scale", "update"} & vars(scaler).keys():
            stack.enter_context(compat.patched(scaler, name, _noting_scale))


_patches = compat.Shared(_patch)
