"""Running the optimized graph a few nodes at a time, with every buffer in reach.

The nodes are fused already and are not optimized again, so they compute what they would in one
session. One session with all values as outputs would hold them all at once.
"""

from __future__ import annotations

import copy
import functools
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tensortap._compilers.onnxruntime import heap
from tensortap._compilers.onnxruntime.blocks import Blocked
from tensortap._compilers.onnxruntime.options import UNOPTIMIZED, Options
from tensortap._compilers.onnxruntime.sessions import Session, parse_type
from tensortap._core.records import Value
from tensortap._core.temporary import Folder
from tensortap._models.onnx import nodes, saving, traits
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node, Proto

_FEWEST_NODES = 16
_MOST_SEGMENTS = 48  # each session has threads of its own
_MOST_KEPT_BYTES = 1 << 20  # of a segment's weights
_KERNEL_TIME = "_kernel_time"


class PartialSession:
    """A session for consecutive nodes. `blocked` are the buffers that it yields unblocked."""

    def __init__(
        self, span: range, model: Proto, blocked: Sequence[Blocked], options: Options, folder: Path
    ) -> None:
        self.span = span
        self.inputs = [value.name for value in model.graph.input]
        self.outputs = [value.name for value in model.graph.output]
        self.last_use: list[str] = []  # the buffers that no later segment reads
        self._model = model
        self._options = options.at_level(UNOPTIMIZED)
        self._folder = folder
        self._blocked = blocked
        self._draws = traits.draws(model.graph.node)
        is_heavy = saving.weight_bytes(model) > _MOST_KEPT_BYTES
        settings = self._options.for_session()
        if is_heavy:  # this session only tells the types
            settings.add_session_config_entry("session.disable_prepacking", "1")
        session = self._open(settings)
        self._session = None if is_heavy else session
        self.types = session.output_types
        shapes = {output.name: output.shape for output in session.native.get_outputs()}
        self.inferred = {x.buffer: x.declared(shapes) for x in blocked}

    def _open(self, settings: Any) -> Session:
        settings.enable_cpu_mem_arena = False  # an arena would keep all that it ever held
        settings.enable_mem_pattern = False
        settings.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # as they are listed
        return Session(self._model, self._options, settings, self._folder)

    def keep_open(self) -> None:
        """Otherwise a session with large weights is in memory only while it runs."""
        self._session = self._session or self._open(self._options.for_session())

    def run(self, feed: Mapping[str, Value], afresh: bool) -> dict[str, Value]:
        """With `afresh` it draws what a new session would, and later runs do not notice."""
        session = None if afresh and self._draws else self._session
        if session is None:
            settings = self._options.for_session()
            # NumPy's threads still spin from a reference, and make way for those that wake.
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
            session = self._open(settings)
        values = dict(zip(self.outputs, session.run(feed), strict=True))
        return values | {x.unblocked: x.reshaped(values) for x in self._blocked}

    def seconds(self, feed: Mapping[str, Value]) -> dict[int, float]:
        """Each node's time by position, from the runtime's profile of a warmed-up run."""
        with Folder() as folder:
            settings = self._options.for_session()
            settings.enable_profiling = True
            settings.profile_file_prefix = str(Path(folder, "profile"))
            session = self._open(settings)
            for _ in range(2):
                session.run(feed)
            profile = Path(session.native.end_profiling()).read_text(errors="replace")
        latest = {event["name"]: event["dur"] for event in json.loads(profile, strict=False)}
        return {i: latest.get(_node_name(i) + _KERNEL_TIME, 0) / 1e6 for i in self.span}


class PartialSessions:
    """Sessions that together run the nodes of `model`, whose data lies in `folder`.

    The runtime seeds a random node by its index in the session. `indices` has the index that the
    node at some positions must therefore keep.
    """

    def __init__(
        self,
        model: OnnxGraph,
        blocked: Set[str],
        indices: Mapping[int, int],
        options: Options,
        folder: Path,
    ) -> None:
        heap.keep_freed_memory()
        cutter = _Cutter(model, blocked, indices)

        def segment_of(span: range) -> PartialSession:
            return PartialSession(span, *cutter.part(span), options, folder)

        self._shortened = functools.lru_cache(1)(segment_of)
        self.all: list[PartialSession] = []
        last_use = {}
        # The scores of an attention are the largest values, and a segment holds all of its own.
        scores = [at for at, node in enumerate(model.nodes) if node.op_type == "Softmax"]
        for span in _spans(
            len(model.nodes), [*indices, *scores[:: len(scores) // _MOST_SEGMENTS + 1]]
        ):
            self.all.append(segment := segment_of(span))
            cutter.learn_from(segment)
            last_use.update(dict.fromkeys([*segment.inputs, *segment.outputs], segment))
        for name in last_use.keys() - {*model.output_names}:
            last_use[name].last_use.append(name)

    def through(self, position: int) -> list[PartialSession]:
        """Those that run the node at `position`, and none after it."""
        *before, last = (segment for segment in self.all if segment.span.start <= position)
        span = range(last.span.start, position + 1)
        return [*before, last if span == last.span else self._shortened(span)]


def _spans(count: int, starts: Iterable[int]) -> Iterator[range]:
    size = max(_FEWEST_NODES, math.ceil(count / _MOST_SEGMENTS))
    return itertools.starmap(
        range, itertools.pairwise(sorted({*range(0, count, size), *starts, count}))
    )


def _node_name(position: int) -> str:
    return f"step{position}"


class _Cutter:
    """Makes models of consecutive nodes, once it has learned from the segments before them."""

    def __init__(self, whole: OnnxGraph, blocked: Set[str], indices: Mapping[int, int]) -> None:
        self._whole = whole
        self._indices = indices
        self._blocked = blocked
        self._stored = nodes.stored(whole.proto.graph).keys() - whole.with_defaults({})
        self._types = {value.name: value.type for value in whole.proto.graph.input}
        self._inferred: dict[str, Proto] = {}

    def learn_from(self, segment: PartialSession) -> None:
        self._types.update((name, parse_type(text)) for name, text in segment.types.items())
        self._inferred.update(segment.inferred)

    def part(self, span: range) -> tuple[Proto, list[Blocked]]:
        members: list[Node] = []
        outputs, leaving = [], []
        for position in span:
            members.append(node := copy.deepcopy(self._whole.nodes[position]))
            node.name = _node_name(position)
            for name in nodes.yields(node):
                if name in self._blocked:
                    leaving.append(Blocked(name))
                    members += leaving[-1].leaving()
                else:
                    outputs.append(name)
        outputs += [name for blocked in leaving for name in blocked.outputs]
        entering = [name for name in _outside(members) if name in self._blocked]
        members[:0] = [Blocked(name).entering() for name in entering]
        read = _outside(members)
        if span.start in self._indices:
            members[:0] = _padding(self._indices[span.start] - len(entering))
        model = nodes.assemble(
            self._whole.proto,
            members,
            [onnx.helper.make_value_info(x, self._types[x]) for x in read if x not in self._stored],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            # Weights stay initializers: kernels pack those in advance, which changes the last bits.
            [self._whole.initializer(name) for name in read if name in self._stored],
        )
        # The runtime writes in place only where it knows that the shapes agree.
        model.graph.value_info.extend(self._inferred[name] for name in entering)
        return model, leaving


def _padding(count: int) -> list[Node]:
    """Nodes that only take up indices. A Constant takes none."""
    make, name = onnx.helper.make_node, "tensortap padding"
    copies = [make("Identity", [name], [f"{name} {index}"]) for index in range(count)]
    return [make("Constant", [], [name], value=onnx.numpy_helper.from_array(np.zeros(()))), *copies]


def _outside(members: Sequence[Node]) -> list[str]:
    made = {name for node in members for name in nodes.yields(node)}
    return list(dict.fromkeys(x for node in members for x in nodes.reads(node) if x not in made))
