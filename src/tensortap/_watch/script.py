"""Running a script or a module as the interpreter would."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, TracebackType

from tensortap._core.errors import Error
from tensortap._watch.stopping import Stopped, stop, stoppable

__all__ = ["INTERRUPTED", "Script", "Stopped", "module_files", "stop"]

INTERRUPTED = 128 + signal.SIGINT


@dataclass(frozen=True)
class Script:
    target: str
    arguments: Sequence[str]
    is_module: bool

    def __str__(self) -> str:
        """Without the arguments, which may hold a key, since this goes into recordings."""
        return f"-m {self.target}" if self.is_module else self.target

    def files(self) -> Iterator[Path]:
        """Those that it starts from, or is given. They are found without running any."""
        words = (x for word in self.arguments for x in (word, word.partition("=")[2]) if x)
        yield from map(Path, words)
        if self.is_module:
            yield from module_files(f"{self.target}.__main__")
        else:
            yield from (Path(self.target), Path(self.target, "__main__.py"))

    def require_present(self) -> None:
        if self.is_module:
            # Only the top level, since finding anything below it would run the package.
            top = self.target.partition(".")[0]
            folders = [os.getcwd(), *sys.path]
            is_local = importlib.machinery.PathFinder.find_spec(top, folders) is not None
            if not (top and (is_local or top in sys.modules or importlib.util.find_spec(top))):
                raise Error(f"There is no module named {self.target!r}. Check the name and folder.")
        elif not os.path.exists(self.target):
            raise Error(f"The script {self.target} does not exist. Check the path.")
        elif not os.access(self.target, os.R_OK):
            raise Error(f"The script {self.target} cannot be read. Check its permissions.")

    def run(self, on_interrupt: Callable[[], None] = lambda: None) -> int:
        """Run to the end, its threads too, and return its exit status. The process is its own.

        `on_interrupt` is called while the `KeyboardInterrupt` that ended it is being handled.
        """
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        with stoppable(sys._getframe()):
            try:
                self._execute(main)
                status = 0
            except SystemExit as ending:
                status = _status_of(ending)
            except (Exception, KeyboardInterrupt) as error:
                frames = _without_ours(error.__traceback__)
                sys.excepthook(type(error), error.with_traceback(frames), frames)
                status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
                if status == INTERRUPTED:
                    on_interrupt()
        threading._shutdown()  # type: ignore[attr-defined]
        return status

    def _execute(self, main: ModuleType) -> None:
        if self.is_module:
            _start_path_with(os.getcwd())
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
            return
        path = os.path.abspath(self.target)
        if pkgutil.get_importer(path) is not None:  # a folder or a zip file with a __main__.py
            _start_path_with(path)
            runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
            return
        _start_path_with(os.path.dirname(os.path.realpath(path)))
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with io.open_code(path) as file:
            source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def module_files(name: str) -> Iterator[Path]:
    """Those of a module and of the packages above it, as far as there are any."""
    folders = [os.getcwd(), *sys.path]
    for part in name.split("."):
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return
        yield from [Path(spec.origin)] if spec.origin else []
        folders = [os.path.join(folder, part) for folder in folders]


def _start_path_with(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _status_of(ending: SystemExit) -> int:
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    sys.stderr.write(f"{ending.code}\n")
    return 1


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return frames
