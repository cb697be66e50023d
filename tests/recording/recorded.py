"""Making recordings for tests."""

from __future__ import annotations

import runpy
from pathlib import Path

import numpy as np

import tensortap as tt
from tensortap._recording.writer import Writer

FIXTURE = Path(__file__).parent / "version-1"


def event(name="x", value=None, index=0, call=0, phase="forward"):
    step = tt.Step(index, name, (name,), ("op",), phase=phase, _code=f"{name} = op()")
    return tt.Event(name, np.arange(4.0) + call if value is None else value, step, call)


def write(folder, events, keep=True, **settings):
    with Writer(folder, **settings) as writer:
        for each in events:
            writer.add(each, keep)
    return Path(folder)


def record(folder, source, builder="build", backend="fx", keep=True, calls=1, **run):
    """Record a model's source, saved as `model.py` in a folder of its own."""
    file = Path(f"{folder}-source", "model.py")
    file.parent.mkdir()
    file.write_text(source)
    model, inputs = runpy.run_path(str(file), run_name=f"recorded_{Path(folder).name}")[builder]()
    program = tt.load(model, inputs, backend=backend)
    with Writer(folder) as writer:
        for _ in range(calls):
            program.run(on_event=lambda event: writer.add(event, keep), copy=False, **run)
    return Path(folder)


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
