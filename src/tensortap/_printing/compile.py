"""`tensortap.compile`."""

import functools
import inspect
from typing import Any

import torch

from tensortap._core.errors import Error
from tensortap._printing.backend import Backend, compiler_for
from tensortap._printing.fallback import Fallback
from tensortap._torch import compat


def compile(model: Any = None, *, fallback: bool = False, **keywords: Any) -> Any:
    """`torch.compile`, with `print`, `logging`, `warnings.warn` and `breakpoint` kept in the graph.

    They happen at run time, on every call, with the text and in the order of eager PyTorch.

    Args:
        model: A module or a function. Without one, the result is a decorator.
        fallback: Whether a model that fails to compile runs in eager, after one warning.
        **keywords: Those of `torch.compile`, whose errors it also has.

    Returns:
        The compiled model.

    >>> @tt.compile(fullgraph=True, backend="eager")
    ... def halve(x):
    ...     print(f"largest: {x.max():.2f}")
    ...     return x / 2
    >>> halve(torch.ones(2))
    largest: 1.00
    tensor([0.5000, 0.5000])
    """
    if model is None:
        return functools.partial(compile, fallback=fallback, **keywords)
    if not callable(model):
        raise Error(
            f"tensortap.compile needs a function or a module, but got {type(model).__name__}. "
            "Pass settings by keyword, as in tensortap.compile(model, backend='inductor')."
        )
    compiler = compiler_for(keywords)
    if compiler is not None:
        keywords["backend"] = Backend(compiler, Fallback() if fallback else None)
        _forget_earlier_skip(model)
    return torch.compile(model, **keywords)


def _forget_earlier_skip(model: Any) -> None:
    """A plain compile that gave up on this code, at a print in a loop say, marked it for all."""
    entry = getattr(model, "_orig_mod", model)
    entry = entry.forward if isinstance(entry, torch.nn.Module) else entry
    for function in (entry, inspect.unwrap(entry), type(entry).__call__):
        code = getattr(function, "__code__", None)
        if code is not None and code in compat.codes_seen:
            default = compat.FrameAction.DEFAULT
            compat.set_code_strategy(code, compat.FrameStrategy(default, default))
