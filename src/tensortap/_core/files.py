"""Writing the files that a user asked for."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

from tensortap._core.errors import Error


def write(path: Path, content: bytes) -> None:
    """Write a file whole or not at all, making its folders."""
    partial = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
            path.write_bytes(content)
            return
        partial.write_bytes(content)
        os.replace(partial, path.resolve())
    except OSError as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise Error(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
