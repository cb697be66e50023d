"""Running a script or a module as the interpreter would."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import importlib.util
import io
import os
import pkgutil
import runpy
import signal
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType, TracebackType
from typing import NoReturn

from tensortap._core.errors import Error

INTERRUPTED = 128 + signal.SIGINT
# A launcher ends all ranks when one exits, and another may be about to report the same thing.
_SECONDS_FOR_OTHER_RANKS = 2.0


class Stopped(BaseException):
    """Ends the script. Not an Exception, so that a loop which skips bad batches cannot go on."""


def stop(status: int, ranks: int) -> NoReturn:
    """End the script from inside it. Everything must have been said before."""
    if ranks == 1 and threading.current_thread() is threading.main_thread():
        raise Stopped
    # The script's cleanup could wait for ever, for this thread or in a collective.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if ranks > 1:
        time.sleep(_SECONDS_FOR_OTHER_RANKS)
    os._exit(status)


@dataclass(frozen=True)
class Script:
    target: str
    arguments: Sequence[str]
    is_module: bool

    def __str__(self) -> str:
        return " ".join([*["-m"] * self.is_module, self.target, *self.arguments])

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

    def run(self) -> int:
        """Run to the end, its threads too, and return its exit status. The process is its own."""
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self.is_module else self.target, *self.arguments]
        try:
            self._execute(main)
            status = 0
        except SystemExit as ending:
            status = _status_of(ending)
        except (Exception, KeyboardInterrupt) as error:
            frames = _without_ours(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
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


def _start_path_with(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _status_of(ending: SystemExit) -> int:
    if ending.code is None or isinstance(ending.code, int):
        return ending.code or 0
    print(ending.code, file=sys.stderr)
    return 1


def _without_ours(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return frames
