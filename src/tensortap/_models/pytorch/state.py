"""Saving all that a run of a model may change, and putting it back."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._effects import places, process
from tensortap._models.pytorch import objects
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.object_snapshot import ObjectSnapshot
from tensortap._models.pytorch.originals import is_dense
from tensortap._models.pytorch.writes import Writes
from tensortap._torch.tensors import is_on_gpu


class SavedTensor:
    """A tensor as it is now, to tell whether it changes and to put it back."""

    def __init__(self, tensor: torch.Tensor, copied: bool) -> None:
        self.tensor = tensor
        self._memory = tensor.data
        # A GPU seldom has room for its weights twice.
        is_parked = copied and isinstance(tensor, torch.nn.Parameter) and is_on_gpu(tensor)
        self._checksum = arrays.checksum(self._memory) if is_parked else None
        self._copy = self._memory.to("cpu", copy=True) if is_parked else None
        if copied and not is_parked:
            self._copy = self._memory.clone()
        self._version = None if tensor.is_inference() else tensor._version
        self.grad = tensor.grad if tensor.is_leaf else None

    def has_changed(self) -> bool:
        if self._copy is None:
            return self._version is not None and self.tensor._version != self._version
        if self._checksum:
            return arrays.checksum(self.tensor.data) != self._checksum
        return not self.tensor.is_meta and not arrays.same_bits(self.tensor, self._copy)

    def restore(self) -> None:
        if self._copy is not None and self.has_changed():
            with torch.inference_mode(self.tensor.is_inference()):
                self._memory.copy_(self._copy)
                self.tensor.data = self._memory
        if self._copy is not None and self._version not in (None, self._version_now()):
            # Otherwise a backward pass that the caller has yet to run would refuse this tensor.
            torch._C._autograd._unsafe_set_version_counter([self.tensor], [self._version])
        if self.tensor.is_leaf and self.tensor.grad is not self.grad:
            self.tensor.grad = self.grad

    def _version_now(self) -> int | None:
        return None if self._version is None else int(self.tensor._version)


class Snapshot:
    """The contents of some `parts`, which must be intact, and the random states.

    Tensors whose ids are in `constant` are not copied. `writes` has what a run is known to write
    to. Where another thread or a signal handler may write meanwhile, no other object is put back.
    """

    def __init__(
        self,
        parts: Sequence[ObjectSnapshot],
        constant: Collection[int] = (),
        writes: Writes | None = None,
    ) -> None:
        self._parts, self._writes = parts, writes
        self._saved: dict[int, SavedTensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._arrays: list[tuple[str, Array, Array]] = []
        self._written = places.state_of(writes.before if writes else ())
        self._puts_all_back = writes is None or process.is_undisturbed()
        self._random = RandomState()
        self._of_numpy: list[Callable[[], object]] = [
            partial(np.random.set_state, np.random.get_state())
        ]
        self._others: list[Callable[[], object]] = [partial(random.setstate, random.getstate())]
        self._others += [part.restore for part in parts]
        self._generators: list[Callable[[], object]] = []
        for path, value in _with_gradients(entry for part in parts for entry in part.data):
            if id(value) in self._saved:
                continue
            if isinstance(value, torch.Tensor):
                self.tensors[path + "'" * (path in self.tensors)] = value
                # The numbers of a subclass are in its inner tensors, which are saved too.
                is_copied = id(value) not in constant and not objects.is_wrapper(value)
                self._saved[id(value)] = SavedTensor(value, is_copied)
            elif isinstance(value, np.ndarray):
                self._arrays += [(path, value, value.copy())] * value.flags.writeable
            elif isinstance(value, random.Random):
                self._others.append(_rewinder(value))
            else:
                is_torchs = isinstance(value, torch.Generator)
                (self._generators if is_torchs else self._of_numpy).append(_rewinder(value))

    def changes(self) -> Iterator[objects.Child]:
        """The tensors and arrays that were written to, or stored, since the snapshot."""
        roots = [root for part in self._parts for root in part.roots]
        for path, value in _with_gradients(objects.reachable(roots)):
            if isinstance(value, torch.Tensor) and not objects.is_wrapper(value):
                saved = self._saved.get(id(value))
                if saved is None or saved.has_changed():
                    yield path, value
        yield from ((path, x) for path, x, old in self._arrays if not arrays.same_bits(x, old))

    def is_saved(self, value: object) -> bool:
        return id(value) in self._saved

    def python_changes(self) -> Iterator[tuple[str, str]]:
        """The other variables, attributes and items that changed, each with its value as text."""
        yield from (change for part in self._parts for change in part.changes())
        for path, tensor in self.tensors.items():
            if self._saved[id(tensor)].grad is not None and tensor.grad is None:
                yield f"{path}.grad", "None"

    def unchanged_parameters(self) -> list[torch.Tensor]:
        return [
            saved.tensor
            for saved in self._saved.values()
            if isinstance(saved.tensor, torch.nn.Parameter) and not saved.has_changed()
        ]

    def restore(self) -> None:
        writes, puts_all_back = self._writes, self._puts_all_back
        with process.signals_deferred(ctrl_c=True):
            places.restore({**(writes.before if writes else {}), **self._written})
            if puts_all_back or (writes and writes.draws):
                self._random.restore()
            uses_numpy = puts_all_back or (writes and writes.uses_numpys_generators)
            for undo in self._generators + self._of_numpy * bool(uses_numpy):
                undo()
            for saved in self._saved.values():
                saved.restore()
            for undo in self._others if puts_all_back else ():
                undo()
            for _, array, old in self._arrays if puts_all_back else ():
                np.copyto(array, old)


def _with_gradients(found: Iterable[objects.Child]) -> Iterator[objects.Child]:
    for path, value in found:
        yield path, value
        if isinstance(value, torch.Tensor) and value.is_leaf and value.grad is not None:
            yield f"{path}.grad", value.grad


def _rewinder(generator: Any) -> Callable[[], object]:
    """What puts a generator of random numbers back where it is now."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


class Copier:
    """A maker of copies that keep their strides, and share memory as the originals do.

    The tensors in `constant`, by id, stand for themselves.
    """

    def __init__(self, constant: Mapping[int, torch.Tensor] | None = None) -> None:
        self._memo: dict[int, Any] = dict(constant or {})
        self._alive: list[torch.Tensor] = []  # the memo goes by id

    def tree(self, value: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self.leaf, value)

    def leaf(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy without history, which needs a gradient if the original does."""
        if id(tensor) not in self._memo:
            self._alive += [tensor, tensor.detach()]
            base = tensor._base
            is_view = type(base) is type(tensor) is torch.Tensor
            if is_view and not (base.requires_grad or tensor.requires_grad):
                twin = tensor._view_func_unsafe(self.leaf(base))
            else:
                twin = self._whole(self._alive[-1], type(tensor))
            vars(twin).update(vars(tensor))  # such as the marks of mark_dynamic
            self._memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
        return self._memo[id(tensor)]

    def _whole(self, detached: torch.Tensor, kind: type) -> torch.Tensor:
        """`deepcopy` refuses a subclass that does not say how to make an empty one."""
        if issubclass(kind, torch.nn.Parameter) or kind is torch.Tensor or not is_dense(detached):
            return copy.deepcopy(detached, self._memo)
        self._alive.append(plain := detached.as_subclass(torch.Tensor))
        return torch.Tensor._make_subclass(kind, copy.deepcopy(plain, self._memo))
