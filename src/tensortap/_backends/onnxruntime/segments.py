"""Running the optimized graph a few nodes at a time, with every buffer in reach.

The nodes are fused already and are not optimized again, so they compute what they would in one
session. One session with all values as outputs would hold them all at once.
"""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import onnx

from tensortap._backends.onnx_source import nodes
from tensortap._backends.onnx_source.model import OnnxModel
from tensortap._backends.onnx_source.nodes import Node, Proto
from tensortap._backends.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._backends.onnxruntime.sessions import Session, parse_type
from tensortap._core.records import Value

_FEWEST_NODES = 8
_MOST_SEGMENTS = 48  # each session has threads of its own
_KERNEL_TIME = "_kernel_time"


class Segment:
    def __init__(self, span: range, model: Proto, options: Options, folder: Path) -> None:
        self.span = span
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self.last_use: list[str] = []  # the buffers that no later segment reads
        self._model = model
        self._options = options.at_level(UNOPTIMIZED)
        self._folder = folder
        self.session = self._open(self._options.for_session())

    def _open(self, settings: Any) -> Session:
        settings.enable_cpu_mem_arena = False  # an arena would keep all that it ever held
        settings.enable_mem_pattern = False
        return Session(self._model, self._options, settings, self._folder)

    def seconds(self, feed: Mapping[str, Value]) -> dict[int, float]:
        """Each node's time by position, from the runtime's profile of a warmed-up run."""
        with tempfile.TemporaryDirectory() as folder:
            settings = self._options.for_session()
            settings.enable_profiling = True
            settings.profile_file_prefix = str(Path(folder, "profile"))
            session = self._open(settings)
            for _ in range(2):
                session.run(feed)
            profile = Path(session.native.end_profiling()).read_text(errors="replace")
        latest = {event["name"]: event["dur"] for event in json.loads(profile, strict=False)}
        return {i: latest.get(_node_name(i) + _KERNEL_TIME, 0) / 1e6 for i in self.span}


def split(model: OnnxModel, options: Options, folder: Path) -> list[Segment]:
    """Sessions that together run the nodes of `model`, whose data lies in `folder`."""
    types = {value.name: value.type for value in model.proto.graph.input}
    stored = nodes.stored(model.proto.graph).keys() - model.with_defaults({})
    segments: list[Segment] = []
    last_use = {}
    for span in _spans(len(model.nodes)):
        part = _part(model, model.nodes[span.start : span.stop], types, stored)
        for position, node in zip(span, part.graph.node, strict=True):
            node.name = _node_name(position)
        segment = Segment(span, part, options, folder)
        types.update(
            (name, parse_type(text)) for name, text in segment.session.output_types.items()
        )
        last_use.update(dict.fromkeys([*segment.inputs, *segment.outputs], segment))
        segments.append(segment)
    for name in last_use.keys() - {*model.output_names}:
        last_use[name].last_use.append(name)
    return segments


def _spans(count: int) -> Iterator[range]:
    size = max(_FEWEST_NODES, math.ceil(count / _MOST_SEGMENTS))
    return (range(start, min(start + size, count)) for start in range(0, count, size))


def _node_name(position: int) -> str:
    return f"step{position}"


def _part(
    whole: OnnxModel, members: Sequence[Node], types: Mapping[str, Proto], stored: Set[str]
) -> Proto:
    made = dict.fromkeys(name for node in members for name in nodes.yields(node))
    read = dict.fromkeys(name for node in members for name in nodes.reads(node) if name not in made)
    return nodes.assemble(
        whole.proto,
        members,
        [onnx.helper.make_value_info(name, types[name]) for name in read if name not in stored],
        [onnx.ValueInfoProto(name=name) for name in made],
        # Weights stay initializers: kernels pack those in advance, which changes the last bits.
        [whole.initializer(name) for name in read if name in stored],
    )
