"""`cond`, `while_loop`, `scan`, `map` and a captured checkpoint, as plain Python.

PyTorch's own forms go through Dynamo even in eager, and without it they lose the gradients of what
they close over. These are independent of the compiler, and their bodies can be followed.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tensortap._models.pytorch.interpreter import interpret
from tensortap._torch import compat

Body = Callable[..., Any]


def _call(body: Body, *arguments: Any, **_: Any) -> Any:
    """A captured body is interpreted, so that each of its operators has its own lines."""
    is_graph = isinstance(body, torch.fx.GraphModule)
    return interpret(body.graph, arguments) if is_graph else body(*arguments)  # type: ignore[attr-defined]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return _call(if_true if predicate else if_false, *operands)


def _while_loop(test: Body, body: Body, start: Sequence[Any], rest: Sequence[Any], **_: Any) -> Any:
    carried = start
    while _call(test, *carried, *rest):
        carried = _call(body, *carried, *rest)
    # Its results never share memory with its inputs.
    return tuple(x.clone() if carried is start and torch.is_tensor(x) else x for x in carried)


def _scan(
    body: Body, start: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any], **_: Any
) -> Any:
    carried, rows = start, []
    for items in zip(*(x.unbind() for x in xs), strict=True):
        results = _call(body, *carried, *items, *additional_inputs)
        carried = results[: len(start)]
        rows.append(results[len(start) :])
    columns = zip(*rows, strict=True)
    return (*carried, *(None if x[0] is None else torch.stack(x) for x in columns))


def _map(body: Body, xs: Sequence[Any], rest: Sequence[Any], **_: Any) -> Any:
    return _scan(body, (), xs, rest)


_state = threading.local()


def _patch(stack: contextlib.ExitStack) -> None:
    in_python: dict[type, Body] = {compat.CondOp: _cond, compat.CheckpointOp: _call}
    in_python |= {compat.MapOp: _map, compat.ScanOp: _scan, compat.WhileLoopOp: _while_loop}
    for operator, plain in in_python.items():

        def wrap(original: Body, plain: Body = plain) -> Body:
            def call(op: Any, *args: Any, **kwargs: Any) -> Any:
                is_plain = getattr(_state, "is_plain", False)
                return plain(*args, **kwargs) if is_plain else original(op, *args, **kwargs)

            return call

        stack.enter_context(compat.patched(operator, "__call__", wrap))


_patches = compat.Shared(_patch)


@contextlib.contextmanager
def as_plain_python() -> Iterator[None]:
    """In this thread, for the length of the block."""
    before, _state.is_plain = getattr(_state, "is_plain", False), True
    try:
        with _patches:
            yield
    finally:
        _state.is_plain = before
