"""Reading and writing the files that a user names."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from tensortap._core import streams
from tensortap._core.errors import Error

_STDOUT = ("/dev/stdout", "/dev/fd/1")
_LFS_POINTER = b"version https://git-lfs"


def write(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, making its folders."""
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
        with contextlib.suppress(OSError):
            partial.unlink()
        raise Error(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def temporary_prefix(process: int | None = None) -> str:
    """For the temporary folders of a process, so that another can remove what it leaves."""
    return f"tensortap-{process or os.getpid()}-"


def refuse_to_replace(output: Path, inputs: Iterable[Path]) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise Error(f"Cannot write {output}: it is one of the inputs. Choose another path.")


def require_file(path: Path) -> None:
    """Say what is wrong with a file that cannot hold a model or an input."""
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
