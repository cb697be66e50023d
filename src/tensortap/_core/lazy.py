"""Sequences that do not hold their items, so that memory does not grow with their length."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tensortap._core.errors import Error

_Item = TypeVar("_Item")


class Mapped(Sequence[_Item]):
    """What `make` gives for each of `keys`, anew whenever it is asked for."""

    def __init__(self, make: Callable[[Any], _Item], keys: Sequence[Any]) -> None:
        self._make, self._keys = make, keys

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, at: Any) -> Any:
        found = self._keys[at]
        return Mapped(self._make, found) if isinstance(at, slice) else self._make(found)

    def __iter__(self) -> Iterator[_Item]:
        return map(self._make, self._keys)


@contextmanager
def on_disk(items: Iterable[_Item]) -> Iterator[Sequence[_Item]]:
    """The items, in a temporary file that has no name."""
    with tempfile.TemporaryFile() as file:
        offsets = []
        for item in items:
            offsets.append(file.seek(0, os.SEEK_END))
            try:
                pickle.dump(item, file, pickle.HIGHEST_PROTOCOL)
                file.flush()
            except OSError as error:
                raise Error(
                    f"Cannot keep the calls in {tempfile.gettempdir()}: {error.strerror}. "
                    "Give fewer, or set TMPDIR to a folder with more room."
                ) from error

        def read(offset: int) -> _Item:
            file.seek(offset)
            item: _Item = pickle.load(file)
            return item

        yield Mapped(read, offsets)
