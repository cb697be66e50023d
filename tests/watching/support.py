"""What the tests of watching share."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensortap as tt

SCRIPTS = Path(__file__).with_name("scripts")
SIZE = 8


def marked(source, mark="born"):
    """The number of the line that ends in `# mark`, in a file or in a function or class."""
    if isinstance(source, Path):
        lines, first = source.read_text().splitlines(), 1
    else:
        lines, first = inspect.getsourcelines(source)
    return next(at for at, text in enumerate(lines, first) if text.rstrip().endswith(f"# {mark}"))


def alarm_of(work):
    with pytest.raises(tt.NonFiniteError) as caught, tt.watch(nan=True):
        work()
    return caught.value.report


def line_of(report):
    return report.culprit.lines[0].line


def ramp(start=1.0, **keywords):
    return torch.arange(start, start + SIZE, **keywords)


def python(*words, **keywords):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **keywords)


def run(*words, **keywords):
    return python("-m", "tensortap", "run", *words, **keywords)


def on_two_ranks(folder, *words):
    """Two processes with the variables that a launcher sets, talking over the loopback device."""
    command = [sys.executable, *map(str, words)]
    shared = {"WORLD_SIZE": "2", "STORE": str(folder / "store"), "GLOO_SOCKET_IFNAME": "lo"}
    logs = [(folder / f"out{rank}", folder / f"err{rank}") for rank in range(2)]
    (folder / "store").unlink(missing_ok=True)
    processes = []
    for rank, (out, err) in enumerate(logs):
        with out.open("w") as stdout, err.open("w") as stderr:
            variables = {**os.environ, **shared, "RANK": str(rank), "OMP_NUM_THREADS": "1"}
            processes.append(subprocess.Popen(command, stdout=stdout, stderr=stderr, env=variables))
    try:
        statuses = [process.wait(timeout=280) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(command, status, out.read_text(), err.read_text())
        for status, (out, err) in zip(statuses, logs, strict=True)
    ]
