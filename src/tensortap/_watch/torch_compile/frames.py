"""What Dynamo's frame holds when it is about to call a compiled function."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch

from tensortap._compilers.dynamo import redirect
from tensortap._core import lines
from tensortap._torch import compat

_VARIABLES = {"self", "fn", "args", "kwargs", "cleanups"}
_WHOLE_CALL = ("__call__", "_call_impl", "_wrapped_call_impl")


def variables_of(caller: FrameType) -> dict[str, Any] | None:
    """None if it is another frame of Dynamo's. `self` is its context, with the back end."""
    if caller.f_code.co_name != "compile_wrapper":
        return None
    if not _VARIABLES.issubset((*caller.f_code.co_varnames, *caller.f_code.co_freevars)):
        raise compat.unsupported(
            "it calls a compiled function in a way that tensortap cannot follow"
        )
    return caller.f_locals


def is_the_programs(variables: Mapping[str, Any]) -> bool:
    """Not an export, nor PyTorch's own use of Dynamo."""
    context, backend = variables["self"], redirect.backend_in(variables["self"])
    if backend is None or torch.compiler.is_exporting() or getattr(context, "export", False):
        return False
    if isinstance(model := model_of(variables["fn"]), torch.fx.GraphModule):
        return not torch._C._current_autograd_node() and not _is_compiled_autograds(model)
    code = getattr(model, "__code__", None)
    return redirect.is_inductor(backend) or not (code and _is_internal(model, code.co_filename))


def _is_compiled_autograds(module: torch.fx.GraphModule) -> bool:
    return type(module).__name__.startswith("CompiledAutograd")


def _is_internal(function: Any, file: str) -> bool:
    """A decorator of PyTorch's, such as `no_grad`, keeps the module of the program's function."""
    module = str(function.__module__)
    is_torchs = module.startswith("torch.") and not module.startswith("torch.optim")
    return is_torchs and lines.is_plumbing(file)


def model_of(function: Any) -> Any:
    """What the program gave to `torch.compile`."""
    wrappers = torch._dynamo.external_utils.__file__
    while inspect.isfunction(function) and function.__code__.co_filename == wrappers:
        inner = inspect.getclosurevars(function).nonlocals.get("fn")
        if inner is None:
            break
        function = inner
    owner = getattr(function, "__self__", None)
    is_whole = isinstance(owner, torch.nn.Module) and function.__name__ in _WHOLE_CALL
    return owner if is_whole else function


def identify(function: Any) -> tuple[Any, str]:
    """The module or the code that was compiled, which outlives any one `torch.compile` of it."""
    while not (isinstance(function, torch.nn.Module) or hasattr(function, "__self__")):
        if not hasattr(function, "__wrapped__"):
            name = getattr(function, "__name__", type(function).__name__)
            return getattr(function, "__code__", type(function)), name
        function = function.__wrapped__
    owner = getattr(function, "__self__", function)
    if not isinstance(owner, torch.nn.Module):
        return getattr(function, "__code__", function), function.__name__
    method = "" if owner is function else function.__name__
    is_whole = method in ("", "forward", *_WHOLE_CALL)
    return owner, type(owner).__name__ if is_whole else f"{type(owner).__name__}.{method}"
