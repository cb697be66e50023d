"""`fallback=True`: run in eager when compiling fails.

This acts where Dynamo is about to compile a frame. Nothing of that frame has run yet, so no effect
happens twice; and no code of the user's runs there, so no exception of theirs is caught.
"""

import dataclasses
import os
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tensortap._printing import failures
from tensortap._torch import compat


@dataclasses.dataclass(eq=False)
class Fallback:
    """Whether one compiled model has given up on compiling."""

    given_up: bool = False
    calls_that_raised: int = 0

    def compile_frame(self, compile_it: Callable[[], Any], frame: Any) -> Any:
        if self.given_up:
            return _run_in_eager()
        try:
            return compile_it()
        except Exception as error:
            if failures.is_raised_by_program(error):
                # Eager will raise it too, and the next call may well be a good one.
                self.calls_that_raised += 1
                if self.calls_that_raised <= compat.dynamo_config.recompile_limit:
                    return _run_in_eager()
            self.given_up = True
            _warn(error, frame.f_code)
            return _run_in_eager()


def _run_in_eager() -> Any:
    compat.count_frame_as_compiled()
    skip = compat.FrameAction.SKIP
    # Marking the code object would switch off every other compile of the same function.
    return compat.FrameResult(compat.FrameStrategy(skip, skip), apply_to_code=False)


def _warn(error: Exception, code: Any) -> None:
    file, line = _users_line(error, code)
    cause = getattr(error, "inner_exception", error)
    paragraphs = str(cause).strip().split("\n\n")
    lines = [text.strip() for text in paragraphs[0].splitlines() if "Hint:" not in text]
    warnings.warn_explicit(
        f"tensortap: compiling failed at {file}:{line}, so the model runs in eager from now on. "
        f"Compile without fallback=True for the full error. "
        f"Cause: {type(cause).__name__}: {' '.join(lines[:4])}",
        UserWarning,
        file,
        line,
    )


def _users_line(error: Exception, code: Any) -> tuple[str, int]:
    stack: list[traceback.FrameSummary] = getattr(error, "real_stack", None) or []
    library = os.path.dirname(torch.__file__) + os.sep
    for frame in reversed(stack):
        if frame.lineno and not frame.filename.startswith(library):
            return frame.filename, frame.lineno
    return code.co_filename, code.co_firstlineno
