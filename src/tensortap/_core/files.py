"""Reading and writing the files that a user names."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from tensortap._core import protected, streams
from tensortap._core.errors import Error

_STDOUT = ("/dev/stdout", "/dev/fd/1")
_LFS_POINTER = b"version https://git-lfs"


def write(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, making its folders. No input is replaced."""
    protected.refuse(path)
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        if str(path) in _STDOUT:  # its descriptor leads to stderr while a command runs
            streams.stdout().buffer.write(content)
            streams.stdout().flush()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # such as a pipe, which must not be replaced
            path.write_bytes(content)
            return
        partial.write_bytes(content)
        os.replace(partial, path.resolve())
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def require_room_for_data(data: Path, main: Path, is_from_before: Callable[[], bool]) -> None:
    """The user has named only `main`, so a file beside it must be new, or its earlier data."""
    protected.refuse(data)
    if os.path.lexists(data) and not is_from_before():
        raise Error(
            f"Cannot write {main}: its data would replace {data}. Remove that, or choose "
            "another name."
        )


def start_of(path: Path) -> str:
    """The head of a file as text, or nothing where there is no file to read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open(encoding="utf-8", errors="replace") as file:
                return file.read(1 << 16)
    return ""


def require_file(path: Path) -> None:
    """Say what is wrong with a file that cannot hold a model or an input."""
    protected.note(path)
    try:
        refuse_pointer(path)
        if not path.stat().st_size:
            raise Error(f"{path} is empty. Save or download it again.")
    except FileNotFoundError as error:
        raise Error(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Error(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
