"""Reading the arrays in an input file. No reader here runs code from the file."""

from __future__ import annotations

import json
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensortap._cli.sizes import MOST_AXES
from tensortap._core import arrays, registry
from tensortap._core.arrays import Array
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.files import require_file
from tensortap._core.text import listing
from tensortap._recording import tensors

_Contents: TypeAlias = list[tuple[str | None, Any]]
_POSITIONAL_KEY = re.compile(r"arr_[0-9]+")


@dataclass(frozen=True)
class Given:
    """One array in an input file."""

    name: str | None
    content: Any  # an array, or nested lists of Python's numbers, which have no dtype
    path: Path

    @property
    def label(self) -> str:
        return str(self.path) if self.name is None else f"{self.name!r} in {self.path}"

    def to_array(self) -> Array:
        if arrays.is_array(self.content):
            return arrays.to_numpy(self.content)
        depth, first = 0, self.content
        while isinstance(first, list | tuple) and first and depth <= MOST_AXES:
            depth, first = depth + 1, first[0]
        if depth > MOST_AXES:
            raise Error(_too_deep(self.path))
        try:
            return np.array(self.content)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Error(f"{self.label} is not an array: its lists differ in length.") from error


def read(argument: str) -> list[Given]:
    """The arrays of `FILE`, or the one array of `NAME=FILE`."""
    name, _, rest = argument.partition("=")
    is_named = bool(name and rest) and not Path(argument).exists()
    path = Path(rest if is_named else argument)
    require_file(path)
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise Error(f"{path} is not an input file that can be read. Give {listing(list(READERS))}.")
    damaged = f"{path} is damaged, or is not a {path.suffix.lower()} file"
    # Each library has errors of its own for a damaged file.
    with reworded(lambda error: Error(f"{damaged} ({first_line(error)}). Save it again.")):
        contents = reader(path)
    if not contents:
        raise Error(f"{path} holds no array.")
    if is_named and len(contents) > 1:
        raise Error(
            f"{path} holds {len(contents)} arrays, but {name!r} takes one. Leave the name out."
        )
    return [Given(name if is_named else key, content, path) for key, content in contents]


def _numpy(path: Path) -> _Contents:
    with path.open("rb") as file:
        if file.read(4) not in (b"\x93NUM", b"PK\x03\x04", b"PK\x05\x06"):
            raise ValueError("it has no NumPy header")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [(None, loaded)]
            named = [key for key in loaded.files if not _POSITIONAL_KEY.fullmatch(key)]
            unnamed = sorted(set(loaded.files) - set(named), key=lambda key: (len(key), key))
            return [*((None, loaded[key]) for key in unnamed), *((x, loaded[x]) for x in named)]
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise Error(
                f"{path} holds pickled Python objects, which could run code and are not read. "
                "Save plain arrays, as with np.savez(path, **inputs)."
            ) from error


def _safetensors(path: Path) -> _Contents:
    return list(tensors.read_all(path.read_bytes()).items())


def _torch(path: Path) -> _Contents:
    torch = registry.require("torch")
    if zipfile.is_zipfile(path) and any("constants.pkl" in x for x in _members(path)):
        raise Error(f"{path} is a TorchScript archive, not inputs. Save tensors with torch.save.")
    try:
        with path.open("rb") as file:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Error(
            f"{path} is damaged, or holds pickled objects that could run code. It is loaded with "
            "weights_only=True: save a tensor, or a plain tuple or dict of tensors."
        ) from error
    if isinstance(loaded, Mapping):
        return [(str(key), value) for key, value in loaded.items()]
    if isinstance(loaded, list | tuple) and any(map(arrays.is_array, loaded)):
        return [(None, value) for value in loaded]
    return [(None, loaded)]


def _members(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _onnx_tensor(path: Path) -> _Contents:
    onnx = registry.require("onnx")
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise Error(
            f"{path} points to external data, which is not read. Save the data in the file."
        )
    return [(tensor.name or None, onnx.numpy_helper.to_array(tensor))]


def _json(path: Path) -> _Contents:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, uses in Counter(key for key, _ in pairs).items() if uses > 1]:
            raise Error(f"{path} gives {twice[0]!r} twice. Keep one.")
        return dict(pairs)

    try:
        # From bytes, so that a byte-order mark and UTF-16 are recognized.
        loaded = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        rest = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        found = repr(rest) if rest else "the end"
        raise Error(
            f"{path} is not valid JSON at {place}: {error.msg}, but found {found}. "
            "JSON has no comments, trailing commas or single quotes."
        ) from error
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not in UTF-8 or UTF-16. Save it as UTF-8.") from error
    except RecursionError as error:
        raise Error(_too_deep(path)) from error
    return list(loaded.items()) if isinstance(loaded, dict) else [(None, loaded)]


def _too_deep(path: Path) -> str:
    return f"{path} is nested too deeply. The limit is {MOST_AXES} levels."


READERS: Mapping[str, Callable[[Path], _Contents]] = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".safetensors": _safetensors,
    ".pt": _torch,
    ".pth": _torch,
    ".pb": _onnx_tensor,
    ".json": _json,
}
