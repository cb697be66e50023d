"""The nodes that llama.cpp makes for a call, as a first run of it shows them."""

from __future__ import annotations

import ctypes
from collections import defaultdict, deque

import numpy as np

from tensortap._compilers.llama import file, library, operators
from tensortap._compilers.llama.library import Tensor
from tensortap._compilers.llama.operators import Node
from tensortap._compilers.llama.runtime import Runtime
from tensortap._core.arrays import Array
from tensortap._core.graph import UnusedNames
from tensortap._models.sequences import TokenCalls

_IS_COMPUTED = 16  # the flag that a branch which is not taken lacks
_TRIED = 64  # elements of a product, which show how its kernel rounds the input
_RESULT = b"result_output"


def value_at(address: int) -> Array:
    """A tensor's numbers, with four axes. Where it can, the array shows the tensor's own memory."""
    tensor, size = Tensor.from_address(address), library.nbytes(address)
    if size and library.is_host(tensor.buffer):
        memory = (ctypes.c_char * size).from_address(tensor.data)
    else:
        library.tensor_get(address, memory := (ctypes.c_char * size)(), 0, size)
    shape, strides, data = tensor.ne[::-1], tensor.nb[::-1], memoryview(memory).toreadonly()
    if dtype := file.DTYPES.get(tensor.type):
        return np.ndarray(shape, dtype, data, 0, strides if size else None)
    shape[-1], strides[-1] = file.row_bytes(tensor.type, shape[-1]), 1
    return file.numbers(np.ndarray(shape, np.uint8, data, 0, strides), tensor.type)


class JoinedGraph:
    """All graphs of a call as one, in which a node that reads the cache reads its last writer."""

    def __init__(self, runtime: Runtime, tokens: TokenCalls) -> None:
        self.tokens, self._weights = tokens, runtime.weights
        self.nodes: list[Node] = []  # with the tensors that no node computes
        self.asked: list[Node | None] = []  # in the callback's order; None has no value to show
        self.results: list[Node] = []
        self._names = UnusedNames(())
        self._known: dict[int | str, Node] = {}  # by address, for one graph; a weight by its name
        self._writers: dict[int, Node] = {}
        self._roundings: dict[object, list[operators.Rounding]] = {}
        self._rows: list[int] = []  # a hash of each row of the results
        logits = runtime.guarded(tokens, self._on_node)
        # llama.cpp may take the sequences of a batch in any order, and in pieces.
        places = defaultdict[int, deque[int]](deque)
        for at, row in list(enumerate(self._rows))[-len(logits) :]:
            places[row].append(at)
        try:
            self.order = [places[hash(row.tobytes())].popleft() for row in logits]
        except IndexError:
            raise library.unsupported(f"no node holds the logits of {runtime.path}") from None

    def _on_node(self, address: int, asks: bool) -> bool:
        tensor = Tensor.from_address(address)
        if not asks:
            return self._after(address, tensor)
        if library.name_address(address) != address + Tensor.name.offset:
            raise library.unsupported("its ggml_tensor has other fields")
        if not tensor.flags & _IS_COMPUTED:
            self.asked.append(None)
            return False
        sources = [self._source(x) if x else None for x in tensor.src]
        node = self._add(address, library.op_desc(address).decode(), sources)
        # A weight may be repacked, and then cannot be read.
        node.is_weight = bool(tensor.view_src and self._source(tensor.view_src).is_weight)
        self.asked.append(None if node.is_weight else node)
        if node.kind in operators.VIEWS:
            offset = tensor.view_offs - Tensor.from_address(tensor.src[0]).view_offs
            node.offset = offset * library.block_size(node.type) // library.type_size(node.type)
        elif tensor.view_src and library.nbytes(address) == library.nbytes(tensor.view_src):
            self._known[tensor.view_src] = node
            self._writers |= {tensor.view_src: node} if node.kind == "SET_ROWS" else {}
        if (weight := node.multiplied) is None:
            return bool(tensor.name == _RESULT)
        node.is_on_host = library.is_host(tensor.buffer)
        is_new = (key := (node.kind, weight.kind, weight.shape, *node.shape)) not in self._roundings
        node.roundings = self._roundings.setdefault(key, operators.roundings_for(weight.kind))
        return (is_new and weight.kind in file.ROUNDED) or tensor.name == _RESULT

    def _after(self, address: int, tensor: Tensor) -> bool:
        node = self._known[address]
        if (weight := node.multiplied) and weight.kind in file.ROUNDED and all(node.shape):
            x, *experts = (value_at(x)[0, 0, 0] for x in tensor.src[1:] if x)
            first = int(experts[0][0]) * node.shape[3] if experts else 0
            some = value_at(address)[0, 0, 0, :_TRIED]
            rows = weight[first : first + len(some)].astype(np.float32)
            node.roundings.sort(key=lambda rounding: np.square(rows @ rounding(x) - some).sum())
        if tensor.name == _RESULT:
            self.results.append(node)
            self._rows += (hash(x.tobytes()) for x in value_at(address).reshape(-1, tensor.ne[0]))
            self._known = {k: x for k, x in self._known.items() if isinstance(k, str)}
            self._known.update(self._writers.items())
        return True

    def _source(self, address: int) -> Node:
        name = Tensor.from_address(address).name.decode(errors="replace")
        if name.count("#") == 2:  # the scheduler's copy for another device
            name = name.split("#")[1]
            if found := next((x for x in reversed(self._known.values()) if x.site == name), None):
                return found
        if found := self._known.get(name) or self._known.get(address):
            return found
        node = self._add(address, "", [])
        if name in self._weights:
            self._known[name] = node
            node.data, node.is_weight = self._weights[name], True
        elif (value := value_at(address)).any():
            node.data = value.copy()
        else:  # an empty cache then takes no room
            node.data = np.broadcast_to(value.dtype.type(0), value.shape)
        return node

    def _add(self, address: int, kind: str, sources: list[Node | None]) -> Node:
        tensor = Tensor.from_address(address)
        name = tensor.name.decode(errors="replace")
        block, size = library.block_size(tensor.type), library.type_size(tensor.type)
        self._known[address] = node = Node(self._names.unused(name.strip()), name, kind, sources)
        node.type, node.shape, node.params = tensor.type, tensor.ne[::-1], bytes(tensor.op_params)
        node.strides = [x * block // size for x in tensor.nb[:0:-1]] + [tensor.nb[0] // size]
        self.nodes.append(node)
        return node
