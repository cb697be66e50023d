"""Trace calls to `logging`.

A guard watches whether the level is enabled, so a disabled call leaves nothing in the graph.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

from tensortap._printing import structure
from tensortap._printing.capture import Capture
from tensortap._printing.leaves import ObjectLeaf, guarded_constant
from tensortap._printing.output import check_not_redirected, emit_call, none, result_is_dropped
from tensortap._printing.recipe import Application, Literal, Recipe
from tensortap._printing.session import session_of
from tensortap._printing.survey import survey
from tensortap._torch import compat

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "exception": logging.ERROR,
    "critical": logging.CRITICAL,
    "fatal": logging.CRITICAL,
    "log": None,
}
_QUESTIONS = ("isEnabledFor", "getEffectiveLevel", "hasHandlers", "getChild")


def is_logging_method(owner: Any, name: str) -> bool:
    if not issubclass(type(owner), logging.Logger | logging.LoggerAdapter):
        return False
    if name in _LEVELS:
        return True
    if name in _QUESTIONS:
        return _is_standard(owner, name)
    # Libraries add methods such as `warning_once`. Dynamo can trace into those of an adapter.
    is_added = callable(getattr(type(owner), name, None)) and not _is_standard(owner, name)
    return is_added and isinstance(owner, logging.Logger)


def _is_standard(owner: Any, name: str) -> bool:
    return getattr(getattr(owner, name, None), "__module__", None) == "logging"


def trace_method(tx: Any, variable: Any, name: str, args: list[Any], kwargs: Any) -> Any:
    owner = structure.known_object(variable)
    if variable.source is None or is_ignored(getattr(owner, name)):
        return None
    logger = _guard_logger(owner, variable.source)
    if name in _QUESTIONS:
        return _ask(getattr(logger, name), tx, args, kwargs)
    if name not in _LEVELS and not result_is_dropped(tx):
        return None
    is_standard = all(_is_standard(owner, each) for each in (name, "log", "isEnabledFor"))
    if is_standard and _is_disabled(tx, logger.isEnabledFor, name, args):
        return none()
    if not survey(tx, owner).current:
        return None
    capture = Capture(tx)
    lent = capture.leaf(ObjectLeaf(variable.source, owner))
    return _log(capture, Application(getattr, (lent, Literal(name))), name, args, kwargs)


def _trace_function(name: str, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if _is_disabled(tx, _root_would_act, name, args):
        return none()
    return _log(Capture(tx), Literal(getattr(logging, name)), name, args, kwargs)


def _root_would_act(level: int) -> bool:
    # Without handlers, even a disabled call runs basicConfig().
    return logging.root.isEnabledFor(level) or not logging.root.handlers


def _guard_logger(owner: Any, source: Any) -> Any:
    """The logger under any adapters. The graph holds for that logger only."""
    while isinstance(owner, logging.LoggerAdapter):
        compat.install_guard(source.make_guard(compat.Guard.TYPE_MATCH))
        owner, source = owner.logger, compat.AttrSource(source, "logger")
    compat.install_guard(source.make_guard(compat.Guard.ID_MATCH))
    return owner


def _ask(function: Any, tx: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    keywords = {name: guarded_constant(each) for name, each in kwargs.items()}
    question = functools.partial(function, *map(guarded_constant, args), **keywords)
    return session_of(tx).ask_every_call(question)


def _is_disabled(tx: Any, is_enabled: Any, name: str, args: list[Any]) -> bool:
    level = _LEVELS[name]
    levels = args[:1] if level is None else [compat.ConstantVariable.create(level)]
    if not levels or not issubclass(levels[0].python_type(), int):
        return False
    return not _ask(is_enabled, tx, levels, {}).as_python_constant()


def _log(capture: Capture, function: Recipe, name: str, args: list[Any], kwargs: Any) -> Any:
    tx = capture.tx

    def asks_for(option: str, default: bool) -> bool:
        return not kwargs[option].is_constant_match(None, False) if option in kwargs else default

    is_handling = len(tx.exn_vt_stack) > 0
    if asks_for("stack_info", False) or (is_handling and asks_for("exc_info", name == "exception")):
        session_of(tx).decline(
            "this record shows a traceback, and compiled code has none",
            "Log the exception's text instead.",
        )
    check_not_redirected(tx)
    emit_call(capture, function, args, kwargs)
    return none()


def is_ignored(function: Any) -> bool:
    """Whether the user has told Dynamo to drop calls to this function."""
    candidates = (function, getattr(function, "__func__", function))
    return any(each in candidates for each in compat.dynamo_config.ignore_logging_functions)


HANDLERS: dict[Any, Callable[..., Any]] = {
    logging.getLogger: functools.partial(_ask, logging.getLogger),
    **{
        getattr(logging, name): functools.partial(_trace_function, name)
        for name in _LEVELS
        if hasattr(logging, name)
    },
}
