"""The modes under which a run reads the program's tensors, and changes only copies of them."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tensortap._core.precision import ReducedPrecision
from tensortap._effects.guard import Effect
from tensortap._models.pytorch import flags, gradients, objects, traits
from tensortap._models.pytorch.apart import Apart
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.originals import (
    Originals,
    ProgramTensor,
    is_dense,
    memory_of,
    on_memory,
    unobserved,
)
from tensortap._models.pytorch.precise import written_arguments

# Through these, memory is read or written without an operator.
_EXPOSING = {"__array__", "__dlpack__", "data_ptr", "numpy", "storage", "tolist", "untyped_storage"}
_STATISTICS = ("running_mean", "running_var")  # batch norms write to them, whatever their schema
_SEQUENCES = (tuple, list, torch.fx.immutable_collections.immutable_list)


def _mapped(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Quicker than a pytree, and blind to the containers of other libraries."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if type(value) in _SEQUENCES or type(value).__module__ == "torch.return_types":
        items = [_mapped(function, item) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    return value


class CopyOnWrite(Apart):
    """The mode that sends each write to the program's memory to a copy, and later reads too."""

    def __init__(self, originals: Originals, start: RandomState, trains: bool) -> None:
        super().__init__(start)
        self.dtypes: set[torch.dtype] = set()
        self.declared: set[ReducedPrecision | None] = set()
        # All of the program's memory that compiled code can reach. It allocates out of sight.
        self.given: set[StorageWeakRef] | None = None
        self._originals, self._trains = originals, trains
        self._copies: dict[StorageWeakRef, torch.UntypedStorage] = {}
        self._made: set[StorageWeakRef] = set()
        for memory, (_, saved) in originals.saved.items():
            self._add_copy(memory, saved)

    def _add_copy(self, memory: StorageWeakRef, source: torch.UntypedStorage) -> None:
        self._copies[memory] = copy = source.clone()
        self._made.add(StorageWeakRef(copy))

    def is_made(self, tensor: torch.Tensor) -> bool:
        """Whether its memory is this run's own. Of a sparse tensor, that is not known."""
        parts = [part for _, part in objects.parts_of("", tensor)]
        return all(is_dense(part) and memory_of(part) in self._made for part in parts)

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor with the numbers that it has for this run."""
        copy = self._copies.get(memory_of(tensor)) if self._copies and is_dense(tensor) else None
        return tensor if copy is None else on_memory(tensor, copy)

    def make_private(self, tensor: torch.Tensor, is_written: bool) -> None:
        if not is_dense(tensor):
            if is_written:
                raise Effect("changes a sparse or nested tensor in place")
            return
        memory, originals = memory_of(tensor), self._originals
        if memory in self._made or (self.given is not None and memory not in self.given):
            return
        if is_written and memory not in originals.saved:
            if originals.is_past:
                raise Effect("does not always write to the same tensors")
            if not self._trains and self._holds_weight(memory):
                raise Effect("updates weights")
            originals.saved[memory] = tensor.untyped_storage(), tensor.untyped_storage().clone()
        if memory not in self._copies:
            self._add_copy(memory, tensor.untyped_storage())

    def _holds_weight(self, memory: StorageWeakRef) -> bool:
        return any(x.is_weight and memory in x.memories() for x in self._originals.all)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            is_operator = isinstance(op, torch._ops.OpOverload)
            if op is torch.ops.aten.lift_fresh.default and args[0].untyped_storage().resizable():
                self._made.add(memory_of(args[0]))  # unless it is NumPy's, it has just been made
            if is_operator and (op.is_view or torch.Tag.inplace_view in op.tags):
                return op(*args, **kwargs)
            if any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
                raise Effect("draws from a generator of its own")
            for tensor in self._written(op, args, kwargs):
                self.make_private(tensor, is_written=True)
            given: dict[int, torch.Tensor] = {}
            read: set[StorageWeakRef] = set()  # an operator may return a view without saying so

            def current(tensor: torch.Tensor) -> torch.Tensor:
                given[id(now := self.current(tensor))] = tensor
                read.update([memory_of(now)] if is_dense(now) else [])
                return now

            def note(tensor: torch.Tensor) -> torch.Tensor:
                self.dtypes.add(tensor.dtype)
                if is_dense(tensor) and memory_of(tensor) not in read:
                    self._made.add(memory_of(tensor))
                return given.get(id(tensor), tensor)

            args, kwargs = _mapped(current, (args, kwargs))
            self.declared.add(flags.allowed_for(op.__name__.partition(".")[0], args))
            result = super().run(op, args, kwargs)
            return _mapped(note, result)

    def _written(self, op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if not isinstance(op, torch._ops.OpOverload):  # its body runs out of sight
            tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor))
            return [x for x in tensors if is_dense(x) and not self._holds_weight(memory_of(x))]
        written = written_arguments(op, args, kwargs)
        if "_norm" in op.__name__ and "backward" not in op.__name__:
            given = dict(zip((x.name for x in op._schema.arguments), args, strict=False))
            if given.get("training", given.get("use_input_stats", True)):
                written += [given[name] for name in _STATISTICS if given.get(name) is not None]
        return written


class Aliases(TorchFunctionMode):  # type: ignore[misc]
    """The mode that gives each function an alias for a tensor of the program's.

    The alias has its own shape, version, hooks and history, so the tensor keeps those.
    """

    def __init__(self, originals: Originals, memory: CopyOnWrite, trains: bool) -> None:
        super().__init__()
        self.of: dict[ProgramTensor, torch.Tensor] = {}
        self.leaves: dict[ProgramTensor, torch.Tensor] = {}  # behind those that need a gradient
        self.has_fresh_memory = self.has_hooks = False
        self._originals, self._memory, self._trains = originals, memory, trains
        self._own: dict[int, weakref.ref[torch.Tensor]] = {}

    def alias(self, value: ProgramTensor | torch.Tensor) -> torch.Tensor:
        with unobserved():
            if isinstance(value, torch.Tensor):
                is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)
                is_own = id(value) in self._own and self._own[id(value)]() is value
                if is_own or is_wrapped or self._memory.is_made(value):
                    return value
                value = self._originals.of(value)
            if value not in self.of:
                self.of[value] = self._note(self._new_alias(value))
            return self.of[value]

    def _new_alias(self, original: ProgramTensor) -> torch.Tensor:
        with (
            torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack(),
            torch.inference_mode(original.data.is_inference()),
            torch.enable_grad(),
        ):
            twin = self._memory.current(original.data).data
            if original.needs_gradient:
                self.leaves[original] = twin.requires_grad_()
                twin = gradients.WithHistory.apply(twin) if original.edge else twin
            if original.tangent is not None:
                twin = forward_ad.make_dual(twin, original.tangent.clone())
            if type(twin) is not original.kind and is_dense(twin):
                twin.__class__ = original.kind
        vars(twin).update({**original.attributes, **vars(twin)})
        return twin

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self._own[id(tensor)] = weakref.ref(tensor)
        return tensor

    def _exposed(self, tensor: torch.Tensor) -> torch.Tensor:
        with unobserved():
            self._memory.make_private(tensor, is_written=False)
            now = self._memory.current(tensor)
            return now if now is tensor else now.requires_grad_(tensor.requires_grad)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_pass = name == "backward" or (func is torch.autograd.grad and not _is_in_transform())
        if is_pass and not self._trains:
            raise Effect("runs a backward pass")  # it could reach the program's own gradients
        if getattr(func, "__self__", None) is torch.Tensor.grad and name == "__get__":
            return func(*args)  # the program's own, for which there will be an alias in turn
        self.has_fresh_memory |= traits.is_allocating(name)
        self.has_hooks |= name == "register_hook"
        args, kwargs = _mapped(self.alias, (args, kwargs or {}))
        if name in _EXPOSING:
            args = (self._exposed(args[0]), *args[1:])
        result = func(*args, **kwargs)
        _mapped(self._note, result)
        return result


def _is_in_transform() -> bool:
    return torch._C._functorch.maybe_current_level() is not None
