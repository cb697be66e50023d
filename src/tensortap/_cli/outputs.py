"""Output files. One that cannot be written is refused before the long work, not after it."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tensortap._cli import terminal
from tensortap._core import protected
from tensortap._core.errors import Error
from tensortap._diagnose.reproducer import is_reproducer
from tensortap._recording import layout
from tensortap._report import html
from tensortap._watch.watch import rank_and_ranks


def save_page(page: html.Page, path: Path) -> None:
    html.save(page, path)
    terminal.remark(f"Wrote {path}.")


def of_rank(path: Path, rank: int) -> Path:
    """Each rank of a job writes a file of its own."""
    return path.with_stem(f"{path.stem}_rank{rank}") if rank else path


def require_writable(
    *paths: Path | None, inputs: Iterable[Path] = (), recording: Path | None = None
) -> None:
    """What turns out to be an input only later is refused when it is to be written."""
    given, rank = [path for path in paths if path], rank_and_ranks()[0]
    outputs = [*given, *(of_rank(path, rank) for path in given if path.name and rank)]
    _require_apart(outputs, recording)
    taken = [path for path in outputs if os.path.isfile(path)]
    for path in inputs if taken else ():
        protected.note(path)
    for path in taken:
        protected.refuse(path)
    for path in outputs:
        try:
            _try_writing(path)
        except OSError as error:
            raise Error(f"Cannot write {path}: {error.strerror}. Choose another path.") from error
    for path in taken:
        if not (html.is_page(path) or is_reproducer(path)):
            protected.note_if_opened(path)
    if recording:
        _require_writable_folder(recording)


def refuse_inputs(arguments: argparse.Namespace) -> None:
    """Again, now that a builder has imported and read its files."""
    for flag in ("html", "repro", "repaired", "output"):
        if path := getattr(arguments, flag, None):
            protected.refuse(path)


def _require_apart(outputs: list[Path], recording: Path | None) -> None:
    places = {index: Path(os.path.realpath(path)) for index, path in enumerate(outputs)}
    for a, b in itertools.permutations(places, 2):
        first, second = places[a], places[b]
        is_device = os.path.exists(first) and not os.path.isfile(first)
        if not is_device and (second.is_relative_to(first) or _is_data_of(first, second)):
            raise Error(
                f"Cannot write both {outputs[a]} and {outputs[b]}: one would take the place of "
                "the other, or of its data. Choose another path."
            )
    for index, place in places.items() if recording else ():
        folder = Path(os.path.realpath(str(recording)))
        inside = place.relative_to(folder).parts[:1] if place.is_relative_to(folder) else ()
        if folder.is_relative_to(place) or any(layout.rank_of(x) is not None for x in inside):
            raise Error(
                f"Cannot write {outputs[index]}: the recording goes there. Choose another path."
            )


def _is_data_of(main: Path, other: Path) -> bool:
    names = rf"({re.escape(main.stem)}|{re.escape(main.name)})\.(data(\.\w+)?|model\.onnx)"
    return main.parent == other.parent and re.fullmatch(names, other.name) is not None


def _require_writable_folder(folder: Path) -> None:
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
