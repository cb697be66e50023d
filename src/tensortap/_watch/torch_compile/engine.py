"""Following the backward passes that a program starts, from outside autograd's engine."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tensortap._compilers.dynamo import redirect
from tensortap._models.pytorch.originals import Edge, unobserved
from tensortap._torch import compat
from tensortap._watch.torch_compile import boundary


@contextlib.contextmanager
def followed(after: Callable[[], None]) -> Iterator[None]:
    """Tell the boundaries what each pass asks for and how it fails, and then call `after`."""
    ended = torch.compiler.disable(functools.partial(_ended, after))

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            _starting(*args, **kwargs)
            try:
                found = original(*args, **kwargs)
            except BaseException as error:
                ended(error)
                raise
            ended(None)
            return found

        compat.never_compile(run_backward, callees=False)  # a compiled function may call it
        return run_backward

    with compat.patched(torch.autograd, "_engine_run_backward", wrap):
        yield


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _starting(
    roots: Sequence[Any], _given: Any, _keeps: bool, _creates: bool, inputs: Any, *_: Any, **__: Any
) -> None:
    for each in () if redirect.is_active() else list(boundary.live):
        each.announce(functools.partial(_edges, roots), _edges(inputs))


def _ended(after: Callable[[], None], error: BaseException | None) -> None:
    if error and not redirect.is_active():
        for each in list(boundary.live):
            each.abandon(error)
    if error is None or isinstance(error, Exception):
        after()


def _edges(given: Sequence[Any]) -> list[Edge]:
    with unobserved():
        return [(x.grad_fn if torch.is_tensor(x) else x.node, x.output_nr) for x in given]
