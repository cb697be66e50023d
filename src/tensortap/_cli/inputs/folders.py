"""Which files make up each call, where `--inputs` names folders of samples."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from tensortap._cli.inputs.files import READERS, Given, read
from tensortap._core.errors import Error
from tensortap._core.text import listing

_TEST_INPUT, _TEST_OUTPUT = (re.compile(rf"{x}put_[0-9]+\.pb") for x in ("in", "out"))  # ONNX's
_NO_SAMPLE = re.compile(r"\..*|__pycache__|__MACOSX|(README|LICEN[CS]E)(\..*)?|.*\.onnx", re.I)
_NUMBER = re.compile("[0-9]+")


class Samples:
    """The calls that `--inputs` gives. A folder has one in each entry. Other files are in all."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._folders = [Path(x) for x in arguments if Path(x).is_dir()]
        at = next((at for at, x in enumerate(arguments) if Path(x).is_dir()), 0)
        self._before, self._after = (
            [item for x in _unscrambled(words) if not Path(x).is_dir() for item in read(x)]
            for words in (arguments[:at], arguments[at:])
        )
        self._passed_over: list[str] = []
        self._entries = [self._entries_of(folder) for folder in self._folders]

    @property
    def notes(self) -> list[str]:
        if not self._passed_over:
            return []
        return [
            f"Not read, and so not checked: {listing(self._passed_over)}. A call is a file, or a "
            f"sub-folder with files, of these kinds: {', '.join(READERS)}."
        ]

    def calls(self, input_names: Callable[[], Collection[str]]) -> list[list[Path]]:
        """The files that each call has from a folder."""
        if not self._folders:
            return [[]]
        names, calls = input_names(), []
        for folder, entries in zip(self._folders, self._entries, strict=True):
            loose = [file for call in entries for file in call if file.parent == folder]
            named = {file.stem: file for file in loose if file.stem in names and len(names) > 1}
            if named and len(loose) < len(entries):
                raise Error(
                    f"{next(iter(named.values()))} is one input, and lies among the calls of "
                    f"{folder}. Put it in a sub-folder, or give it apart for all calls."
                )
            is_one = len(named) > 1 and len(loose) == len(entries)
            calls += [loose] if is_one else entries
        return calls

    def read(self, files: Sequence[Path]) -> list[Given]:
        own = [item for file in files for item in read(str(file))]
        return [*self._before, *own, *self._after]

    def _entries_of(self, folder: Path) -> list[list[Path]]:
        listed = self._listed(folder)
        numbered = [x for x in listed if _TEST_INPUT.fullmatch(x.name)]
        others = (self._files_of(x) if x.is_dir() else [x] for x in listed if x not in numbered)
        if calls := [call for call in (numbered, *others) if call]:
            return calls
        raise Error(f"{folder} holds no input file. Give {listing(list(READERS))}.")

    def _files_of(self, call: Path) -> list[Path]:
        before, listed = len(self._passed_over), self._listed(call)
        self._passed_over += (str(x) for x in listed if x.is_dir())
        if not listed and len(self._passed_over) == before:
            self._passed_over.append(str(call))
        return [x for x in listed if not x.is_dir()]

    def _listed(self, folder: Path) -> list[Path]:
        """Its sub-folders and input files in natural order, so that 2 comes before 10."""
        try:
            entries = sorted(folder.iterdir(), key=lambda path: _natural(path.name))
        except OSError as error:
            raise Error(f"Cannot read {folder}: {error.strerror}.") from error
        listed = []
        for x in entries:
            if _NO_SAMPLE.fullmatch(x.name) or _TEST_OUTPUT.fullmatch(x.name):
                continue
            if x.is_dir() or x.suffix.lower() in READERS:
                listed.append(x)
            else:
                self._passed_over.append(str(x))
        return listed


def require_order(given: Sequence[Given], files: Sequence[Path], names: Collection[str]) -> None:
    """Refuse the `files` of one call, if only the alphabet would say which input each is."""
    unnamed = (x.path for x in given if x.name is None and x.path.stem not in names)
    loose = [path for path in dict.fromkeys(unnamed) if path in files]
    if len(loose) > 1 and not _are_numbered([path.stem for path in loose]):
        offer = f"Name each after its input ({listing(list(names))})" if names else "Use one .npz"
        raise Error(
            f"It is not clear which input is which of {listing([str(x) for x in loose])}. "
            f"{offer}, or number them in order, as input_0 and input_1."
        )


def _are_numbered(stems: Sequence[str]) -> bool:
    """Whether they start with different numbers, or differ in nothing but their numbers."""
    leading = {int(found[0]) for stem in stems if (found := _NUMBER.match(stem))}
    is_alike = len({_NUMBER.sub("0", stem) for stem in stems}) == 1
    return len(leading) == len(stems) or (is_alike and len(set(stems)) == len(stems))


def _unscrambled(arguments: Sequence[str]) -> Iterator[str]:
    """A shell lists `x10` before `x2`. Any other order is the user's."""
    for _, group in itertools.groupby(arguments, lambda x: _NUMBER.sub("0", x)):
        given = list(group)
        as_shells_sort = sorted(given), sorted(given, key=lambda x: re.sub(r"[\W_]", "", x))
        yield from sorted(given, key=_natural) if given in as_shells_sort else given


def _natural(name: str) -> list[int | str]:
    return [int(x) if at % 2 else x for at, x in enumerate(re.split(r"([0-9]+)", name))]
