"""The reproducer: a script that shows a fault with the compiler alone, run before it is saved."""

from __future__ import annotations

import functools
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tensortap._core import arrays, files, progress, protected, temporary
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, WrongResult
from tensortap._numerics import measure
from tensortap._numerics.bands import bands_of
from tensortap._numerics.thresholds import margin_for

_PROMISE = "This prints MISMATCH and exits 1 while that is so."
_TEMPLATE = '''\
"""{claim}

{promise}
Seen with {versions}.
"""

{imports}

{body}
print("OK")
'''
_COMPARING = """\
try:
    {}
except AssertionError as error:
    print("MISMATCH", error)
    raise SystemExit(1)"""
_SUPERVISING = Code(
    [
        'if "--inner" not in sys.argv:  # a process cannot report its own crash',
        '    status = subprocess.call([sys.executable, "-Xfaulthandler", __file__, "--inner"])',
        "    if status < 0:",
        '        print("MISMATCH: killed by signal", -status)',
        "    raise SystemExit(1 if status < 0 else status)",
        "",
    ],
    ["import subprocess", "import sys"],
)
_MOST_LINES = 80
_MOST_SECONDS = 300
# It must work where tensortap is not installed.
_WITHOUT_TENSORTAP = (
    "import runpy, sys; sys.modules['tensortap'] = None; "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


@dataclass(frozen=True)
class Reproducer:
    """A script, and its data files by suffix."""

    text: str
    data: dict[str, bytes]
    crash: Crash | None

    @staticmethod
    def of(wrong: WrongResult) -> Reproducer:
        code = wrong.code()
        in_torch = "import torch" in code.imports
        if wrong.crash is None:
            comparing = _COMPARING.format("\n    ".join(_comparison(wrong, in_torch)))
            code += Code([comparing], ["import numpy as np"] * (not in_torch))
        elif wrong.crash.is_native:
            code = _SUPERVISING + code
        python = f"Python {platform.python_version()} on {platform.machine()}"
        text = _TEMPLATE.format(
            claim=wrong.claim.replace("\\", "/").replace('"""', "'"),
            promise=_PROMISE,
            versions=", ".join([*code.versions, python]),
            imports=_grouped(code.imports),
            body="\n".join(code.lines),
        )
        return Reproducer(text, dict(code.data), wrong.crash)

    def save(self, path: Path) -> None:
        """Write the files, if a run in an empty folder shows the fault."""
        length = len(self.text.splitlines())
        if length > _MOST_LINES:
            raise Error(f"No reproducer was written: the smallest one has {length} lines.")
        if not path.name:
            raise Error(f"Cannot write a reproducer to {path}. Give a file name, such as repro.py.")
        protected.refuse(path)
        for suffix in self.data:
            is_from_before = functools.partial(is_reproducer, path, suffix)
            files.require_room_for_data(path.with_suffix(suffix), path, is_from_before)
        with progress.shown_on_terminal(), temporary.Folder() as folder:
            progress.announce("running the reproducer")
            self._write(trial := folder / "repro.py")
            _require_mismatch(trial, self.crash)
        self._write(path)

    def _write(self, path: Path) -> None:
        files.write(path, self.text.encode())
        for suffix, content in self.data.items():
            files.write(path.with_suffix(suffix), content)


def is_reproducer(path: Path, data_suffix: str = "") -> bool:
    """Whether the file is one, and reads the data file with that suffix."""
    text = files.start_of(path)
    return _PROMISE in text and data_suffix in text


def _grouped(imports: Sequence[str]) -> str:
    """The standard library first."""
    groups: tuple[list[str], list[str]] = [], []
    for line in sorted(set(imports), key=lambda line: (line.startswith("from"), line)):
        package = line.split()[1].partition(".")[0].rstrip(",")
        groups[package not in sys.stdlib_module_names].append(line)
    return "\n\n".join("\n".join(group) for group in groups if group)


def _comparison(wrong: WrongResult, in_torch: bool) -> list[str]:
    rtol, atol = _tolerances(wrong)
    tolerances = f"rtol={rtol:.1g}, atol={atol:.2g}"
    if in_torch:
        return [f"torch.testing.assert_close(actual, expected, {tolerances}, equal_nan=True)"]
    form = "np.testing.assert_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape))"
    if not (rtol or atol):
        return [form, "np.testing.assert_array_equal(actual, expected)"]
    wide = "complex" if np.iscomplexobj(wrong.expected) else "float"
    pair = f"actual.astype({wide}), expected.astype({wide})"
    return [form, f"np.testing.assert_allclose({pair}, {tolerances})"]


def _tolerances(wrong: WrongResult) -> tuple[float, float]:
    """Far enough above rounding to pass once the fault is fixed, and below the fault."""
    if not arrays.is_array(wrong.expected):
        return 0.0, 0.0
    want = arrays.to_numpy(wrong.expected)
    if not measure.is_numeric(want):
        return 0.0, 0.0
    roundoff, error, size = measure.roundoff(want.dtype), 0.0, 0.0
    rtol = 2 * margin_for(roundoff) * roundoff
    if arrays.is_array(wrong.actual) and tuple(wrong.actual.shape) == want.shape:
        with np.errstate(all="ignore"):
            for a, e in measure.chunks(arrays.to_numpy(wrong.actual), want):
                error = max(error, _largest(np.abs(a - e) - rtol * np.abs(e)))
                size = max(size, _largest(np.abs(e)))
    if not error:  # a NaN, a dtype or a shape is wrong
        return rtol, max(wrong.mismatch.allowed, rtol * min(bands_of(want)[0].scale, 1.0))
    # A kernel that reads stray memory errs by another amount in each run.
    atol = min(max(wrong.mismatch.allowed, min(error, size) / 10), error / 2)
    return rtol, atol if roundoff else int(atol)


def _largest(numbers: arrays.Array) -> float:
    return float(np.max(numbers, initial=0.0, where=np.isfinite(numbers)))


def _require_mismatch(script: Path, crash: Crash | None) -> None:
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
    if crash and not crash.is_native and not crash.shows_in(done.stdout):
        raise Error("No reproducer was written: in a fresh process it fails with another error.")
