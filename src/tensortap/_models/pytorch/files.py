"""Reading `.pt2` files."""

from __future__ import annotations

import contextlib
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensortap._core import arrays
from tensortap._core.errors import Error, first_line
from tensortap._core.files import require_file
from tensortap._core.inputs import InputSpec


def load_exported(path: Path) -> Any:
    """The `ExportedProgram` in a file. Loading one can run code, like importing a module."""
    require_file(path)
    if not zipfile.is_zipfile(path):
        raise Error(f"{path} is truncated or is not a .pt2 archive. Copy or save it again.")
    try:
        with path.open("rb") as file, _raising_logged_errors():
            return torch.export.load(file)
    except Exception as error:
        raise Error(
            f"{path} cannot be loaded by torch {torch.__version__} ({first_line(error)}). "
            "Save it again with torch.export.save."
        ) from error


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
