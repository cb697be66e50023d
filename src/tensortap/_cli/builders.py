"""Models given as `file.py:function` or `package.module:function`."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import itertools
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from tensortap._core import lines, registry
from tensortap._core.errors import Error, first_line
from tensortap._core.files import require_file
from tensortap._core.text import listing
from tensortap._pipeline.choice import format_of

_EXAMPLE = "such as `return model, (torch.randn(2, 8),)`"


@contextlib.contextmanager
def as_its_own_program(specification: str) -> Iterator[None]:
    """A builder's file may parse its arguments or change folder, and ours must not be touched."""
    arguments, sys.argv = sys.argv, [specification.rpartition(":")[0]]
    try:
        with contextlib.chdir(os.curdir):
            yield
    finally:
        sys.argv = arguments


def find(specification: str) -> Callable[[], object]:
    """Import the builder's module, which runs it, and return the builder."""
    where, _, name = specification.rpartition(":")
    if where.lower().endswith(".py"):
        module = _import_file(Path(where))
    elif all(part.isidentifier() for part in where.split(".")):
        module = _import_module(where)
    else:
        raise Error(f"{where!r} is neither a .py file nor the name of a module.")
    builder = getattr(module, name, None)
    if not callable(builder):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        offer = f"It has: {listing(own)}." if own else "Add one that returns (model, inputs)."
        raise Error(f"{where} has no function {name!r}. {offer}")
    return builder  # type: ignore[no-any-return]


def call(builder: Callable[[], object], specification: str) -> tuple[Any, Any]:
    with _blaming(f"Calling {specification}"):
        built = builder()
    if isinstance(built, tuple | list) and len(built) == 2:
        try:
            format_of(built[0])
        except Error as error:
            raise Error(f"{specification} must return (model, inputs). {error}") from error
        return built[0], built[1]
    what = "None" if built is None else f"a {type(built).__name__}"
    if isinstance(built, tuple | list):
        what += f" of {len(built)}"
    raise Error(f"{specification} returned {what}. It must return (model, inputs), {_EXAMPLE}.")


def _import_file(path: Path) -> ModuleType:
    require_file(path)
    file = os.path.abspath(path)
    _search_first(os.path.dirname(file))
    module = ModuleType(_free_name(path.stem))
    module.__file__ = file
    sys.modules[module.__name__] = module  # Dynamo and dataclasses look a module up by its name
    linecache.checkcache(file)
    with _blaming(f"Importing {path}"):
        # From the source, since cached bytecode can miss an edit made within the same second.
        exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def _import_module(name: str) -> ModuleType:
    _search_first(os.getcwd())
    with _blaming(f"Importing {name}"):
        return importlib.import_module(name)


def _search_first(folder: str) -> None:
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    importlib.invalidate_caches()


def _free_name(stem: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", stem)
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in sys.modules)


@contextlib.contextmanager
def _blaming(action: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        line = lines.raised_at(error)
        place = f" at {line}" if line else ""
        cause = first_line(error)
        if isinstance(error, ModuleNotFoundError) and error.name:
            cause = str(registry.missing(error.name, error))
        elif isinstance(error, ImportError) and "relative import" in cause:
            cause += ". Name the model as package.module:function."
        code = f"\n    {lines.source_text(line)}" if line and lines.source_text(line) else ""
        raise Error(f"{action} failed{place}: {cause}{code}") from error
