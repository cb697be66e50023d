"""Sending what `torch.compile` captures to a back end of ours, beside the user's compiled code."""

from __future__ import annotations

import collections
import contextlib
import copy
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch._dynamo import convert_frame, eval_frame, pgo

from tensortap._compilers.dynamo.regions import Region
from tensortap._torch import compat

Backend: TypeAlias = Callable[..., Any]

_NO_LIMIT = 1 << 30

# Gets a compiled function's frame callback and the frame that is about to call the function.
# Returns the callback to use.
Router: TypeAlias = Callable[[Any, FrameType], Any]

_current: ContextVar[Router | None] = ContextVar("router", default=None)
_by_default: list[Router] = []  # for the threads that have none of their own


def _routing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Dynamo asks `_callback_from_stance` at each call of a compiled function. So do we."""

    def callback_from_stance(callback: Any) -> Any:
        router = _current.get() or next(iter(_by_default), None)
        stance = eval_frame._stance
        if not (router and callback) or stance.stance == "force_eager":
            return original(callback)
        if stance.backend is not None:
            return router(original(callback), sys._getframe(1))
        routed = router(callback, sys._getframe(1))
        # Compiling our copy of a function is not a recompile of the user's.
        is_copy = isinstance(routed, _Redirected) and not routed.takes_over
        is_ours = is_copy and stance.stance == "fail_on_recompile"
        return routed if is_ours else original(routed)

    return callback_from_stance


_hook = compat.Shared(
    lambda stack: stack.enter_context(compat.patched(eval_frame, "_callback_from_stance", _routing))
)


class Learned:
    """What Dynamo learns from our compiles, kept from making the user's next one dynamic."""

    def __init__(self, shapes: Any) -> None:
        self._shapes = copy.deepcopy(shapes)
        self._counts: collections.Counter[Any] = collections.Counter()

    @property
    def compiles(self) -> int:
        return self._counts.total()

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        # Past its total limit Dynamo runs a function in eager, and we would check nothing.
        unlimited = torch._dynamo.config.patch(accumulated_recompile_limit=_NO_LIMIT)
        with convert_frame.compile_lock, unlimited:
            theirs = pgo._CODE_STATE, convert_frame.FRAME_COMPILE_COUNTER
            pgo._CODE_STATE, convert_frame.FRAME_COMPILE_COUNTER = self._shapes, self._counts
            try:
                yield
            finally:
                self._shapes = pgo._CODE_STATE
                pgo._CODE_STATE, convert_frame.FRAME_COMPILE_COUNTER = theirs


class _Redirected(convert_frame.CatchErrorsWrapper):  # type: ignore[misc]
    """A compiled function's frame callback, with another back end."""

    def __init__(
        self, callback: Any, backend: Backend, region: Any, learned: Learned | None
    ) -> None:
        convert = callback._torchdynamo_orig_backend._clone_with_backend(backend)
        super().__init__(convert, callback.hooks)
        self.region, self.takes_over = region, False
        self._learned = learned

    def __call__(self, frame: Any, entries: Any, state: Any) -> Any:
        with self._learned.swapped_in() if self._learned else contextlib.nullcontext():
            return self.region.compile(super().__call__, frame, entries, state)


class Redirect:
    """A switch that, while active, gives each compiled function the back end that `choose` picks.

    `choose` gets the function's own back end, and returns None to leave it alone. Our code lives
    in cache regions of its own, so it neither evicts the user's nor counts against its limit.
    Functions that get the same back end share their code, as they do without us.
    With `learned`, the shapes of our calls are not held against the user's either. One that
    `takes_over` makes all of a program's compiles, so a stance that forbids them applies to it.
    """

    def __init__(
        self,
        choose: Callable[[Backend], Backend | None],
        learned: Learned | None = None,
        takes_over: bool = False,
    ) -> None:
        self._takes_over = takes_over
        compat.require("dynamo")
        self._choose = choose
        self._callbacks: weakref.WeakKeyDictionary[Any, _Redirected | None] = (
            weakref.WeakKeyDictionary()
        )
        self._regions: dict[tuple[int, int], tuple[Backend, Any]] = {}
        self._learned = learned

    def callback_for(self, callback: Any, _caller: FrameType | None = None) -> Any:
        if not isinstance(callback, convert_frame.CatchErrorsWrapper):
            return callback
        if callback not in self._callbacks:
            self._callbacks[callback] = self._redirected(callback)
        ours = self._callbacks[callback]
        if ours is None:
            return callback
        ours.region.enter()
        return ours

    def _redirected(self, callback: Any) -> _Redirected | None:
        backend = self._choose(eval_frame.innermost_backend(callback))
        if backend is None:
            return None
        _, region = self._regions.setdefault((id(backend), Region.of_user()), (backend, Region()))
        ours = _Redirected(callback, backend, region, self._learned)
        ours.takes_over = self._takes_over
        return ours

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Redirect the calls that this thread makes."""
        with _hook, _set(self.callback_for):
            yield

    def close(self) -> None:
        """Drop our compiled code."""
        self._callbacks.clear()
        with convert_frame.compile_lock:
            while self._regions:
                self._regions.popitem()[1][1].close()


@contextlib.contextmanager
def routed_by_default(router: Router) -> Iterator[None]:
    """Show `router` the calls of all threads, except where a `Redirect` is active."""
    compat.require("dynamo")
    with _hook:
        _by_default.append(router)
        try:
            yield
        finally:
            _by_default.remove(router)


@contextlib.contextmanager
def _set(router: Router) -> Iterator[None]:
    token = _current.set(router)
    try:
        yield
    finally:
        _current.reset(token)


def suspended() -> contextlib.AbstractContextManager[None]:
    """Let compiled functions be, as those that a user's callback calls."""
    return _set(lambda callback, _: callback)


def is_active() -> bool:
    """Whether the code that runs in this thread is ours, and not the program's."""
    return _current.get() is not None


def is_inductor(backend: Backend) -> bool:
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def keywords_of(model: Any) -> dict[str, Any]:
    """The keywords with which a model was given to `torch.compile`, if it was."""
    context = vars(model).get("dynamo_ctx") if isinstance(model, torch.nn.Module) else None
    function = getattr(model, "_compiled_call_impl", model)
    if context is None and hasattr(function, "_torchdynamo_wrapper_id"):
        context = _closure(function).get("self")
    return keywords_in(context)


def backend_in(context: Any) -> Any:
    """The back end in the object that Dynamo keeps with a compiled function."""
    callback = getattr(context, "callback", None)
    return eval_frame.innermost_backend(callback) if callback else None


def keywords_in(context: Any) -> dict[str, Any]:
    backend = backend_in(context)
    if not is_inductor(backend):
        return {}
    options = dict(backend.config)
    if guard_filter := context.callback.hooks.guard_filter_fn:
        options["guard_filter_fn"] = guard_filter
    keywords = {"options": options, "fullgraph": getattr(context, "fullgraph", False)}
    dynamic = {} if backend.dynamic is None else {"dynamic": backend.dynamic}
    return {key: value for key, value in keywords.items() if value} | dynamic


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}
