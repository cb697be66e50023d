"""Output files. One that cannot be written is refused before the long work, not after it."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tensortap._cli import terminal
from tensortap._core.errors import Error
from tensortap._core.files import refuse_to_replace
from tensortap._report import html


def save_page(page: html.Page, path: Path) -> None:
    html.save(page, path)
    terminal.remark(f"Wrote {path}.")


def of_rank(path: Path, rank: int) -> Path:
    """Each rank of a job writes a file of its own."""
    return path.with_stem(f"{path.stem}_rank{rank}") if rank else path


def require_writable(*paths: Path | None, inputs: Sequence[Path] = ()) -> None:
    for path in filter(None, paths):
        refuse_to_replace(path, inputs)
        try:
            _try_writing(path)
        except OSError as error:
            raise Error(f"Cannot write {path}: {error.strerror}. Choose another path.") from error


def require_writable_folder(folder: Path) -> None:
    try:
        _try_creating_in(folder)
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}. Choose another path.") from error


def _try_writing(path: Path) -> None:
    if path.is_dir():
        raise Error(f"Cannot write {path}: it is a folder. Give a file name.")
    if path.exists() and not os.access(path, os.W_OK):
        raise Error(f"Cannot write {path}: it is read-only. Choose another path.")
    if path.is_file() or not path.exists():
        _try_creating_in(path.parent)


def _try_creating_in(folder: Path) -> None:
    nearest = next(x for x in (folder, *folder.absolute().parents) if x.exists())
    tempfile.TemporaryFile(dir=nearest).close()
