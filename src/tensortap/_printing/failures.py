"""Let the output that precedes an error be seen.

Dynamo meets a shape error, or a `raise`, while tracing, before any print has run. If output has
been traced by then, the graph ends there instead: it runs, and Python raises the real error.
"""

from typing import Any

from tensortap._printing.frames import can_catch
from tensortap._printing.session import TracingAttempt
from tensortap._torch import compat

_OPERATOR_ERRORS = (compat.TorchRuntimeError, compat.FakeTensorError)


def is_raised_by_program(error: BaseException) -> bool:
    """Whether tracing stopped because the traced code itself raised an exception."""
    cause = error.__cause__ or error.__context__
    return isinstance(cause, compat.ObservedException) and not isinstance(cause, _OPERATOR_ERRORS)


def allow_break_before(error: Exception, session: TracingAttempt) -> None:
    """Trace again with graph breaks allowed, if `error` would hide output."""
    plan = session.plan
    operator_failed = isinstance(error, _OPERATOR_ERRORS)
    falls_back = session.has_fallback and (operator_failed or session.root.one_graph)
    if not session.printed or plan.ends_in_error or falls_back:
        return
    if operator_failed or is_raised_by_program(error):
        plan.ends_in_error = True
        session.restart("output precedes an error")


def allow_breaks(session: TracingAttempt) -> None:
    session.root.one_graph = False
    # Dynamo notes where it could end a graph only once that graph holds two operators.
    session.root.is_non_empty_graph = lambda: session.printed


def break_graph_at(error: Exception, tx: Any, session: TracingAttempt) -> None:
    """On that second trace, turn the error into a graph break."""
    if not session.plan.ends_in_error or can_catch(tx):
        return
    if isinstance(error, _OPERATOR_ERRORS) or (
        tx is session.root and isinstance(error, compat.ObservedException)
    ):
        session.decline(f"this line raises an error ({error})", "Correct the error.")
