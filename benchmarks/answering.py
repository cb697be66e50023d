"""How soon `tensortap check` answers, for a fault that is buried in a real model."""

import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import Row

BURIED = Path(__file__).with_name("buried.py")
_COMPILE_AND_RUN = """\
import sys, torch
from benchmarks import buried
model, inputs = getattr(buried, sys.argv[1])()
with torch.no_grad():
    torch.compile(model)(**inputs)
print("done")
"""


def buried(name):
    cold = next(at for line, at in _timed("-c", _COMPILE_AND_RUN, name) if line == "done\n")
    shown = _timed("-m", "tensortap", "check", f"{BURIED}:{name}", "--budget=600")

    def until(text):
        return next((at for line, at in shown if text in line), math.inf) / cold

    return [
        Row("inductor: the faulty line", name, until("# culprit"), 2, f"{cold:.0f} s"),
        Row("inductor: a workaround", name, until("verified workaround"), 3),
        Row("inductor: the whole report", name, until("FAULT")),
    ]


def _timed(*words):
    """Each line that a new Python with an empty cache prints, and the seconds until then."""
    command, start = [sys.executable, "-u", *map(str, words)], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
        with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
            return [(line, time.perf_counter() - start) for line in process.stdout]
