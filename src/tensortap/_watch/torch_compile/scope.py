"""The calls that one watch covers."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tensortap._compilers.dynamo import redirect
from tensortap._core.subject import Call
from tensortap._report import about
from tensortap._watch.torch_compile import frames
from tensortap._watch.torch_compile.backends import name_of
from tensortap._watch.torch_compile.capture import CaptureCheck, CompiledFunction
from tensortap._watch.torch_compile.compiled_call import CompiledCall
from tensortap._watch.watch import rank_and_ranks

if TYPE_CHECKING:
    from tensortap._watch.judging import Judging
    from tensortap._watch.watch import Watch

_MOST_CAPTURES = 64


class Scope:
    """The calls of the threads that one watch covers."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.process = os.getpid()
        self._lock = threading.Lock()
        self._latest = WeakIdKeyDictionary()  # by module or code, then by name: the last call
        self._functions: dict[object, CompiledFunction] = {}
        # Of the last call of each function. Each holds its arguments until its backward pass.
        self._captures: dict[object, CaptureCheck] = {}

    def begin(self, variables: Mapping[str, Any]) -> tuple[CompiledCall, bool]:
        """A call of a compiled function, and whether it is a new one."""
        owner, name = frames.identify(variables["fn"])
        with self._lock:
            latest: dict[str, CompiledCall] = self._latest.setdefault(owner, {})
            earlier = latest.get(name)
            # A checkpoint runs a function again during the backward pass of the same iteration.
            if earlier and earlier.is_recomputable() and torch._C._current_autograd_node():
                return earlier, False
            iteration = earlier.watched.moment.iteration + 1 if earlier else 0
            watched = self.watch.begin(name, iteration, *rank_and_ranks())
            call = latest[name] = CompiledCall(self, watched, owner)
        if judging := watched.judging:
            if reason := _obstacle():
                judging.leave_out(f"{name} {reason}")
                call.is_judged = False
            elif self.watch.settings.is_check:
                with judging.guarded():
                    self._check_capture(call, judging, variables, (id(owner), name))
        return call, True

    def _check_capture(
        self, call: CompiledCall, judging: Judging, variables: Mapping[str, Any], owner: object
    ) -> None:
        context, function = variables["self"], frames.model_of(variables["fn"])
        backend, keywords = redirect.backend_in(context), redirect.keywords_in(context)
        judging.about = about.compiler(name_of(backend), keywords)
        call.is_captured_whole = getattr(context, "fullgraph", False)
        shared = getattr(function, "__func__", function)
        key = getattr(shared, "__code__", type(shared)), name_of(backend), repr(keywords)
        if key not in self._functions:
            self._functions[key] = CompiledFunction(redirect.is_inductor(backend), keywords)
        with self._lock:
            self._captures.pop(owner, None)
        arguments = Call(variables["args"], dict(variables["kwargs"]))
        check = CaptureCheck(call, judging, self._functions[key], function, arguments)
        call.capture = weakref.ref(check)
        with self._lock:
            self._captures[owner] = check
            if len(self._captures) > _MOST_CAPTURES:
                del self._captures[next(iter(self._captures))]
        call.follow(check)

    def close(self) -> None:
        self._captures.clear()
        self._functions.clear()


def _obstacle() -> str | None:
    """Why nothing may run beside the call that starts now."""
    if torch._C._functorch.maybe_current_level() is not None:
        return "is called inside a transform of torch.func"
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return "is called while a CUDA graph is recorded"
    return None
