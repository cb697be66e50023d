"""What ggml's operations compute, in NumPy. Arrays have four axes, in the reverse of its order."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensortap._compilers.llama import file, library
from tensortap._compilers.llama.file import Weight
from tensortap._core.arrays import Array

Rounding: TypeAlias = Callable[[Array], Array]
VIEWS = ("VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE")
PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
FREQUENCIES = "Frequencies"  # the part of a ROPE that other frameworks keep as a constant
_AT_A_TIME = 1 << 20  # elements of a weight
_NEOX = 2  # the mode of a rotation that pairs the halves of a head, and not neighbours


@dataclass(eq=False)
class Node:
    """A tensor of ggml's graph. One without a `kind` has `data`."""

    name: str
    site: str  # ggml's own name, which may repeat
    kind: str = ""
    sources: Sequence[Node | None] = ()
    type: int = file.F32
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()  # in elements, like a view's `offset` into its source
    offset: int = 0
    params: bytes = b""
    data: Array | Weight | None = None
    is_weight: bool = False
    is_on_host: bool = True
    roundings: list[Rounding] = field(default_factory=list)  # of a product's input, its own first
    is_exact: bool = False  # it rounds nothing on purpose

    @property
    def multiplied(self) -> Weight | None:
        data = self.sources[0].data if self.kind in PRODUCTS and self.sources[0] else None
        return data if isinstance(data, Weight) else None

    def param(self, at: int, dtype: str = "f4") -> Any:
        return np.frombuffer(self.params, dtype)[at].item()

    def rounded(self, x: Array, source: int = 0) -> Array:
        """As its kernel takes what it multiplies with that source."""
        kind = self.sources[source].type  # type: ignore[union-attr]
        return x if self.is_exact else (self.roundings or roundings_for(kind))[0](x)


def _in_eight_bits(block: int, x: Array) -> Array:
    blocks = x.reshape(*x.shape[:-1], -1, block)
    largest = np.abs(blocks).max(-1, keepdims=True)
    scale = (largest / 127).astype(np.float16 if block == 32 else x.dtype)
    levels = np.rint(blocks * (127 / np.where(largest, largest, 1)))
    return np.asarray(levels * scale).reshape(x.shape)


def roundings_for(kind: int) -> list[Rounding]:
    """What a kernel for weights of that type may do to its input. Builds and devices differ."""
    blocks = [x for x in (256, 32) if library.block_size(kind) % x == 0]
    halves = [file.DTYPES[x] for x in (file.F16, file.BF16) if kind != file.F32]
    return [
        *(functools.partial(_in_eight_bits, block) for block in blocks),
        lambda x: x,
        *(functools.partial(lambda to, x: x.astype(to).astype(x.dtype), to) for to in halves),
    ]


def _rows(a: Array | Weight) -> Any:
    return a if isinstance(a, Weight) else a.reshape(-1, a.shape[-1])


def _times(x: Array, a: Array | Weight, matrix: int = 0) -> Array:
    """With one matrix of a weight, which is never unpacked as a whole."""
    step, end = max(_AT_A_TIME // x.shape[-1], 1), (matrix + 1) * a.shape[-2]
    pieces = (_rows(a)[at : min(at + step, end)] for at in range(end - a.shape[-2], end, step))
    columns = x.reshape(-1, x.shape[-1]).T
    return np.hstack([(piece.astype(x.dtype, copy=False) @ columns).T for piece in pieces])


def _for_heads(a: Array, like: Array) -> Array:
    for axis in (0, 1):
        a = a.repeat(like.shape[axis] // a.shape[axis], axis) if a.shape[axis] > 1 else a
    return a


def _mul_mat(node: Node, a: Any, b: Array) -> Array:
    if math.prod(a.shape[:-2]) == 1:
        return np.ascontiguousarray(_times(node.rounded(b), a))
    return np.asarray(node.rounded(b) @ _for_heads(whole(a), b).astype(b.dtype).swapaxes(2, 3))


def _mul_mat_id(node: Node, a: Any, b: Array, ids: Array) -> Array:
    b = np.broadcast_to(node.rounded(b)[0], (*ids.shape[2:], b.shape[-1]))
    found = np.concatenate([_times(b[ids[0, 0] == x], a, x) for x in np.unique(ids).tolist()])
    return np.asarray(found[np.argsort(np.argsort(ids, None, kind="stable"))])


def whole(a: Array | Weight) -> Array:
    return (a.whole() if isinstance(a, Weight) else a).reshape(*[1] * (4 - len(a.shape)), *a.shape)


def _get_rows(node: Node, a: Any, ids: Array) -> Array:
    matrices = np.arange(math.prod(ids.shape[:3])).reshape(*ids.shape[:3], 1)
    return np.asarray(_rows(a)[(matrices * a.shape[-2] + ids).ravel()])


def _set_rows(node: Node, rows: Array, ids: Array, into: Array) -> Array:
    if node.type not in file.DTYPES and not node.is_exact:
        kind = gguf.GGMLQuantizationType(node.type)
        rows = gguf.dequantize(gguf.quantize(rows.astype(np.float32), kind), kind)
    np.put_along_axis(into := into.copy(), _tiled(ids[0][..., None], (*rows.shape[:3], 1)), rows, 2)
    return into


def _view(node: Node, x: Array) -> Array:
    def window(of: Any, start: int) -> Array:
        return as_strided(memory[start:], of.shape, [step * x.itemsize for step in of.strides])

    def extent(of: Any) -> int:
        return int(1 + np.dot(np.maximum(np.subtract(of.shape, 1), 0), of.strides))

    memory = np.zeros(max(extent(node.sources[0]), node.offset + extent(node)), x.dtype)
    window(node.sources[0], 0)[...] = x
    return window(node, node.offset)


def _tiled(x: Array, shape: Sequence[int]) -> Array:
    return np.tile(x, [n // m if m > 1 else 1 for n, m in zip(shape, x.shape, strict=True)])


def _norm(node: Node, x: Array, epsilon: Array) -> Array:
    x = x - x.mean(-1, keepdims=True) if node.kind == "NORM" else x
    return np.asarray(x / np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon))


def _frequencies(node: Node, factors: Any, base: Array, scale: Array, size: Array) -> Array:
    pairs = np.arange(round(float(size)) // 2)
    found = (base ** (-2 / size)) ** pairs / (1 if factors is None else factors.ravel()[pairs])
    if not node.param(7):
        return np.asarray(found * scale)
    # YaRN leaves the fast rotations as they are.
    turns = node.param(4, "i4") / (2 * math.pi * np.array([node.param(9), node.param(10)]))
    low, high = size * np.log(turns) / (2 * math.log(base))
    low, high = (low, high) if node.param(3, "i4") else (np.floor(low), np.ceil(high))
    low, high = max(low, 0), min(high, size - 1)
    kept = (1 - ((pairs - low) / max(high - low, 1e-3)).clip(0, 1)) * node.param(7)
    return np.asarray(found * (scale * (1 - kept) + kept))


def _rope(node: Node, x: Array, positions: Array, frequencies: Array) -> Array:
    if (mode := node.param(2, "i4")) not in (0, _NEOX):
        raise NotImplementedError(f"there is no formula for a ROPE of mode {mode}")
    angles = positions.reshape(-1, 1, 1).astype(x.dtype) * frequencies
    length = node.param(8) * (1 - 0.1 * math.log(node.param(6)) * bool(node.param(7)))
    cos, sin, turned = np.cos(angles) * length, np.sin(angles) * length, x.copy()
    columns = node.param(15, "i4") + np.arange(2 * frequencies.size)
    first, second = columns.reshape((2, -1), order="C" if mode else "F")
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def _soft_max(node: Node, x: Array, mask: Any, sinks: Any, scale: Any) -> Array:
    x, heads = x * scale, np.arange(x.shape[1])
    if mask is not None:
        power = 2 ** int(math.log2(len(heads)))  # the slopes of ALiBi
        steps = np.where(heads < power, heads + 1, heads - power + 0.5) * node.param(1) / power
        x += (0.5**steps)[:, None, None] * _tiled(mask[:, :, : x.shape[2]], x.shape)
    sink = -np.inf if sinks is None else sinks.reshape(-1, 1, 1)
    top = np.maximum(x.max(-1, keepdims=True), sink)
    powers = np.exp(x - top)
    return np.asarray(powers / (powers.sum(-1, keepdims=True) + np.exp(sink - top)))


def _attention(node: Node, q: Array, k: Array, v: Array, mask: Any, *more: Any) -> Array:
    sinks, cells, scale, cap = more
    if cells is not None:  # those of the cache that each sequence has
        k, v = (x[0][:, cells[0, 0]].swapaxes(0, 1) for x in (k, v))
        mask = np.where(cells[0, 0, :, None, None] < 0, -np.inf, mask)
    scores = node.rounded(q, 1) @ _for_heads(k, q).swapaxes(2, 3) * scale
    scores = np.tanh(scores / cap) * cap if cap else scores
    return np.asarray(_soft_max(node, scores, mask, sinks, 1) @ _for_heads(v, q)).swapaxes(1, 2)


def _gated(function: Rounding, node: Node, a: Array, b: Array | None) -> Array:
    gate, up = (a, b) if b is not None else np.split(a, 2, -1)[:: -1 if node.param(1, "i4") else 1]
    return np.asarray(function(gate) * up)


_sigmoid: Rounding = lambda x: 1 / (1 + np.exp(-x))  # noqa: E731
_erf = np.vectorize(math.erf, [float])
_UNARY: dict[str, Rounding] = {
    **{name: getattr(np, name.lower()) for name in ("ABS", "COS", "EXP", "LOG", "SIN", "TANH")},
    **dict(NEG=np.negative, SIGMOID=_sigmoid, SQR=np.square, SQRT=np.sqrt),  # noqa: C408
    "RELU": lambda x: np.maximum(x, 0),
    "SILU": lambda x: x * _sigmoid(x),
    "GELU": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "GELU_ERF": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "GELU_QUICK": lambda x: x * _sigmoid(1.702 * x),
}
_BINARY = {"ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "DIV": np.divide}
_GATES = {"REGLU": "RELU", "SWIGLU": "SILU", "GEGLU": "GELU", "GEGLU_ERF": "GELU_ERF"}
# Each takes its node, an array or None for each source, and then its `SETTINGS`.
OPERATORS: dict[str, Callable[..., Array]] = {
    **{name: lambda node, x: _UNARY[node.kind](x) for name in _UNARY},
    **{name: lambda node, a, b: _BINARY[node.kind](a, _tiled(b, a.shape)) for name in _BINARY},
    **{name: functools.partial(_gated, _UNARY[x]) for name, x in _GATES.items()},
    **dict.fromkeys(VIEWS, _view),
    **dict.fromkeys(("CONT", "DUP", "CPY"), lambda node, x: x),
    **dict.fromkeys(("NORM", "RMS_NORM"), _norm),
    "ADD_ID": lambda node, x, biases, ids: x + biases[0, 0][ids[0]],
    "ARGSORT": lambda node, x: np.argsort(-x if node.param(0, "i4") else x, kind="stable"),
    "CLAMP": lambda node, x: x.clip(node.param(0), node.param(1)),
    "CONCAT": lambda node, a, b: np.concatenate([a, b], 3 - node.param(0, "i4")),
    "FLASH_ATTN_EXT": _attention,
    "GET_ROWS": _get_rows,
    "MUL_MAT": _mul_mat,
    "MUL_MAT_ID": _mul_mat_id,
    "REPEAT": lambda node, x: np.broadcast_to(_tiled(x, node.shape), node.shape),
    "ROPE": _rope,
    FREQUENCIES: _frequencies,
    "SCALE": lambda node, x, scale: x * scale + node.param(1),
    "SET_ROWS": _set_rows,
    "SOFT_MAX": _soft_max,
    "SUM_ROWS": lambda node, x: x.sum(-1),
}
# How many sources an operator takes, where some may be absent.
SOURCES = {FREQUENCIES: 1, "SOFT_MAX": 3, "FLASH_ATTN_EXT": 6, **dict.fromkeys(_GATES, 2)}
# The parameters that come from the file's metadata, by their positions.
SETTINGS = {
    "NORM": {0: "attention.layer_norm_epsilon"},
    "RMS_NORM": {0: "attention.layer_norm_rms_epsilon"},
    FREQUENCIES: {5: "rope.freq_base", 6: "1 / rope.scaling.factor", 1: "rope.dimension_count"},
    "SCALE": {0: "scale"},
    "SOFT_MAX": {0: "attention.scale"},
    "FLASH_ATTN_EXT": {0: "attention.scale", 2: "attn_logit_softcapping"},
}
