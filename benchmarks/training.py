"""The steps of a training script under `check`, judged by `run`, and recorded in eager."""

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
# The words of each, and its aim for a step.
COMMANDS = {
    "check": (["check", SCRIPT, "--"], 6),
    "run --check-every 1": (["run", "--check-every", "1", SCRIPT], 6),
    "run --nan": (["run", "--nan", SCRIPT], 1.15),
}


def checked(name):
    plain, rows = _train([SCRIPT], name), []
    for title, (words, limit) in COMMANDS.items():
        steps, half = _train(["-m", "tensortap", *words], name), STEPS[name] // 2
        unequal = sum(a["loss"] != b["loss"] for a, b in zip(steps, plain, strict=True))
        seconds = f"{_seconds(steps):.1f} s against {_seconds(plain):.1f} s"
        peaks = steps[-1]["peak"], plain[-1]["peak"]
        gigabytes = " against ".join(f"{peak / 2**20:.1f} GB" for peak in peaks)
        rows += [
            Row(f"{title}: compiled step", name, _seconds(steps) / _seconds(plain), limit, seconds),
            Row(f"{title}: peak memory", name, peaks[0] / peaks[1], 2, gigabytes),
            Row(f"{title}: the same, against half way", name, peaks[0] / steps[half]["peak"], 1.05),
            Row(f"{title}: losses with other bits", name, unequal, 0),
        ]
    return rows


def recorded(name):
    """Each command runs between two plain runs, whose mean it is held to."""
    rows, half = [], STEPS[name] // 2
    before = _train([SCRIPT], name, "eager")
    with tempfile.TemporaryDirectory() as folder:
        for title, words, how, limit in [
            ("run --eager --record", ["--eager", "--record", folder], "eager", 1.5),
            ("run --nan", ["--nan"], "eager", 1.15),
            ("DebugMode with hashes", [], "debug", None),
        ]:
            steps = _train([*["-m", "tensortap", "run"] * bool(words), *words, SCRIPT], name, how)
            plain, before = before, _train([SCRIPT], name, "eager")
            seconds = _seconds(steps), (_seconds(plain) + _seconds(before)) / 2
            remark = "{:.2f} s against {:.2f} s".format(*seconds)
            peak = steps[-1]["peak"]
            unequal = sum(a["loss"] != b["loss"] for a, b in zip(steps, plain, strict=True))
            rows += [
                Row(f"{title}: eager step", name, seconds[0] / seconds[1], limit, remark),
                Row(f"{title}: peak memory", name, peak / plain[-1]["peak"], limit and 1.15),
            ]
            rows += [
                Row(f"{title}: the same, against half way", name, peak / steps[half]["peak"], 1.05),
                Row(f"{title}: losses with other bits", name, unequal, 0),
            ] * bool(limit)
        size = sum(x.stat().st_size for x in Path(folder).rglob("*") if x.is_file())
    return [*rows, Row("run --eager --record: MB a step", name, size / STEPS[name] / 1e6, 1)]


def _seconds(steps):
    """The mean, without the step that compiles."""
    return statistics.mean(step["seconds"] for step in steps[1:])


def _train(command, name, *how):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "steps.json")
        words = [sys.executable, *command, MODELS[name][0], str(STEPS[name]), str(log), *how]
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode or "inconclusive" in done.stderr:
            raise RuntimeError(done.stdout + done.stderr)
        return json.loads(log.read_text())
