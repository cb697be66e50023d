"""What the tests of watching share."""

import contextlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensortap as tt
from tensortap._diagnose.checker import Checker
from tensortap._watch import api

SCRIPTS = Path(__file__).with_name("scripts")
SIZE = 8
PATIENCE = 500  # seconds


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


@contextlib.contextmanager
def checking(budget=120):
    """What `tensortap check` does to a script, done to the block."""
    with api.checking_process(checker := Checker(budget)):
        yield checker


def line_of(report):
    return report.culprit.lines[0].line


def ramp(start=1.0, **keywords):
    return torch.arange(start, start + SIZE, **keywords)


def python(*words, **keywords):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **keywords)
    assert "internal error" not in done.stdout + done.stderr, done.stdout + done.stderr
    return done


def run(*words, **keywords):
    return python("-m", "tensortap", "run", *words, **keywords)


def on_two_ranks(*words):
    """Under torchrun, on the loopback address. A job that hangs fails the test, and is ended."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*launcher, *map(str, words)], env=variables, text=True, **pipes) as job:
        try:
            stdout, stderr = job.communicate(timeout=PATIENCE)
        finally:
            job.terminate()  # which the launcher passes on to its ranks
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)
