"""Checking and patching the private parts of PyTorch that a back end leans on."""

from __future__ import annotations

import contextlib
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tensortap._core.errors import Error

_SUPPORTED = ("2.13", "2.14", "2.15")


def unsupported(problem: str) -> Error:
    return Error(
        f"tensortap cannot observe torch {torch.__version__}: {problem}. "
        f"Install one of the supported versions: {', '.join(_SUPPORTED)}."
    )


def caveats() -> list[str]:
    """What to tell the user of a release whose hooks are there, but that was never tested."""
    if ".".join(torch.__version__.split(".")[:2]) in _SUPPORTED:
        return []
    return [f"tensortap was tested with torch {', '.join(_SUPPORTED)}, not {torch.__version__}."]


def require(names: Iterable[str]) -> None:
    """Fail in words unless each `module:attribute` exists."""
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise unsupported(f"it has no {name.replace(':', '.')}") from error


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace an attribute by `wrap` of it, for the length of the block."""
    stored = vars(owner)[name]  # as stored, so that a static method stays one
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, stored)


class Shared:
    """Patches that stay in place for as long as any thread is inside a `with` of this."""

    def __init__(self, patch: Callable[[contextlib.ExitStack], None]) -> None:
        self._patch = patch
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                with contextlib.ExitStack() as stack:
                    self._patch(stack)
                    self._undo = stack.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
