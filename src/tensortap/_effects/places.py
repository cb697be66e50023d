"""The places that Python code writes to: variables, attributes, and the contents of containers."""

from __future__ import annotations

import collections
import contextlib
import inspect
import random
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tensortap._effects import process

UNSET: Any = object()  # what a place holds that has been deleted, or was never assigned
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, bytearray)


@dataclass(frozen=True)
class Location:
    """One attribute or variable of `owner`, or without a `name` all that it contains."""

    owner: Any = field(compare=False)
    name: str | None
    read: Callable[[], Any] = field(compare=False)
    write: Callable[[Any], object] = field(compare=False)
    address: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "address", id(self.owner))


State: TypeAlias = Mapping[Location, Any]


def state_of(places: Iterable[Location]) -> dict[Location, Any]:
    return {place: place.read() for place in places}


def restore(state: State) -> None:
    with process.signals_deferred(ctrl_c=True):
        for place in reversed(list(state)):
            place.write(state[place])


@contextlib.contextmanager
def revisited(state: State) -> Iterator[None]:
    """Put `state` in place for the block only."""
    now = state_of(state)
    with process.signals_deferred():
        try:
            restore(state)
            yield
        finally:
            restore(now)


def variable(namespace: dict[str, Any], name: str, owner: Any = None) -> Location:
    def write(value: Any) -> None:
        if value is UNSET:
            namespace.pop(name, None)
        else:
            namespace[name] = value

    holder = namespace if owner is None else owner
    return Location(holder, name, partial(namespace.get, name, UNSET), write)


def attribute(owner: Any, name: str) -> Location | None:
    """None where native code would take the value, and do with it what it likes."""
    if isinstance(owner, type):
        accessors = lambda: vars(owner)[name], type.__setattr__, type.__delattr__
        return _by_accessors(owner, name, *accessors)
    found = inspect.getattr_static(type(owner), name, None)
    if isinstance(found, types.MemberDescriptorType) or isinstance(owner, types.CellType):
        accessors = partial(found.__get__, owner), object.__setattr__, object.__delattr__
        return _by_accessors(owner, name, *accessors)
    if isinstance(found, types.GetSetDescriptorType) or not hasattr(owner, "__dict__"):
        return None
    return variable(vars(owner), name, owner)


def _by_accessors(
    owner: Any, name: str, get: Callable[[], Any], put: Callable[..., None], delete: Any
) -> Location:
    def read() -> Any:
        try:
            return get()
        except (AttributeError, KeyError, ValueError):
            return UNSET

    def write(value: Any) -> None:
        if value is not UNSET:
            put(owner, name, value)
        elif read() is not UNSET:
            delete(owner, name)

    return Location(owner, name, read, write)


def contents(owner: Any) -> Location | None:
    """A subclass's own methods are passed over, since they may do more than they are asked."""
    if isinstance(owner, np.ndarray):
        return Location(owner, None, owner.copy, partial(np.copyto, owner))
    if isinstance(owner, random.Random):
        methods = random.Random.getstate, random.Random.setstate
        return Location(owner, None, partial(methods[0], owner), partial(methods[1], owner))
    kind: Any = next((kind for kind in CONTAINERS if isinstance(owner, kind)), None)
    if kind is None:
        return None

    def write(saved: Any) -> None:
        kind.clear(owner)
        if isinstance(saved, dict):
            for key, value in saved.items():
                kind.__setitem__(owner, key, value)
        else:
            (kind.update if kind is set else kind.extend)(owner, saved)

    if isinstance(owner, dict):
        return Location(owner, None, lambda: dict(kind.items(owner)), write)
    return Location(owner, None, lambda: list(kind.__iter__(owner)), write)
