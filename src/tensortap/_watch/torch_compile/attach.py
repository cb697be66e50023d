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
from tensortap._watch.torch_compile import backends, returns
from tensortap._watch.torch_compile.scope import CompiledCall, Scope, running_call

if TYPE_CHECKING:
    from tensortap._watch.watch import Watch

_CALLER_VARIABLES = {"self", "fn", "args", "kwargs", "cleanups"}
_NESTED = "Another watch began inside this one, and took over the calls that were made in it."

_own: ContextVar[Scope | None] = ContextVar("scope", default=None)
_inherited: weakref.WeakKeyDictionary[threading.Thread, Scope] = weakref.WeakKeyDictionary()
_everywhere: list[Scope] = []


@contextlib.contextmanager
def attached(watch: Watch, everywhere: bool = False) -> Iterator[None]:
    compat.require("watching")
    scope = Scope(watch)
    if outer := _scope():
        outer.watch.warn(_NESTED)
    with _patches, contextlib.ExitStack() as stack:
        if everywhere:
            _everywhere.append(scope)
            stack.callback(_everywhere.remove, scope)
        else:
            stack.callback(_own.set, _own.get())
            _own.set(scope)
        yield


def _scope() -> Scope | None:
    scopes = (_own.get(), _inherited.get(threading.current_thread()), *_everywhere)
    # A forked child, like a data loader's worker, must not write to its parent's recording.
    return next((x for x in scopes if x and x.watch.is_open and x.process == os.getpid()), None)


@functools.cache
def _redirect() -> redirect.Redirect:
    """One for the process, so that a second watch compiles nothing again."""
    return redirect.Redirect(backends.choose)


def variables_of(caller: FrameType) -> dict[str, Any] | None:
    """Those of Dynamo's frame that is about to call a compiled function, if this is one."""
    if caller.f_code.co_name != "compile_wrapper":
        return None
    if not _CALLER_VARIABLES.issubset((*caller.f_code.co_varnames, *caller.f_code.co_freevars)):
        raise compat.unsupported(
            "it calls a compiled function in a way that tensortap cannot follow"
        )
    return caller.f_locals


def _route(callback: Any, caller: FrameType) -> Any:
    call = running_call.get()
    scope = call.scope if call else _scope()
    if scope is None or (variables := variables_of(caller)) is None:
        return callback
    if call is None:
        call, is_new = scope.begin(variables["fn"])
        running_call.set(call)
        # Dynamo runs these when the function is over, also for one that was compiled before us.
        variables["cleanups"].append(functools.partial(_leave, call if is_new else None))
    twin = _redirect().callback_for(callback)
    if twin is callback:
        call.blind_spots[backends.why_unobserved(eval_frame.innermost_backend(callback))] = None
    return twin


def _leave(call: CompiledCall | None) -> None:
    running_call.set(None)
    if call is None:
        return
    caller, trace = sys._getframe(1), sys.exc_info()[2]
    if trace and trace.tb_frame is caller:  # the function has raised
        call.is_running = False
        call.publish()
        return
    variables = caller.f_locals
    finish = functools.partial(_finish, call, (variables["args"], variables["kwargs"]))
    if "result" in variables or call.watched.search is None:  # only a search reads the result
        finish(variables.get("result"))
    else:
        returns.pass_on(caller, finish)


def _finish(call: CompiledCall, arguments: Any, result: Any) -> None:
    with redirect.suspended():
        call.finish(result, arguments)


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
                scope.scales[threading.get_ident()] = scaler.get_scale()
            else:
                scope.scales.pop(threading.get_ident(), None)
        return result

    return torch.compiler.disable(noting)


def _patch(stack: contextlib.ExitStack) -> None:
    stack.callback(returns.close)
    stack.enter_context(redirect.routed_by_default(_route))
    stack.enter_context(compat.patched(threading.Thread, "start", _inheriting))
    for scaler in (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()):
        for name in {"scale", "update"} & vars(scaler).keys():
            stack.enter_context(compat.patched(scaler, name, _noting_scale))


_patches = compat.Shared(_patch)
