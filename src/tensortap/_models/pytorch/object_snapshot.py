"""Which objects the containers, fields and variables of a model hold, and putting those back."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import random
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensortap._models.pytorch import objects
from tensortap._models.pytorch.facts import text_of

ByName = Callable[[Any], dict[str, Any]]

_UNSET = object()
_DATA = (
    *(torch.Tensor, np.ndarray),
    *(torch.Generator, random.Random, np.random.Generator, np.random.RandomState),
)


class ObjectSnapshot:
    """The Python objects that a model can reach. It is slow to make, and `intact` is fast."""

    def __init__(
        self, roots: Sequence[objects.Child], members: Sequence[objects.Child] | None = None
    ) -> None:
        self.roots = roots
        self._members = members or list(objects.reachable(roots))
        # The objects whose contents are numbers, by path.
        self.data: list[objects.Child] = []
        self._undo: list[Callable[[], object]] = []
        # For each container, what reads its contents by name, and those contents as they were.
        self._contents: list[tuple[ByName, Any, Any]] = []
        self._views: list[Collection[Any]] = []
        for path, value in self._members:
            if isinstance(value, _DATA) and not isinstance(value, random.SystemRandom):
                self.data.append((path, value))
            else:
                self._save(path, value)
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

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Put the objects back as they were, for the block only."""
        now = ObjectSnapshot(self.roots, self._members)
        try:
            self.restore()
            yield
        finally:
            now.restore()

    def changes(self) -> Iterator[tuple[str, str]]:
        """The names that hold another value than they did, each with that value as text."""
        for by_name, now, saved in () if self.intact() else self._contents:
            new, old = by_name(now), by_name(saved)
            for name in {**old, **new}:
                if new.get(name, _UNSET) is not old.get(name, _UNSET):
                    texts = [text_of(x[name]) if name in x else "deleted" for x in (new, old)]
                    if texts[0] != texts[1]:
                        yield name, texts[0]

    def _save(self, path: str, value: Any) -> None:
        if isinstance(value, dict):
            self._save_dict(value, lambda x: dict(objects.items(path, x)))
        elif isinstance(value, list | set | collections.deque):
            self._save_items(value, lambda x: {path: set(x) if isinstance(value, set) else list(x)})
        elif isinstance(value, types.CellType):
            self._save_attributes(
                value, ["cell_contents"], lambda x: dict(zip([path], x, strict=True))
            )
        elif isinstance(value, types.FunctionType):
            self._save_globals(value.__globals__, objects.global_names(value))
        if (fields := objects.attributes(value)) is not None:
            self._save_dict(fields, lambda x: {objects.join(path, k): v for k, v in x.items()})
        if slots := objects.slots(value):
            paths = [objects.join(path, name) for name in slots]
            self._save_attributes(value, slots, lambda x: dict(zip(paths, x, strict=True)))

    def _save_dict(self, mapping: dict[Any, Any], by_name: ByName) -> None:
        keys, values = list(mapping), list(mapping.values())
        self._contents.append((by_name, mapping, dict(zip(keys, values, strict=True))))

        def undo() -> None:
            if not (_holds(mapping, keys) and _holds(mapping.values(), values)):
                mapping.clear()
                for key, value in zip(keys, values, strict=True):
                    mapping[key] = value

        self._views += [mapping, dict.values(mapping)] if keys else [mapping]
        self._undo.append(undo)

    def _save_items(self, container: Any, by_name: ByName) -> None:
        items = list(container)
        self._contents.append((by_name, container, items))

        def undo() -> None:
            if not _holds(container, items):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)

        self._views.append(container)
        self._undo.append(undo)

    def _save_globals(self, variables: dict[str, Any], names: Sequence[str]) -> None:
        saved = {name: variables[name] for name in names}
        self._views.append(view := _Named(variables.get, names))
        self._contents.append((lambda x: dict(zip(names, x, strict=True)), view, list(view)))
        self._undo.append(lambda: variables.update(saved))

    def _save_attributes(self, owner: Any, names: Sequence[str], by_name: ByName) -> None:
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

        saved = {name: read(name) for name in names}
        self._views.append(view := _Named(read, names))
        self._contents.append((by_name, view, list(view)))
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
