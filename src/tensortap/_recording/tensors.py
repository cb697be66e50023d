"""Arrays of any dtype as safetensors, which needs no framework and runs no code."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of its dtypes)
import numpy as np
import safetensors
import safetensors.numpy

from tensortap._core.arrays import Array
from tensortap._core.errors import first_line
from tensortap._recording.decoding import Malformed

_KEY, _CHECKSUM = "value", "crc32"
# What every release of safetensors writes. Any other dtype is stored as its bytes.
_WRITTEN = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}
_READ = {
    **_WRITTEN,
    "C64": "complex64",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


def read_all(content: bytes) -> dict[str, Array]:
    """Every tensor of a safetensors file. The library's NumPy reader would reject float8."""
    try:
        entries = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise Malformed(str(error)[:200]) from error
    tensors = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        if entry["dtype"] not in _READ:
            raise Malformed(f"NumPy has no dtype for {entry['dtype']}")
        try:
            flat = np.frombuffer(entry["data"], _READ[entry["dtype"]])
            tensors[name] = flat.reshape(entry["shape"])
        except ValueError as error:
            raise Malformed(first_line(error)) from error
    return tensors


def require_whole(path: Path) -> None:
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise Malformed(str(error)[:200]) from error


def pack(array: Array) -> bytes:
    if array.dtype.kind in "OSU":
        texts = [item.decode("latin-1") if isinstance(item, bytes) else item for item in array.flat]
        array = np.frombuffer(json.dumps(texts, default=str).encode(), np.uint8)
    # The library writes memory as it lies, whatever the strides and the byte order say.
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    array = np.asarray(array, native, order="C")
    if array.dtype.name not in _WRITTEN.values():
        array = array.reshape(-1).view(np.uint8)
    return safetensors.numpy.save({_KEY: array}, {_CHECKSUM: _checksum(array)})


def _checksum(array: Array) -> str:
    return f"{zlib.crc32(array.reshape(-1).view(np.uint8).data):08x}"


def unpack(content: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    stored = read_all(content).get(_KEY)
    if stored is None:
        raise Malformed(f"it has no tensor named {_KEY!r}")
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    if (header.get("__metadata__") or {}).get(_CHECKSUM) not in (None, _checksum(stored)):
        raise Malformed("its numbers do not have the checksum that was written with them")
    try:
        if dtype.startswith(("object", "str", "bytes", "<U", ">U", "|S")):
            return np.array(json.loads(stored.tobytes()), object).reshape(shape)
        if stored.dtype == np.uint8 and dtype not in _WRITTEN.values():
            stored = stored.view(_named(dtype))
        return stored.reshape(shape)
    except (ValueError, TypeError, RecursionError) as error:
        raise Malformed(f"it does not hold a {dtype}{list(shape)} tensor") from error


def known_dtype(name: str) -> np.dtype[Any] | None:
    """Looked up and not parsed, since NumPy would also read a description of a structure."""
    kind = np.sctypeDict.get(name)
    return None if kind is None else np.dtype(kind)


def _named(name: str) -> np.dtype[Any]:
    dtype = known_dtype(name)
    if dtype is None:
        raise Malformed(f"{name!r} is not a dtype that NumPy or ml_dtypes knows")
    return dtype
