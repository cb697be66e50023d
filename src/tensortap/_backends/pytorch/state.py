"""Saving all that a run of a model may change, and putting it back."""

from __future__ import annotations

import random
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import torch

from tensortap._backends.pytorch import objects
from tensortap._backends.pytorch.holdings import Holdings
from tensortap._core import arrays


class RandomState:
    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def has_moved(self) -> bool:
        now = RandomState()
        pairs = zip([self._cpu, *self._cuda], [now._cpu, *now._cuda], strict=False)
        return not all(torch.equal(before, after) for before, after in pairs)

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._cuda:
            torch.cuda.set_rng_state_all(self._cuda)


class _SavedTensor:
    def __init__(self, tensor: torch.Tensor, copied: bool) -> None:
        self.tensor = tensor
        self._memory = tensor.data
        self._copy = self._memory.clone() if copied else None
        self._version = None if tensor.is_inference() else tensor._version
        self._grad = tensor.grad if tensor.is_leaf else None

    def has_changed(self) -> bool:
        if self._copy is None:
            return self._version is not None and self.tensor._version != self._version
        return not self.tensor.is_meta and not arrays.same_bits(self.tensor, self._copy)

    def restore(self) -> None:
        if self._copy is not None and self.has_changed():
            with torch.inference_mode(self.tensor.is_inference()):
                self._memory.copy_(self._copy)
                self.tensor.data = self._memory
        if self._copy is not None and self._version not in (None, self._version_now()):
            # Otherwise a backward pass that the caller has yet to run would refuse this tensor.
            torch._C._autograd._unsafe_set_version_counter([self.tensor], [self._version])
        if self.tensor.is_leaf and self.tensor.grad is not self._grad:
            self.tensor.grad = self._grad

    def _version_now(self) -> int | None:
        return None if self._version is None else int(self.tensor._version)


class Snapshot:
    """The contents of some `holdings`, which must be intact, and the random states.

    Tensors whose ids are in `constant` are not copied.
    """

    def __init__(self, holdings: Sequence[Holdings], constant: Collection[int] = ()) -> None:
        self._roots = [root for part in holdings for root in part.roots]
        self._saved: dict[int, _SavedTensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self._undo: list[Callable[[], object]] = [
            RandomState().restore,
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state()),
            *(part.restore for part in holdings),
        ]
        for path, value in (entry for part in holdings for entry in part.data):
            if id(value) in self._saved:
                continue
            if isinstance(value, torch.Tensor):
                self.tensors[path + "'" * (path in self.tensors)] = value
                self._saved[id(value)] = _SavedTensor(value, id(value) not in constant)
            elif isinstance(value, torch.Generator):
                self._undo.append(partial(value.set_state, value.get_state()))
            elif value.flags.writeable:
                self._undo.append(partial(np.copyto, value, value.copy()))

    def changes(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that were written to, or stored, since the snapshot."""
        for path, value in objects.reachable(self._roots):
            if isinstance(value, torch.Tensor):
                saved = self._saved.get(id(value))
                if saved is None or saved.has_changed():
                    yield path, value

    def unchanged_parameters(self) -> list[torch.Tensor]:
        return [
            saved.tensor
            for saved in self._saved.values()
            if isinstance(saved.tensor, torch.nn.Parameter) and not saved.has_changed()
        ]

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for saved in self._saved.values():
            saved.restore()
