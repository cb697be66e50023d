"""`tensortap get`."""

from __future__ import annotations

import argparse
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from tensortap._cli import model, status, terminal
from tensortap._cli.outputs import require_writable
from tensortap._core import arrays, files, progress
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.lines import source_text
from tensortap._core.text import printable
from tensortap._observe.statistics import statistics
from tensortap._program import Program, caveat_on, internals_of, name_of
from tensortap._report import trace

_INDEX = re.compile(r"-?[0-9]{1,18}")
_MOST_ELEMENTS_SHOWN = 64
_EPILOG = """\
examples:
  tensortap get model.py:build hidden               by a name that `tensortap trace` lists
  tensortap get model.onnx 12 -o value.npy          by the index of a step, from 0"""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "get",
        help="show or save one value from inside a compiled model",
        description="Run a compiled model as far as one value, and show or save that value.",
        epilog=_EPILOG,
    )
    parser.set_defaults(handler=get)
    model.add_arguments(parser)
    parser.add_argument("value", metavar="NAME_OR_INDEX", help="a value's name or a step's index")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE.npy", help="save the value")


def get(arguments: argparse.Namespace) -> int:
    output: Path | None = arguments.output
    if output and output.suffix.lower() != ".npy":
        raise Error(f"Cannot write {output}: a value is saved as .npy. End the name with .npy.")
    require_writable(output, inputs=model.files_of(arguments))
    with terminal.stdout_diverted(), progress.shown():
        loaded = model.load(arguments)
        program = loaded.program()
        notes = list(loaded.notes)
        name = _name(program, arguments.value, notes)
        notes += filter(None, [caveat_on(program)])
        progress.announce(f"running as far as {name}")
        array = arrays.to_numpy(program.get_output(name))
    if not any(name in step.values for step in program.steps):
        notes.append("It was fused away, and is recomputed from its kernel's real inputs.")
    if output:
        _save(array, output, notes)
    terminal.show([*_summary(program, name, array), *trace.notes(notes)])
    return status.SUCCESS


def _name(program: Program, text: str, notes: list[str]) -> str:
    if not _INDEX.fullmatch(text):
        return text
    _, catalog = internals_of(program)
    if any(known.name == text for known in catalog.candidates):
        notes.append(f"A value is named {text}, so that is not read as the index of a step.")
        return text
    return name_of(program, int(text))


def _summary(program: Program, name: str, array: Array) -> Iterator[Text]:
    _, catalog = internals_of(program)
    origin = next(known for known in catalog.candidates if known.name == name)
    place = [str(line) for line in origin.lines[:1]] + [f"in {origin.module}"] * bool(origin.module)
    described = f"  {arrays.describe(array)}  {printable(', '.join(place))}".rstrip()
    yield Text.assemble((printable(name), "bold"), described)
    for line in origin.lines[:1]:
        if code := source_text(line):
            yield Text.assemble((f"    {line.line} |  ", "dim"), printable(code))
    found = statistics(array)
    low, high, mean = map(trace.number, (found.low, found.high, found.mean))
    yield Text(f"min {low}, max {high}, mean {mean}, NaN {found.nans:,}, inf {found.infinities:,}")
    elements = np.array2string(
        _standard(array), max_line_width=100, precision=5, threshold=_MOST_ELEMENTS_SHOWN
    )
    yield from (Text(printable(line)) for line in elements.split("\n"))


def _standard(array: Array) -> Array:
    """In a dtype that NumPy knows by itself. Nothing is lost."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.isbuiltin != 2:
        return array
    if arrays.float_info(array.dtype) is None:
        return array.astype(np.int8)
    return array.astype(np.complex64 if "complex" in array.dtype.name else np.float32)


def _save(array: Array, path: Path, notes: list[str]) -> None:
    saved, content = _standard(array), io.BytesIO()
    np.save(content, saved, allow_pickle=False)
    files.write(path, content.getvalue())
    if array.dtype.isbuiltin == 2:
        notes.append(f".npy has no {array.dtype.name}, so it is saved exactly as {saved.dtype}.")
    terminal.remark(f"Wrote {path}.")
