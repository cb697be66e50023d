"""What can be wrong with any file that a user names."""

from __future__ import annotations

from pathlib import Path

from tensortap._core.errors import Error

_LFS_POINTER = b"version https://git-lfs"


def require_file(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError as error:
        raise Error(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}.") from error
    if not start:
        raise Error(f"{path} is empty. Save or download it again.")
    if start == _LFS_POINTER:
        raise Error(f"{path} is a Git LFS pointer, not the file itself. Run: git lfs pull")
