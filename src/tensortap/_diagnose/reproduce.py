"""Running a reproducer before it is handed over."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

from tensortap._core import files, progress
from tensortap._core.errors import Error
from tensortap._core.subject import Script

_MOST_LINES = 80
_MOST_SECONDS = 300
# It must work where tensortap is not installed.
_WITHOUT_TENSORTAP = (
    "import runpy, sys; sys.modules['tensortap'] = None; "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def save(script: Script, path: Path) -> None:
    """Write a reproducer and its data, if a run in an empty folder shows the fault."""
    length = len(script.text.splitlines())
    if length > _MOST_LINES:
        raise Error(f"No reproducer was written: the smallest one has {length} lines.")
    with progress.shown_on_terminal(), tempfile.TemporaryDirectory() as folder:
        progress.announce("running the reproducer")
        trial = Path(folder, "repro.py")
        _write(script, trial)
        _require_mismatch(trial)
    _write(script, path)


def _write(script: Script, path: Path) -> None:
    if not path.name:
        raise Error(f"Cannot write a reproducer to {path}. Give a file name, such as repro.py.")
    files.write(path, script.text.encode())
    for suffix, content in script.data.items():
        files.write(path.with_suffix(suffix), content)


def _require_mismatch(script: Path) -> None:
    command = [sys.executable, "-c", _WITHOUT_TENSORTAP, str(script)]
    try:
        done = subprocess.run(
            command,
            cwd=script.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise Error(f"No reproducer was written: it ran for over {_MOST_SECONDS} s.") from error
    if done.returncode == 0:
        raise Error(
            "No reproducer was written: the fault does not reproduce in a fresh process. "
            "It may depend on a setting, a patch or a custom operator of yours."
        )
    if done.returncode != 1 or "MISMATCH" not in done.stdout:
        last = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise Error(f"No reproducer was written: it fails to run ({last[:300]}).")
