"""Source lines, put in the order in which a user wants to read them."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

from tensortap._core import registry
from tensortap._core.records import Line

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_OWN_FOLDER = Path(__file__).parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_PLUMBING_PACKAGES = {*registry.extras(), "triton", "_pytest", "pluggy"}
_USER, _LIBRARY, _PLUMBING = range(3)


@functools.cache
def _distance(file: str) -> int:
    """How far a file is from being the user's own."""
    path = Path(file)
    if path.is_relative_to(_OWN_FOLDER) or file.startswith(("<eval_with_key", "<frozen")):
        return _PLUMBING
    for folder, package in itertools.pairwise(path.parts):
        if folder in _INSTALL_FOLDERS:
            return _PLUMBING if package in _PLUMBING_PACKAGES else _LIBRARY
    return _PLUMBING if path.is_relative_to(_STANDARD_LIBRARY) else _USER


def is_plumbing(file: str) -> bool:
    """Whether a file belongs to Python, a compiler or tensortap, and so not to any model."""
    return _distance(file) == _PLUMBING


def is_users(file: str) -> bool:
    return _distance(file) == _USER


def from_stack(innermost_first: Iterable[Line]) -> tuple[Line, ...]:
    """One operation's lines: the user's, then a library's; the framework's only if that is all."""
    stack = list(dict.fromkeys(innermost_first))
    own = [line for line in stack if not is_plumbing(line.file)]
    if own:
        return tuple(sorted(own, key=lambda line: _distance(line.file)))
    real = (x for x in stack if x.file[0] != "<" and not Path(x.file).is_relative_to(_OWN_FOLDER))
    return tuple(itertools.islice(real, 1))


def parse_stack(text: str | None) -> tuple[Line, ...]:
    """The lines of a printed Python stack, which lists its outermost frame first."""
    frames = _FRAME.findall(text or "")
    return from_stack(Line(file, int(number)) for file, number in reversed(frames))


def raised_at(error: BaseException) -> Line | None:
    """The model's line that an exception passed through last."""
    stack = [
        Line(frame.f_code.co_filename, number)
        for frame, number in traceback.walk_tb(error.__traceback__)
        if not _is_generated(frame, number)
    ]
    lines = from_stack(reversed(stack))
    return next((line for line in lines if not is_plumbing(line.file)), None)


def _is_generated(frame: FrameType, number: int) -> bool:
    """A compiler's module or `eval`, or what Dynamo runs in a function's place, under its `def`."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_rewritten = any(name.startswith("__compiled_fn") for name in frame.f_code.co_names)
    is_evaluated = frame.f_code.co_filename == "<string>" and "__name__" not in frame.f_globals
    return (
        is_evaluated
        or package in _PLUMBING_PACKAGES
        or (is_rewritten and number == frame.f_code.co_firstlineno)
    )


def merge(stacks: Iterable[tuple[Line, ...]]) -> tuple[Line, ...]:
    """Several operations' lines: the first of each, then their callers."""
    by_depth = itertools.chain.from_iterable(itertools.zip_longest(*stacks))
    unique = dict.fromkeys(line for line in by_depth if line is not None)
    return tuple(sorted(unique, key=lambda line: _distance(line.file)))


def source_text(line: Line) -> str:
    """The code on a line, or nothing where its file cannot be read."""
    return linecache.getline(line.file, line.line).strip()


def syntax_tree(file: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(file)), file)
    except (SyntaxError, ValueError):  # it is no longer the file that was imported
        return None


class Listing:
    """The source code that a recording brings along, as a stand-in for `source_text`."""

    def __init__(self) -> None:
        self.lines: dict[Line, str] = {}  # indented, where that was recorded

    def __call__(self, line: Line) -> str:
        return self.lines.get(line, "").strip()
