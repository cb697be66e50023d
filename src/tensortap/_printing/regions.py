"""What output means inside the operators that Dynamo traces as subgraphs."""

from typing import Any

import torch

from tensortap._printing import frames
from tensortap._printing.session import session_of

# Their bodies are inlined into the forward or backward graph, and run with gradients off.
_AUTOGRAD = ("register_hook", "autograd.Function")
_BRANCH, _LOOP = "torch.cond", "torch.while_loop"
_CHECKPOINT = "torch.utils.checkpoint.checkpoint"


def _names(tracer: Any) -> list[str]:
    """The operators whose subgraphs enclose this tracer, innermost first."""
    names = []
    while tracer.parent is not None:
        names.append(str(tracer.description or tracer.source_target))
        tracer = tracer.parent
    return names


def enclosing(tx: Any) -> str:
    """The operators around the current instruction, in words. Empty if there are none."""
    return " in ".join(dict.fromkeys(_names(tx.output.current_tracer)))


def in_control_flow(tx: Any) -> bool:
    return any(name in (_BRANCH, _LOOP) for name in _names(tx.output.current_tracer))


def check_output_allowed(tx: Any) -> None:
    """Decline where the compiled program would not run a print as often as eager does."""
    names = _names(tx.output.current_tracer)
    decline = session_of(tx).decline
    if _is_in_rewritten_hook(tx):
        decline(
            "before torch 2.13 the compiler reorders the gradient hooks of an intermediate value",
            "Register the hook outside the compiled function.",
        )
    flow = [name for name in names if name in (_BRANCH, _LOOP)]
    for position, name in enumerate(names):
        if name == _CHECKPOINT:
            if torch.is_grad_enabled():
                decline(
                    "eager repeats part of a checkpointed function's output in the backward pass",
                    "Print outside the checkpointed function.",
                )
        elif name not in (*_AUTOGRAD, _BRANCH, _LOOP):
            decline(f"output cannot be ordered inside {name}", f"Print outside {name}.")
        elif name in _AUTOGRAD and {_BRANCH, _LOOP} & set(names[position:]):
            decline(f"output cannot be ordered in {name} inside {flow[0]}", "Print outside it.")
    if _LOOP in flow[1:]:
        decline(f"output cannot be ordered in {flow[0]} inside {_LOOP}", "Print outside it.")


def _is_in_rewritten_hook(tx: Any) -> bool:
    codes = (frame.f_code for frame in frames.innermost_first(tx))
    return any(code.co_qualname == "_ApplyBackwardHook.backward" for code in codes)


def is_computed_without_grad(variable: Any) -> bool:
    """Whether this is a gradient, say. Dynamo stands in a forward tensor, with its history."""
    return any(name in _AUTOGRAD for name in _names(variable.as_proxy().tracer))
