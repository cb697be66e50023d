"""Reading `.pt2` files."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tensortap._core import arrays
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.files import require_file
from tensortap._core.inputs import InputSpec
from tensortap._models.pytorch import embedded_code

_TENSORS_ONLY = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


def load_exported(path: Path) -> Any:
    """The `ExportedProgram` in a file. One that needs code from the file is refused."""
    require_file(path)
    if not zipfile.is_zipfile(path):
        raise Error(f"{path} is truncated or is not a .pt2 archive. Copy or save it again.")

    def describe(error: Exception) -> Error:
        return Error(
            f"{path} cannot be loaded by torch {torch.__version__} ({first_line(error)}). "
            "Save it again with torch.export.save."
        )

    with (
        reworded(describe),
        without_python(path),
        _raising_logged_errors(),
        # An archive may hold a compiled package beside the program, which torch would load too.
        mock.patch("torch.export.pt2_archive._package._load_aoti"),
    ):
        return torch.export.load(path)


@contextlib.contextmanager
def without_python(path: Path) -> Iterator[None]:
    """A block in which torch loads the archive at `path`, and runs no Python that it holds."""

    def refusal(what: str) -> Error:
        return Error(
            f"{path} is not loaded, since it could run code: it has {what}. If you trust it, load "
            "it in a builder, and give that as file.py:build:\n"
            "    def build():\n"
            f"        program = torch.export.load({str(path)!r})\n"
            "        return program, program.example_inputs[0]"
        )

    if found := next(embedded_code.found_in(path), None):
        raise refusal(found)
    try:
        with mock.patch.dict(os.environ, _TENSORS_ONLY):
            yield
    except pickle.UnpicklingError as error:
        raise refusal("pickled objects among its sample inputs, weights or constants") from error


@contextlib.contextmanager
def _raising_logged_errors() -> Iterator[None]:
    """torch logs the real cause with its traceback, tries an older format, and raises vaguely."""
    causes: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logger = logging.getLogger("torch.export")
    logger.addFilter(keep)
    try:
        yield
    except Exception as error:
        if causes:
            raise causes[0] from error
        raise
    finally:
        logger.removeFilter(keep)


def input_specs(program: Any) -> list[InputSpec]:
    """The tensors that an exported program takes, in the order of its flattened arguments."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    examples = {
        name: nodes[name].meta["val"]
        for name in program.graph_signature.user_inputs
        if name in nodes and isinstance(nodes[name].meta.get("val"), torch.Tensor)
    }
    return [
        InputSpec(
            name,
            arrays.to_numpy(torch.empty(0, dtype=example.dtype)).dtype,
            tuple(size if isinstance(size, int) else str(size) for size in example.shape),
        )
        for name, example in examples.items()
    ]


def device_of(model: Any) -> torch.device:
    """Where a model takes its inputs: as it was exported, or else beside its weights."""
    if isinstance(model, torch.export.ExportedProgram):
        inputs = model.graph.find_nodes(op="placeholder")
        tensors = [node.meta.get("val") for node in reversed(inputs)]
    else:
        owner = getattr(model, "__self__", model)
        is_module = isinstance(owner, torch.nn.Module)
        tensors = [*owner.parameters(), *owner.buffers()] if is_module else []
    devices = (x.device for x in tensors if isinstance(x, torch.Tensor))
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
