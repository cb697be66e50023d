"""Parsing a model file while leaving its large weights on disk.

Protobuf would read them all into memory, beside the copy that the compiler holds.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from tensortap._models.onnx.nodes import Proto

_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_LARGE = 4096  # bytes
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class _Field(NamedTuple):
    start: int  # of its tag
    payload: range


def parse(content: mmap.mmap) -> tuple[Proto, dict[str, range]]:
    """The model, and where the bytes of each initializer lie that was left without them."""
    model, left = onnx.ModelProto(), {}
    for graph in _merge_except(model, content, range(len(content)), _GRAPH):
        for initializer in _merge_except(model.graph, content, graph, _INITIALIZER):
            tensor = model.graph.initializer.add()
            for data in list(_merge_except(tensor, content, initializer, _RAW_DATA)):
                left[tensor.name] = data
    return model, left


def _merge_except(message: Proto, content: mmap.mmap, span: range, number: int) -> Iterator[range]:
    """Parse a span into `message`, but yield the payloads of large fields of one number."""
    merged = span.start
    for field in _fields(content, span, number):
        if len(field.payload) >= _LARGE:
            message.MergeFromString(content[merged : field.start])
            yield field.payload
            merged = field.payload.stop
    message.MergeFromString(content[merged : span.stop])


def _fields(content: mmap.mmap, span: range, number: int) -> Iterator[_Field]:
    position = span.start
    while position < span.stop:
        start = position
        tag, position = _varint(content, position)
        if tag & 7 == _VARINT:
            length, position = 0, _varint(content, position)[1]
        elif tag & 7 == _DELIMITED:
            length, position = _varint(content, position)
        else:
            length = _FIXED_WIDTHS[tag & 7]
        if position + length > span.stop:
            raise ValueError("a field runs past the end")
        if tag == number << 3 | _DELIMITED:
            yield _Field(start, range(position, position + length))
        position += length


def _varint(content: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for count in range(_LONGEST_VARINT):
        byte = content[position + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise ValueError("a number does not end")
