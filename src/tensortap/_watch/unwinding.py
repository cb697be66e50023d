"""Following an exception up a thread's stack, so that the script can neither catch nor drop it."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable, Collection
from types import CodeType, FrameType
from typing import Any, NoReturn

from tensortap._core import lines

# What the interpreter runs between one handler and the next. None of it has an effect.
_IN_PASSING = {
    *("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE", "CLEANUP_THROW", "END_ASYNC_FOR"),
    *("COPY", "SWAP", "POP_TOP", "STORE_FAST", "CALL_INTRINSIC_1", "EXTENDED_ARG", "NOP"),
}


class Escort:
    """A tracer of this thread, from just before `kind` is raised through the frames of `stack`.

    `with` and `finally` blocks run. `give_up` is called in place of the body of an `except` of the
    script's, and in place of whatever comes after a block that has swallowed the exception.
    """

    def __init__(
        self,
        kind: type[BaseException],
        stack: Collection[FrameType],
        give_up: Callable[[], NoReturn],
    ) -> None:
        self._kind, self._stack, self._give_up = kind, set(stack), give_up
        self._is_leaving = False  # the latest handler got it, or an error that took its place
        for frame in stack:
            frame.f_trace, frame.f_trace_opcodes = self._step, True
        sys.settrace(self._enter)

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        """A context manager that is a generator gets the exception too."""
        if lines.is_plumbing(frame.f_code.co_filename) or not _catches(frame.f_code):
            return None
        frame.f_trace, frame.f_trace_opcodes = self._step, True
        return self._step

    def _step(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event not in ("line", "opcode"):
            return self._step
        code, is_on_stack = frame.f_code, frame in self._stack
        operation = dis.opname[code.co_code[frame.f_lasti]]
        if is_on_stack and operation == "PUSH_EXC_INFO":
            self._is_leaving = not self._is_being_handled()
        if is_on_stack and operation not in _IN_PASSING and not self._is_being_handled():
            self._give_up()
        is_ours = self._is_leaving if is_on_stack else isinstance(sys.exception(), self._kind)
        if is_ours and frame.f_lasti in _catches(code) and not lines.is_plumbing(code.co_filename):
            self._give_up()
        return self._step

    def _is_being_handled(self) -> bool:
        error = sys.exception()
        while error is not None and not isinstance(error, self._kind):
            error = error.__context__
        return error is not None


@functools.cache
def _catches(code: CodeType) -> set[int]:
    """The offsets at which an `except` clause, bare or matched, takes its exception."""
    offsets, previous, is_matching = set(), "", False
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        is_bare = (previous, name) == ("PUSH_EXC_INFO", "POP_TOP")
        if is_bare or (is_matching and name.startswith(("POP_TOP", "STORE_"))):
            offsets.add(instruction.offset)
            is_matching = False
        previous, is_matching = name, is_matching or name in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH")
    return offsets
