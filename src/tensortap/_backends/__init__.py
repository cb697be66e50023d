"""The back ends, and the choice among them. Each is imported when it is first used.

A back end is a package here whose `subject` module has
`open_subject(model, call, options, backward) -> Subject`.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tensortap._core import frameworks
from tensortap._core.errors import Error
from tensortap._core.subject import Call, Subject

Kind: TypeAlias = Literal["PyTorch", "ONNX", "Relax"]

# The first is the default.
_BACKENDS_FOR: Mapping[Kind, tuple[str, ...]] = {
    "PyTorch": ("inductor", "fx", "onnxruntime", "tvm"),
    "ONNX": ("onnxruntime", "tvm"),
    "Relax": ("tvm",),
}
_FRAMEWORK_OF = {"inductor": "torch", "fx": "torch", "onnxruntime": "onnxruntime", "tvm": "tvm"}
_KIND_OF_FILE: Mapping[str, Kind] = {".onnx": "ONNX", ".pt2": "PyTorch"}


def kind_of(model: Any) -> Kind:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if path.suffix.lower() not in _KIND_OF_FILE:
            raise Error(f"{path} is no model file that can be read. Give a .onnx or .pt2 file.")
        return _KIND_OF_FILE[path.suffix.lower()]
    classes = {(c.__module__.partition(".")[0], c.__name__) for c in type(model).__mro__}
    if any(name == "ModelProto" for _, name in classes):
        return "ONNX"
    if ("tvm", "IRModule") in classes:
        return "Relax"
    if callable(model) and not isinstance(model, type):
        return "PyTorch"
    raise Error(
        f"A {type(model).__name__} is no model. Give a PyTorch module or function, an "
        "ExportedProgram, an ONNX model, a Relax IRModule, or a path to a .onnx or .pt2 file."
    )


def open_subject(
    model: Any, call: Call, backend: str | None, options: Mapping[str, Any] | None, backward: bool
) -> Subject:
    kind = kind_of(model)
    choices = _BACKENDS_FOR[kind]
    name = choices[0] if backend is None else backend
    if name not in choices:
        raise Error(f"{name!r} is no backend for this {kind} model. Choose: {', '.join(choices)}.")
    if options is not None and not isinstance(options, Mapping):
        raise Error(f"options must be a mapping, not {type(options).__name__}.")
    if backward and _FRAMEWORK_OF[name] != "torch":
        raise Error(f"{name} computes no gradients. Leave out backward, or choose inductor.")
    frameworks.require(_FRAMEWORK_OF[name])
    try:
        module = importlib.import_module(f"tensortap._backends.{name}.subject")
    except ModuleNotFoundError as error:
        raise frameworks.missing(error.name or name, error) from error
    subject: Subject = module.open_subject(model, call, dict(options or {}), backward)
    return subject
