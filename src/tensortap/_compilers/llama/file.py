"""The tensors of a file, which are read from it a few rows at a time."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from tensortap._compilers.llama import library
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.files import require_file

F32, F16, BF16 = 0, 1, 30
_PLAIN = {F32: "f4", F16: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8"}
DTYPES = {key: np.dtype(x) for key, x in {**_PLAIN, BF16: ml_dtypes.bfloat16}.items()}
_SIGNIFICANT_BITS = {F32: 24, F16: 11, BF16: 8}
ROUNDED = {kind.value for kind in gguf.GGMLQuantizationType} - DTYPES.keys() | {*_SIGNIFICANT_BITS}


def numbers(data: Array, kind: int) -> Array:
    """What rows of bytes of a ggml type stand for."""
    if kind in DTYPES:
        return np.asarray(data.view(DTYPES[kind]))
    return np.asarray(gguf.dequantize(np.ascontiguousarray(data), gguf.GGMLQuantizationType(kind)))


def row_bytes(kind: int, width: int) -> int:
    return int(width // library.block_size(kind) * library.type_size(kind))


@dataclass(frozen=True)
class Weight:
    """A tensor of the file. As an array of rows it is a `RoundedWeight`."""

    path: Path
    offset: int
    kind: int
    shape: tuple[int, ...]

    @property
    def block(self) -> int:
        return int(library.block_size(self.kind))

    @property
    def bits(self) -> int:
        """The number in its type's name, less one where levels are few or unevenly spaced."""
        name = library.type_name(self.kind).decode()
        uneven = name.startswith("tq") or "fp" in name
        return _SIGNIFICANT_BITS.get(self.kind) or int(re.findall(r"\d", name)[0]) - uneven

    def data(self) -> Array:
        """A mapping of its own, so that what was read does not stay in memory."""
        shape = math.prod(self.shape[:-1]), row_bytes(self.kind, self.shape[-1])
        return np.asarray(np.memmap(self.path, np.uint8, "r", self.offset, shape))

    def __getitem__(self, rows: Any) -> Array:
        return numbers(self.data()[rows], self.kind)

    def whole(self) -> Array:
        return np.array(self[:], copy=self.kind in DTYPES).reshape(self.shape)


@contextlib.contextmanager
def _header(path: Path) -> Iterator[int]:
    def read() -> int:
        if not (found := library.open_header(os.fsencode(path), library.InitParams(True))):
            raise library.logged(f"{path} is not a whole GGUF file. Download or convert it again")
        return int(found)

    require_file(path)
    header = library.guarded(read, f"llama.cpp cannot read {path}")
    try:
        yield header
    finally:
        library.free_header(header)


def _weights_in(path: Path) -> Iterator[tuple[str, Weight]]:
    with _header(path) as header:
        for at in range(library.tensor_count(header)):
            sizes = library.tensor_sizes(header, at)[:4]
            shape = tuple(sizes[: max((x + 1 for x in range(4) if sizes[x] > 1), default=1)][::-1])
            offset = library.data_offset(header) + library.tensor_offset(header, at)
            weight = Weight(path, offset, library.tensor_type(header, at), shape)
            name = library.tensor_name(header, at).decode(errors="replace")
            if offset + row_bytes(weight.kind, math.prod(shape)) > path.stat().st_size:
                raise Error(f"{path} is cut short, in {name}. Download or convert it again.")
            yield name, weight


def data_files(path: Path) -> list[Path]:
    """The other parts of a model that is split."""
    pattern = re.sub(r"-00001(-of-\d{5}\.gguf)$", r"-?????\1", glob.escape(path.name))
    return sorted(set(path.parent.glob(pattern)) - {path})


def weights_of(path: Path) -> dict[str, Weight]:
    return {name: x for part in (path, *data_files(path)) for name, x in _weights_in(part)}


def save_with(path: Path, halves: Mapping[str, Array], folder: Path) -> Path:
    """Write a copy in which some tensors have these numbers, as F16."""
    for part in (path, *data_files(path)):
        weights, copy = dict(_weights_in(part)), folder / part.name
        with _header(part) as header:
            for name in weights.keys() & halves:
                library.set_tensor_type(header, name.encode(), F16)
            if not library.write_header(header, os.fsencode(copy), True):
                raise Error(f"A copy of {part.name} cannot be written to {folder}.")
            with copy.open("r+b") as file:
                start = file.seek(0, os.SEEK_END)
                for at, (name, weight) in enumerate(weights.items()):
                    file.seek(start + library.tensor_offset(header, at))
                    (halves[name].astype("f2") if name in halves else weight.data()).tofile(file)
    return folder / path.name


def quantizer_arguments(weights: Mapping[str, Weight], kept: list[str]) -> str:
    """Those with which `llama-quantize` writes the same as `save_with`."""
    types = dict.fromkeys(kept, F16)
    # A mixed recipe counts the layers that it chooses a type for, so one less would shift the rest.
    for role in dict.fromkeys(re.sub(r"^\w+\.\d+", "", name) for name in kept):
        alike = {name: x.kind for name, x in weights.items() if name.endswith(role)}
        if role.startswith(".") and len(set(kinds := list(alike.values()))) > 1:
            usual = max(kinds, key=kinds.count)
            types |= {k: x for k, x in alike.items() if x != usual and k not in kept}
            types[role] = usual
    # Each is a pattern, and that of the output would match the attention's too.
    found = (f"{name}={library.type_name(kind).decode()}" for name, kind in types.items())
    return " ".join(f"--tensor-type {'^' * x.startswith('output.')}{x}" for x in found)
