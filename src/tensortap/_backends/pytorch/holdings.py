"""Which objects the containers, fields and variables of a model hold, and putting those back."""

from __future__ import annotations

import collections
import itertools
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensortap._backends.pytorch import objects

_UNSET = object()


class Holdings:
    """Finding them is slow, and telling whether they are `intact` is fast."""

    def __init__(self, roots: Sequence[objects.Child]) -> None:
        self.roots = roots
        # The objects whose contents are numbers, by path.
        self.data: list[objects.Child] = []
        self._undo: list[Callable[[], object]] = []
        self._views: list[Collection[Any]] = []
        for path, value in objects.reachable(roots):
            if isinstance(value, torch.Tensor | torch.Generator | np.ndarray):
                self.data.append((path, value))
            else:
                self._save(value)
        self._lengths = list(map(len, self._views))
        self._filled = [view for view in self._views if len(view)]
        self._held = list(itertools.chain.from_iterable(self._filled))

    def intact(self) -> bool:
        if list(map(len, self._views)) != self._lengths:
            return False
        return _same_objects(self._held, itertools.chain.from_iterable(self._filled))

    def restore(self) -> None:
        if not self.intact():
            for undo in self._undo:
                undo()

    def _save(self, value: Any) -> None:
        if isinstance(value, dict):
            self._save_dict(value)
        elif isinstance(value, list | set | collections.deque):
            self._save_items(value)
        elif isinstance(value, types.CellType):
            self._save_attributes(value, ["cell_contents"])
        elif isinstance(value, types.FunctionType):
            self._save_globals(value.__globals__, objects.global_names(value))
        if (fields := objects.attributes(value)) is not None:
            self._save_dict(fields)
        self._save_attributes(value, objects.slots(value))

    def _save_dict(self, mapping: dict[Any, Any]) -> None:
        keys, values = list(mapping), list(mapping.values())

        def undo() -> None:
            if not (_holds(mapping, keys) and _holds(mapping.values(), values)):
                mapping.clear()
                for key, value in zip(keys, values, strict=True):
                    mapping[key] = value

        self._views += [mapping, dict.values(mapping)] if keys else [mapping]
        self._undo.append(undo)

    def _save_items(self, container: Any) -> None:
        items = list(container)

        def undo() -> None:
            if not _holds(container, items):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)

        self._views.append(container)
        self._undo.append(undo)

    def _save_globals(self, variables: dict[str, Any], names: Sequence[str]) -> None:
        saved = {name: variables[name] for name in names}
        self._views.append(_Named(variables.get, names))
        self._undo.append(lambda: variables.update(saved))

    def _save_attributes(self, owner: Any, names: Sequence[str]) -> None:
        def read(name: str) -> Any:
            try:
                return getattr(owner, name)
            except (AttributeError, ValueError):  # an empty slot, or an empty cell
                return _UNSET

        def undo() -> None:
            for name, value in saved.items():
                if value is not _UNSET:
                    object.__setattr__(owner, name, value)
                elif read(name) is not _UNSET:
                    object.__delattr__(owner, name)

        if saved := {name: read(name) for name in names}:
            self._views.append(_Named(read, names))
            self._undo.append(undo)


class _Named(Collection[Any]):
    """The current values of some variables."""

    def __init__(self, read: Callable[[str], Any], names: Sequence[str]) -> None:
        self._read = read
        self._names = names

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, value: object) -> bool:
        return any(held is value for held in self)


def _holds(container: Collection[Any], saved: Sequence[Any]) -> bool:
    return len(container) == len(saved) and _same_objects(saved, container)


def _same_objects(saved: Iterable[Any], now: Iterable[Any]) -> bool:
    return all(map(operator.is_, saved, now))
