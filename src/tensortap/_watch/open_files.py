"""Writing out what a script's open files still hold, before its process ends."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from tensortap._core import streams
from tensortap._core.errors import first_line

# Each class comes before those that it may write to. An archive is whole only once it is closed.
_STEPS = (
    ("logging", "Handler", "createLock"),  # a halted thread may hold the old one
    ("logging.handlers", "QueueListener", "stop"),
    ("logging", "Handler", "flush"),
    ("shelve", "Shelf", "close"),
    ("io", "IOBase", "flush"),
    ("zipfile", "_ZipWriteFile", "close"),
    ("zipfile", "ZipFile", "close"),
    ("tarfile", "TarFile", "close"),
    ("gzip", "GzipFile", "close"),
    ("bz2", "BZ2File", "close"),
    ("lzma", "LZMAFile", "close"),
    ("io", "IOBase", "flush"),
)


def write_out() -> None:
    gc.unfreeze()  # or the collector does not list what the script froze
    by_class: dict[type, list[Any]] = {}
    for thing in gc.get_objects():
        by_class.setdefault(type(thing), []).append(thing)
    for module, name, method in _STEPS:
        for thing in _instances(getattr(sys.modules.get(module), name, None), by_class):
            try:
                if _is_at_work(thing, name):
                    getattr(thing, method)()
            except Exception as error:  # the others must be written all the same
                streams.write(f"tensortap: {thing!r} could not be flushed: {first_line(error)}")
    streams.flush_native()


def _instances(base: type | None, by_class: dict[type, list[Any]]) -> Iterator[Any]:
    """By class, since `isinstance` would wake lazy proxies."""
    for kind, things in by_class.items():
        if base and issubclass(kind, base):
            yield from things


def _is_at_work(thing: Any, kind: str) -> bool:
    if kind == "QueueListener":
        return thing._thread is not None
    if kind == "IOBase":
        with contextlib.suppress(ValueError):  # it is detached from its buffer
            return not thing.closed and thing.writable()
        return False
    return True
