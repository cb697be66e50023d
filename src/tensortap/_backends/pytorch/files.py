"""Reading `.pt2` files."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import torch

from tensortap._core import arrays
from tensortap._core.errors import Error, first_line
from tensortap._core.specs import InputSpec


def load_exported(path: Path) -> Any:
    """The `ExportedProgram` in a file. Loading one can run code, like importing a module."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
            if not start:
                raise Error(f"{path} is empty. Save the model again with torch.export.save.")
            if start.startswith(b"version https://git-lfs"):
                raise Error(f"{path} is a Git LFS pointer, not a model. Run: git lfs pull")
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is truncated or is no .pt2 archive. Copy or save it again.")
            file.seek(0)
            return torch.export.load(file)
    except Error:
        raise
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:
        raise Error(
            f"{path} cannot be loaded by torch {torch.__version__} ({first_line(error)}). "
            "Save it again with torch.export.save."
        ) from error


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
