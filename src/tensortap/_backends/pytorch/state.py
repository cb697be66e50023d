"""Saving all that a run of a model may change, and putting it back."""

from __future__ import annotations

import collections
import random
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensortap._backends.pytorch import objects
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
    """The tensors, containers, fields and variables below `roots`, and the random states.

    Tensors whose ids are in `constant` are not copied.
    """

    def __init__(self, roots: Sequence[objects.Child], constant: Collection[int] = ()) -> None:
        self._roots = roots
        self._saved: dict[int, _SavedTensor] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        python, numpy = random.getstate(), np.random.get_state()
        self._undo: list[Callable[[], object]] = [
            RandomState().restore,
            lambda: random.setstate(python),
            lambda: np.random.set_state(numpy),
        ]
        for path, value in objects.reachable(roots):
            if isinstance(value, torch.Tensor):
                self.tensors[path + "'" * (path in self.tensors)] = value
                self._saved[id(value)] = _SavedTensor(value, id(value) not in constant)
            else:
                self._undo.extend(_undoers(value))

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


def _undoers(value: Any) -> Iterator[Callable[[], object]]:
    if isinstance(value, dict):
        yield _dict_undoer(value)
    elif isinstance(value, list | set | collections.deque):
        items = list(value)
        yield lambda: _refill(value, items)
    elif isinstance(value, torch.Generator):
        state = value.get_state()
        yield lambda: value.set_state(state)
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        elements = value.copy()
        yield lambda: np.copyto(value, elements)
    elif isinstance(value, types.CellType) and value != types.CellType():
        contents = value.cell_contents
        yield lambda: setattr(value, "cell_contents", contents)
    elif isinstance(value, types.FunctionType):
        variables = {name: value.__globals__[name] for name in objects.global_names(value)}
        yield lambda: value.__globals__.update(variables)
    if (fields := objects.attributes(value)) is not None:
        yield _dict_undoer(fields)


def _dict_undoer(mapping: dict[Any, Any]) -> Callable[[], None]:
    keys, values = list(mapping), list(mapping.values())

    def undo() -> None:
        if not (_same_objects(keys, mapping) and _same_objects(values, mapping.values())):
            mapping.clear()
            for key, value in zip(keys, values, strict=True):
                mapping[key] = value

    return undo


def _refill(container: Any, items: list[Any]) -> None:
    if not _same_objects(items, container):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _same_objects(saved: Sequence[Any], now: Collection[Any]) -> bool:
    return len(saved) == len(now) and all(a is b for a, b in zip(saved, now, strict=True))
