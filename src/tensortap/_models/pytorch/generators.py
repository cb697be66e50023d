"""PyTorch's default generators, and one that takes the place of the CPU's in a single thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch._dynamo import convert_frame
from torch.utils._python_dispatch import _disable_current_modes

from tensortap._core import devices
from tensortap._effects import process
from tensortap._effects.guard import Effect
from tensortap._models.pytorch import traits
from tensortap._torch import compat

_of_the_cpu: ContextVar[Any] = ContextVar("of_the_cpu", default=torch.default_generator)


class RandomState:
    """The state of the default generators at one moment."""

    def __init__(self) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self.cpu = _of_the_cpu.get().get_state()
            self._others = {
                (module, index): module.get_rng_state(index)
                for module in devices.in_use()
                for index in range(module.device_count())
            }
            states: dict[Any, Any] = {"cpu": self.cpu, **self._others}
            self._bytes = {key: state.numpy().tobytes() for key, state in states.items()}

    def __eq__(self, other: object) -> bool:
        """A device that was first used between the two has only one state, and does not count."""
        if not isinstance(other, RandomState):
            return False
        return all(other._bytes.get(key, state) == state for key, state in self._bytes.items())

    def __hash__(self) -> int:
        return hash(self._bytes["cpu"])

    def has_moved(self) -> bool:
        return self != RandomState()

    def restore(self) -> None:
        _of_the_cpu.get().set_state(self.cpu)
        for (module, index), state in self._others.items():
            module.set_rng_state(state, index)


def seed(number: int, with_numpy: bool = False) -> None:
    if _of_the_cpu.get() is torch.default_generator:
        torch.manual_seed(number)
        if with_numpy:
            np.random.seed(number)
    else:
        _of_the_cpu.get().manual_seed(number)
        for module in devices.in_use():
            getattr(module, "manual_seed_all", module.manual_seed)(number)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """A compile of ours. It ends by rewinding the generator, which other threads may have used."""
    thread = threading.get_ident()

    def wrap(original: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda state: None if threading.get_ident() == thread else original(state)

    with convert_frame.compile_lock, contextlib.ExitStack() as stack:
        if process.is_alone():
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        else:
            stack.enter_context(compat.patched(torch.random, "set_rng_state", wrap))
        yield


class OwnGenerator:
    """A run's own generator. To rewind the program's would repeat the draws of other threads."""

    def __init__(self, start: RandomState | None = None) -> None:
        self._start = self._state = start or RandomState()
        self._generator = torch.Generator()

    @property
    def has_drawn(self) -> bool:
        return self._state != self._start

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """`RandomState` is of this one in the block. A GPU's generator is lent, and put back."""
        token = _of_the_cpu.set(self._generator)
        outer = RandomState()
        try:
            self._state.restore()
            yield
        finally:
            self._state = RandomState()
            outer.restore()
            _of_the_cpu.reset(token)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that may draw."""
        first = next((x for x in (*args, kwargs.get("out")) if isinstance(x, torch.Tensor)), None)
        device = kwargs.get("device") or (first.device if first is not None else "cpu")
        is_given = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        if is_given or torch.device(device).type != "cpu" or "attention" in op.__name__:
            return op(*args, **kwargs)
        if overload := _with_generator(op):
            return overload(*args, **{**kwargs, "generator": self._generator})
        if traits.is_seeded(op) and not process.is_alone():
            raise Effect(f"calls {op}, which draws from a generator that other threads share")
        theirs = torch.default_generator.get_state()
        torch.default_generator.set_state(self._generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            self._generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(theirs)


@functools.cache
def _with_generator(op: Any) -> Any:
    """The overload that takes a generator and else the same arguments, if there is one."""
    if not isinstance(op, torch._ops.OpOverload):
        return None

    def parameters(overload: Any) -> set[tuple[str, str]]:
        return {(x.name, str(x.type)) for x in overload._schema.arguments}

    wanted = parameters(op) | {("generator", "Optional[Generator]")}
    overloads = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((overload for overload in overloads if parameters(overload) == wanted), None)
