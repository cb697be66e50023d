"""Turning the failure of a model or of its compiler into a short message."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from tensortap._core import lines
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, first_line, is_out_of_memory, reworded
from tensortap._core.records import Line, Stage
from tensortap._core.text import printable
from tensortap._models.pytorch import origins

_MOST_CAUSES = 12


def explained(doing: str, stage: Stage | None = None) -> contextlib.AbstractContextManager[None]:
    """Raise `Error` for whatever goes wrong while `doing`, as in "fails in eager PyTorch"."""
    return reworded(lambda error: describe(error, doing, stage))


@contextlib.contextmanager
def copying() -> Iterator[None]:
    """A block of ours in which only a lack of memory is not a bug."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not is_out_of_memory(error):
            raise
        raise Error(
            f"There is not enough memory for the copies that a check needs: {first_line(error)}\n"
            "Give smaller inputs, or free some memory."
        ) from error


def is_compile_failure(error: BaseException) -> bool:
    import torch._dynamo.exc

    # Dynamo lets its own failed assertions through as they are, with the traced line added.
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) or (
        isinstance(error, AssertionError) and "\nfrom user code:" in str(error)
    )


def describe(error: Exception, doing: str, stage: Stage | None = None) -> Error:
    """A `Crash`, unless the machine is the cause."""
    causes = _causes(error)
    if own := next((cause for cause in causes if isinstance(cause, Error)), None):
        return own
    if any(type(cause).__name__ == "InvalidCxxCompiler" for cause in causes):
        return Error(
            "Inductor found no working C++ compiler. Install one (such as g++), or name it in "
            "the CXX environment variable."
        )
    if is_compile_failure(error):
        doing = f"fails to compile with torch {torch.__version__}"
    reason = first_line(getattr(error, "inner_exception", error))
    line = _traced_line(causes) or lines.raised_at(error) or _line_of_node(causes)
    is_short = any(map(is_out_of_memory, causes))
    what = "There is not enough memory for the model" if is_short else f"The model {doing}"
    message = f"{what}{f', at {line}' if line else ''}: {reason}"
    if line and lines.source_text(line):
        message += f"\n    {line.line} |  {printable(lines.source_text(line))}"
    if is_short:
        return Error(f"{message}\nGive smaller inputs, or free some memory.")
    return Crash(message, reason, line=line, stage=stage)


def _causes(error: BaseException) -> list[BaseException]:
    """The error, and then those behind it."""
    found = [error]
    for each in found:
        inner = getattr(each, "inner_exception", None), each.__cause__, each.__context__
        new = (x for x in dict.fromkeys(inner) if x is not None and x not in found)
        found += list(new)[: _MOST_CAUSES - len(found)]
    return found


def _line_of_node(causes: list[BaseException]) -> Line | None:
    """That of the node which a compiler was at: the argument of a function that raised."""
    for cause in reversed(causes):
        for frame, _ in reversed(list(traceback.walk_tb(cause.__traceback__))):
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount]
            given: list[Any] = list(map(frame.f_locals.get, names))
            nodes = (x for x in given if type(x) is torch.fx.Node)
            stacks = (origins.lines_of(x) for x in nodes if x.op.startswith("call"))
            if own := [x for stack in stacks for x in stack if not lines.is_plumbing(x.file)]:
                return own[0]
    return None


def _traced_line(causes: list[BaseException]) -> Line | None:
    """The line that the compiler was at, which no real traceback passes through."""
    for cause in causes:
        frames = getattr(cause, "real_stack", None) or ()
        traced = lines.from_stack(Line(f.filename, f.lineno or 0) for f in reversed(frames))
        quoted = lines.parse_stack(str(cause)) if is_compile_failure(causes[0]) else ()
        if own := [line for line in (*traced, *quoted) if not lines.is_plumbing(line.file)]:
            return own[0]
    return None
