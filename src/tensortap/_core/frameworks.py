"""Importing the optional frameworks."""

from __future__ import annotations

import importlib
from types import ModuleType

from tensortap._core.errors import Error, first_line

_EXTRAS = {
    "torch": "torch",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "tvm": "tvm",
}


def require(package: str) -> ModuleType:
    """Import a framework, or say which extra installs it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise missing(package, error) from error


def missing(package: str, error: ImportError) -> Error:
    """The error for a failed import, with the remedy if an extra of ours has the package."""
    extra = _EXTRAS.get(package.partition(".")[0])
    remedy = f" Install it with the [{extra}] extra: pip install 'tensortap[{extra}]'"
    return Error(f"{package} cannot be imported ({first_line(error)}).{remedy if extra else ''}")
