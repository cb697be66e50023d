"""What else may run while this thread does: signal handlers, finalizers and other threads."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# Threads from these packages look at nothing of the program's.
_SERVICES = {
    "execnet",
    "multiprocessing",
    "pytest",
    "tensorboard",
    "tensortap",
    "torch",
    "tqdm",
    "wandb",
}
_SIGNALS = sorted(signal.valid_signals())


@contextlib.contextmanager
def signals_deferred(ctrl_c: bool = False) -> Iterator[None]:
    """Run the program's signal handlers after the block. With `ctrl_c`, Python's own one too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    with contextlib.ExitStack() as later, contextlib.ExitStack() as handlers:

        def defer(handler: Callable[..., object]) -> Callable[[int, FrameType | None], object]:
            return lambda *arguments: later.callback(handler, *arguments)

        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and (ctrl_c or handler is not signal.default_int_handler):
                handlers.callback(signal.signal, number, signal.signal(number, defer(handler)))
        yield


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """The garbage collector would run the finalizers of any object at any moment."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def return_free_memory() -> None:
    """glibc keeps what small tensors have freed, and large ones then come on top of that."""
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def is_alone() -> bool:
    """Whether no other thread could see a change that this one makes and takes back."""
    others = (x for x in threading.enumerate() if x is not threading.current_thread())
    return all(_is_service(thread) or _awaits_work(thread) for thread in others)


def is_undisturbed() -> bool:
    """Whether nothing but this thread's own code can change an object: no signal handler either."""
    handlers = map(signal.getsignal, _SIGNALS)
    return is_alone() and not any(
        callable(x) and x is not signal.default_int_handler for x in handlers
    )


def _is_service(thread: threading.Thread) -> bool:
    if thread is threading.main_thread():
        return False
    work = getattr(thread, "_target", None) or getattr(thread, "function", None) or thread.run
    home = str(getattr(work, "__module__", ""))
    if home == "threading":  # a thread that native code started, and that is known by name only
        return isinstance(thread, threading._DummyThread)
    return re.split("[._]", home)[0] in _SERVICES and home != "multiprocessing.pool"


def _awaits_work(thread: threading.Thread) -> bool:
    """Whether it is an idle worker of a pool, which only another thread could set going."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or frame.f_globals.get("__name__") != "concurrent.futures.thread":
        return False
    variables = frame.f_locals
    return (
        "work_item" not in variables
        and "work_queue" in variables
        and variables["work_queue"].empty()
    )
