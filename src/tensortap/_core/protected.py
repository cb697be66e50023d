"""The files that no output may replace: the inputs of the work in hand, and all imported code."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tensortap._core.errors import Error

_open_lists: dict[object, dict[Path, None]] = {}
_watched: set[Path] = set()


@contextlib.contextmanager
def inputs(known: Iterable[Path] = ()) -> Iterator[Iterable[Path]]:
    """Protect `known` in this block, and every file that is noted in it. Yields them all."""
    key = object()
    _open_lists[key] = noted = dict.fromkeys(known)
    try:
        yield noted
    finally:
        del _open_lists[key]
        if not _open_lists:
            _watched.clear()


def note(path: Path) -> None:
    for noted in list(_open_lists.values()):
        noted[path.absolute()] = None


def note_if_opened(path: Path) -> None:
    """For a file that the user's code may yet read. This slows Python down a little."""
    _watched.add(path.resolve())
    _listen()


@functools.cache
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watched and isinstance(arguments[0], str | bytes | os.PathLike):
            with contextlib.suppress(OSError, ValueError):  # opening it fails too, and says why
                if (path := Path(os.path.realpath(os.fsdecode(arguments[0])))) in _watched:
                    note(path)

    sys.addaudithook(on_event)


def refuse(output: Path) -> None:
    """Raise if `output` is one of them, under any name."""
    if not os.path.isfile(output):
        return
    noted = [path for each in list(_open_lists.values()) for path in list(each)]
    for kind, paths in [("one of the inputs", noted), ("a module in use", list(_imported()))]:
        if any(os.path.exists(path) and output.samefile(path) for path in paths):
            raise Error(f"Cannot write {output}: it is {kind}. Choose another path.")


def _imported() -> Iterator[Path]:
    for module in list(sys.modules.values()):
        # Past its own `__getattribute__`, which would load a lazy module.
        is_module = issubclass(type(module), ModuleType)
        file = is_module and object.__getattribute__(module, "__dict__").get("__file__")
        if isinstance(file, str):
            yield Path(file)
