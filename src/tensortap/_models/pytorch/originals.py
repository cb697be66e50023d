"""The program's own tensors that a call uses, as they were before the call."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

from tensortap._models.pytorch import objects

Edge: TypeAlias = tuple[Any, int]  # a node of autograd, and which of its tensors


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """No mode and no subclass of the program's sees what the block does with tensors."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its numbers are in a storage of its own."""
    is_whole = not (tensor.is_nested or tensor.is_mkldnn or objects.is_wrapper(tensor))
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return bool(tensor.layout == torch.strided and is_whole and not is_wrapped)


def memory_of(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def on_memory(tensor: torch.Tensor, storage: torch.UntypedStorage) -> torch.Tensor:
    """A plain tensor that lies in another storage as this one does in its own."""
    fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return fresh.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


class ProgramTensor:
    """One tensor of the program's. This holds its memory, but nothing that it is a part of."""

    def __init__(self, tensor: torch.Tensor, name: str) -> None:
        self.name, self.tensor = name, weakref.ref(tensor)
        self.kind: Any = torch.Tensor if type(tensor) is torch.nn.Parameter else type(tensor)
        self.is_weight = isinstance(tensor, torch.nn.Parameter)
        self.attributes = dict(vars(tensor))
        with unobserved():
            self.needs_gradient: bool = tensor.requires_grad
            self.edge: Edge | None = tensor.grad_fn and (tensor.grad_fn, tensor.output_nr)
            self.base = None if tensor._base is None else id(tensor._base)
            self.data = tensor.data  # whose shape and version stay as they are
            self.tangent = forward_ad.unpack_dual(tensor).tangent
            self._counting = None if tensor.is_inference() else tensor.detach()
        self.settle()

    def settle(self) -> None:
        self._version = None if self._counting is None else self._counting._version

    @property
    def has_changed(self) -> bool:
        """Whether it was written to since `settle`."""
        return self._counting is not None and self._counting._version != self._version

    def memories(self) -> set[StorageWeakRef]:
        return {memory_of(x) for _, x in objects.parts_of("", self.data) if is_dense(x)}


class Originals:
    """All that the runs of one call have met. `names` has the names of some, by their ids."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self.all: list[ProgramTensor] = []
        # For each storage that the call writes to, that and a copy from before the call.
        self.saved: dict[StorageWeakRef, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self.is_past = False  # the real call has begun, so it is too late to save anything
        self._names = names
        self._by_id: dict[int, ProgramTensor] = {}

    def of(self, tensor: torch.Tensor) -> ProgramTensor:
        if (found := self._by_id.get(id(tensor))) is None or found.tensor() is not tensor:
            name = self._names.get(id(tensor), f"tensor {len(self.all)} that it uses")
            found = self._by_id[id(tensor)] = ProgramTensor(tensor, name)
            self.all.append(found)
        return found

    def settle(self) -> None:
        """The real call has ended."""
        for original in self.all:
            original.settle()

    def written(self) -> list[ProgramTensor]:
        return [x for x in self.all if self.saved and not x.memories().isdisjoint(self.saved)]

    def overwritten(self) -> list[ProgramTensor]:
        """Those that the program has changed since the call, and of which there is no copy."""
        return [x for x in self.all if x.has_changed and x.memories().isdisjoint(self.saved)]

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Give the program's tensors their numbers from before the call, for the block only."""
        with contextlib.ExitStack() as stack:
            for real, copy in self.saved.values():
                if real.nbytes() == copy.nbytes():
                    stack.callback(real.copy_, real.clone())
                    real.copy_(copy)
            yield
