"""Keeping each backward pass in the thread that starts it, while a watch is open.

On an accelerator, autograd would run it in a thread of the device. That has neither the watch's
context nor the program's stack, and would take the waiting thread for one that can interfere.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tensortap._torch import compat


def _in_this_thread(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)

    compat.never_compile(run_backward, callees=False)
    return run_backward


kept = compat.Shared(
    lambda stack: stack.enter_context(
        compat.patched(torch.autograd, "_engine_run_backward", _in_this_thread)
    )
)
