"""The two places where we join Dynamo. Both do nothing unless the backend is ours."""

import contextlib
import dis
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from tensortap._printing import branches, breakpoints, calls, failures, instructions
from tensortap._printing.deferred import retract_bets_in
from tensortap._printing.fallback import Fallback
from tensortap._printing.session import TracingAttempt, session_of
from tensortap._torch import compat

_CONTROL_FLOW = (
    *(compat.RestartAnalysis, compat.SkipFrame),
    *(compat.ReturnValueOp, compat.YieldValueOp, compat.ObservedStopIteration),
)

_HANDLERS = {
    **instructions.FORMATTERS,
    **instructions.OPERATIONS,
    **dict.fromkeys(branches.JUMPS, branches.trace_jump),
}
_MOST_OPERANDS = 3


def install(is_ours: Callable[[Any], bool], fallback_of: Callable[[Any], Fallback | None]) -> None:
    """Both arguments look at a backend, inside whatever Dynamo has wrapped it in."""
    run, convert = compat.Tracer.run, compat.FrameCallback.__call__

    @functools.wraps(run)
    def run_tracer(tx: Any) -> Any:
        backend = tx.output.compiler_fn
        # After a graph break at a logging call, Dynamo compiles the frames of `logging` itself.
        if tx.parent is None and is_ours(backend) and tx.f_globals is not vars(logging):
            return _run_root(tx, run, has_fallback=fallback_of(backend) is not None)
        if hasattr(tx.output, "tensortap_session"):
            session_of(tx).frames_inlined += 1
            with _joined(tx):
                return run(tx)
        return run(tx)

    @functools.wraps(convert)
    def convert_frame(callback: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(callback):
            return convert(callback, frame, *args, **kwargs)

        def compile_it() -> Any:
            with breakpoints.refusals():
                return convert(callback, frame, *args, **kwargs)

        fallback = fallback_of(callback)
        return compile_it() if fallback is None else fallback.compile_frame(compile_it, frame)

    compat.Tracer.run = run_tracer
    compat.FrameCallback.__call__ = convert_frame


def _run_root(tx: Any, run: Callable[[Any], Any], has_fallback: bool) -> Any:
    session = tx.output.tensortap_session = TracingAttempt(tx, has_fallback)
    if session.plan.ends_in_error:
        failures.allow_breaks(session)
    try:
        with _joined(tx):
            return run(tx)
    except Exception as error:
        failures.allow_break_before(error, session)
        raise
    finally:
        del tx.output.tensortap_session  # it holds the frame's values, and `output` may live on


@contextlib.contextmanager
def _joined(tx: Any) -> Iterator[None]:
    """Override three attributes of this one tracer. Its class stays as it is."""
    overrides = {
        "dispatch_table": _dispatch_table(tx.__class__),
        "call_function": functools.partial(_call_function, tx),
        "_load_attr": functools.partial(_load_attribute, tx),
    }
    vars(tx).update(overrides)
    try:
        yield
    finally:
        for name in overrides:
            del vars(tx)[name]


@functools.cache
def _dispatch_table(tracer_class: Any) -> list[Any]:
    return [
        native and functools.partial(_trace_instruction, native, _HANDLERS.get(dis.opname[opcode]))
        for opcode, native in enumerate(tracer_class.dispatch_table)
    ]


def _trace_instruction(native: Any, ours: Any, tx: Any, inst: Any) -> None:
    with _Watch(tx, tx.stack[-_MOST_OPERANDS:]):
        if ours is not None and ours(tx, inst):
            return
        native(tx, inst)
        if inst.opname in instructions.FORMATTERS:
            calls.checked_text(tx, tx.stack[-1])


def _call_function(tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
    with _Watch(tx, (callee, args, kwargs)):
        result = calls.trace_call(tx, callee, args, kwargs)
        if result is not None:
            tx.push(result)
            return
        type(tx).call_function(tx, callee, args, kwargs)
        if not tx.output.should_exit:
            calls.after_call(tx, callee, tx.stack[-1])


def _load_attribute(tx: Any, name: str) -> None:
    if method := calls.load_method(tx.stack[-1], name):
        tx.stack[-1] = method
    else:
        type(tx)._load_attr(tx, name)


class _Watch:
    """Steps in when Dynamo fails at one instruction or call, if we are the reason or the cure."""

    def __init__(self, tx: Any, operands: Any) -> None:
        self.tx, self.operands, self.session = tx, operands, session_of(tx)
        self.frames_inlined = self.session.frames_inlined

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, Exception) or isinstance(error, _CONTROL_FLOW):
            return
        session = self.session
        # An inlined function has watched its own instructions, and `raise` is meant to fail.
        failed_here = session.frames_inlined == self.frames_inlined
        if (
            session.has_deferred
            and failed_here
            and "RAISE" not in self.tx.current_instruction.opname
        ):
            retract_bets_in(self.tx, self.operands)
        failures.break_graph_at(error, self.tx, session)
