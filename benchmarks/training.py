"""The steps of a training script under `check`, and judged by `run`."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import Row
from benchmarks.models import MODELS

SCRIPT = str(Path(__file__).with_name("train.py"))
STEPS = {"distilgpt2": 20, "SmolLM2": 8}
COMMANDS = {
    "check": ["-m", "tensortap", "check", SCRIPT, "--"],
    "run --check-every 1": ["-m", "tensortap", "run", "--check-every", "1", SCRIPT],
}


def checked(name):
    plain, rows = _train([SCRIPT], name), []
    for title, command in COMMANDS.items():
        steps, half = _train(command, name), STEPS[name] // 2
        unequal = sum(a["loss"] != b["loss"] for a, b in zip(steps, plain, strict=True))
        seconds = f"{_seconds(steps):.1f} s against {_seconds(plain):.1f} s"
        peaks = steps[-1]["peak"], plain[-1]["peak"]
        gigabytes = " against ".join(f"{peak / 2**20:.1f} GB" for peak in peaks)
        rows += [
            Row(f"{title}: training step", name, _seconds(steps) / _seconds(plain), 6, seconds),
            Row(f"{title}: peak memory", name, peaks[0] / peaks[1], 2, gigabytes),
            Row(f"{title}: the same, against half way", name, peaks[0] / steps[half]["peak"], 1.05),
            Row(f"{title}: losses with other bits", name, unequal, 0),
        ]
    return rows


def _seconds(steps):
    """The mean, without the step that compiles."""
    return statistics.mean(step["seconds"] for step in steps[1:])


def _train(command, name):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "steps.json")
        words = [sys.executable, *command, MODELS[name][0], str(STEPS[name]), str(log)]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode or "inconclusive" in done.stderr:
            raise RuntimeError(done.stdout + done.stderr)
        return json.loads(log.read_text())
