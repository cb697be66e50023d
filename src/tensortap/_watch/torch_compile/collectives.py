"""Keeping a second run of a model from communicating, which the other ranks do not expect."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._models.pytorch import objects

NOT_TWICE = "communicates with other ranks, which must not be done twice"


class Met(BaseException):
    """A collective was about to start. Not an Exception, so that no model can catch it."""


def _has_ranks() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def is_distributed(model: Any) -> bool:
    """Whether it has parts that keep track of their collectives, and must not even be started."""
    reachable = objects.reachable([("", model)]) if _has_ranks() else ()
    homes = (base.__module__ for _, part in reachable for base in type(part).__mro__)
    return any(home.startswith(("torch.distributed", "torch.nn.parallel.dist")) for home in homes)


class _Refusing(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_sharded = any(kind.__module__.startswith("torch.distributed") for kind in types)
        if is_sharded or "c10d" in getattr(op, "namespace", ""):
            raise Met
        return op(*args, **(kwargs or {}))


def refused() -> contextlib.AbstractContextManager[Any]:
    """Raise `Met` in place of a collective."""
    return _Refusing() if _has_ranks() else contextlib.nullcontext()
