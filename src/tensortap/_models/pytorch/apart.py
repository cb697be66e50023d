"""Running operators a second time, apart from the program: without its generator or any effect."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._core.errors import Error
from tensortap._effects import places, process
from tensortap._effects.guard import Effect, Guard
from tensortap._effects.natives import NativeCall
from tensortap._models.pytorch import traits
from tensortap._models.pytorch.generators import OwnGenerator, RandomState

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
COMMUNICATES = "communicates with other ranks"
# These keep track of their collectives, and must not even be started.
_DISTRIBUTED = (
    *(f"torch.distributed.{x}" for x in ("_composable", "algorithms", "fsdp", "pipelining")),
    *("torch.distributed.rpc", "torch.distributed.tensor", "torch.nn.parallel"),
)


class TorchGuard(Guard):
    """A guard that leaves tensors to the modes that it runs under."""

    trusted = (*Guard.trusted, "torch._", "torch.fx", "torch.overrides", "torch.utils._", "triton")

    def __init__(self) -> None:
        super().__init__(may_write=process.is_alone())

    def is_own(self, value: Any) -> bool:
        # The counter only numbers the autograd functions, which `torch.masked` defines as it runs.
        function = torch.autograd.function
        is_counter = value is getattr(function, "AUTOGRAD_FUNCTION_COUNTER", self)
        return super().is_own(value) or isinstance(value, function.FunctionCtx) or is_counter

    def entering(self, frame: FrameType, is_followed: bool) -> None:
        if is_followed and str(frame.f_globals.get("__name__")).startswith(_DISTRIBUTED):
            self.refuse(COMMUNICATES)
        super().entering(frame, is_followed)

    def assigning(self, owner: Any, name: str) -> None:
        if not (isinstance(owner, torch.Tensor) and hasattr(torch._C.TensorBase, name)):
            super().assigning(owner, name)


class _OperatorGuard(TorchGuard):
    """A custom operator has declared what its kernels write to, whatever library they are in."""

    def allows(self, native: NativeCall) -> bool:
        return super().allows(native) or native.package not in sys.stdlib_module_names


@contextlib.contextmanager
def effects_as_errors() -> Iterator[None]:
    try:
        yield
    except Effect as effect:
        raise Error(f"it {effect}") from None


class Apart(TorchDispatchMode):  # type: ignore[misc]
    """The mode that draws from a generator of its own, from `start`, and guards custom operators.

    An operator with effects raises `Effect`, unless it only prints: then it is dropped.
    """

    supports_higher_order_operators = True

    def __init__(self, start: RandomState | None = None) -> None:
        super().__init__()
        self.generator = OwnGenerator(start)
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is captured while it is on, so that need not cost each operator

    def __enter__(self) -> Any:
        self._blocks.append(self.generator.in_use())
        self._blocks[-1].__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._blocks.pop().__exit__(None, None, None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, subclasses = kwargs or {}, [kind for kind in types if kind is not torch.Tensor]
        is_sharded = any(kind.__module__.startswith("torch.distributed") for kind in subclasses)
        if is_sharded or traits.is_collective(op):
            raise Effect(COMMUNICATES)
        if subclasses:
            return NotImplemented  # it goes on with its inner tensors
        if _is_composite(op):  # which arrives whole in inference mode
            TorchDispatchMode.__enter__(self)
            try:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        return self.run(op, args, kwargs)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.__name__ in ("print", "_print.default") or op.namespace == "tensortap":
            return None
        if traits.has_effects(op) or op.__name__ == "with_effects":
            raise Effect(f"calls {op}, which has effects")
        if not traits.may_draw(op):
            return op(*args, **kwargs)
        if getattr(op, "namespace", None) in ("aten", "prims"):
            return self.generator.run(op, args, kwargs)
        guard = _OperatorGuard()
        try:
            return guard.call(self.generator.run, op, args, kwargs)
        finally:
            places.restore(guard.before)


@functools.cache
def _is_composite(op: Any) -> bool:
    is_kernel = isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())
    return is_kernel and bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE))
