"""Models that take some segments from the lowered copy, and the rest from the reference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx.helper import make_node

from tensortap._compare.lowered.segments import Cut, Segment, Segments
from tensortap._core.graph import Operation, outside_inputs
from tensortap._models.onnx import inputs, nodes
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node, Proto

# Gives an initializer of a model, under another name.
Weights: TypeAlias = Callable[[OnnxGraph, str, str], Proto]
SWITCHES = "tensortap_lowered"


def embedded(graph: OnnxGraph, name: str, new_name: str) -> Proto:
    return onnx.numpy_helper.from_array(graph.weight(name), new_name)


def switches_of(sites: Sequence[Segment]) -> dict[Segment, str]:
    """The value that says for each whether it is lowered."""
    return {site: f"{SWITCHES}_{position}" for position, site in enumerate(sites)}


class Mixer:
    """A builder of ONNX models with chosen segments lowered, and the rest in float."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._dtypes, self._reference_dtypes = segments.dtypes, segments.reference_dtypes
        reference, other = segments.reference, segments.other
        self._taken = {
            *reference.source.producers,
            *nodes.stored(reference.proto.graph),
            *segments.theirs.inputs,
        }
        self._stored = {name: (reference, name) for name in nodes.stored(reference.proto.graph)}
        self._stored |= {self._own(name): (other, name) for name in nodes.stored(other.proto.graph)}

    def mixed(self, lowered: Collection[Segment], weights: Weights) -> Proto:
        """An ordinary model."""
        body: list[Node] = []
        for cut in self._with_grids():
            is_rounded = any(segment in lowered for segment in cut.rounded_for)
            body += self._rounding(cut) if is_rounded else self._no_rounding(cut)
        # What a lowered segment computes comes first, and need not be converted to.
        segments = self._segments.all
        body += [node for x in segments if x in lowered for node in self._lowered(x)]
        body += [node for x in segments if x in lowered for node in self._entering(x)]
        body += [node for x in segments if x not in lowered for node in self._original(x)]
        return self._model(body, weights)

    def switchable(self, sites: Sequence[Segment], weights: Weights) -> Proto:
        """A model whose input `SWITCHES` says for each site whether it is lowered."""
        switches = switches_of(sites)
        body: list[Node] = []
        for position, switch in enumerate(switches.values()):
            index = onnx.numpy_helper.from_array(np.asarray(position, np.int64))
            body.append(make_node("Constant", [], [f"{switch}_at"], value=index))
            body.append(make_node("Gather", [SWITCHES, f"{switch}_at"], [switch]))
        for cut in self._with_grids():
            switch, *more = (switches[segment] for segment in cut.rounded_for)
            for position, other in enumerate(more):
                body.append(make_node("Or", [switch, other], [f"{cut.name}_any_{position}"]))
                switch = body[-1].output[0]
            body.append(
                _choice(switch, self._rounding(cut), self._no_rounding(cut), [self._read(cut)])
            )
        for segment in self._segments.all:
            if segment in switches:
                lowered = [*self._entering(segment), *self._lowered(segment)]
                names = list(map(self._computed, segment.cuts))
                body.append(_choice(switches[segment], lowered, self._original(segment), names))
            else:
                body += self._original(segment)
        model = self._model(body, weights)
        model.graph.input.extend(nodes.declare({SWITCHES: np.zeros(len(sites), bool)}))
        return model

    def _with_grids(self) -> list[Cut]:
        return [cut for cut in self._segments.by_name.values() if cut.grid]

    def _computed(self, cut: Cut) -> str:
        """The name of a value before its grid."""
        is_input = cut.name in self._segments.theirs.inputs
        return f"{cut.name}_unrounded" if cut.grid and not is_input else cut.name

    def _read(self, cut: Cut) -> str:
        is_input = cut.name in self._segments.theirs.inputs
        return f"{cut.name}_rounded" if cut.grid and is_input else cut.name

    def _own(self, name: str) -> str:
        return f"{name}_lowered" if name in self._taken else name

    def _is_plain(self, form: str) -> bool:
        """Whether the other model starts a segment from just what the reference holds."""
        if form not in self._segments.entries:
            return False
        cut = self._segments.cuts[form]
        return bool(self._dtypes[cut.first] == self._reference_dtypes[cut.name])

    def _original(self, segment: Segment) -> list[Node]:
        cuts = self._segments.by_name
        return nodes.renamed(
            _nodes_of(self._segments.reference, segment.reference),
            lambda x: self._read(cuts[x]) if x in cuts else x,
            lambda x: self._computed(cuts[x]) if x in cuts else x,
        )

    def _lowered(self, segment: Segment) -> list[Node]:
        segments = self._segments
        body = nodes.renamed(
            _nodes_of(segments.other, segment.own),
            lambda x: self._read(segments.cuts[x]) if self._is_plain(x) else self._own(x),
            lambda x: self._computed(segments.cuts[x]) if self._is_plain(x) else self._own(x),
        )
        for cut in (cut for cut in segment.cuts if not self._is_plain(cut.first)):
            dtype = self._reference_dtypes[cut.name]
            body += self._conversion(
                "DequantizeLinear", cut.first, self._own(cut.first), self._computed(cut), dtype
            )
        return body

    def _entering(self, segment: Segment) -> list[Node]:
        """The conversions to the forms that a lowered segment starts from."""
        cuts, body = self._segments.cuts, []
        for form in outside_inputs(segment.own):
            if form in cuts and not self._is_plain(form):
                name, dtype = self._read(cuts[form]), self._dtypes[cuts[form].first]
                body += self._conversion("QuantizeLinear", form, name, self._own(form), dtype)
        return body

    def _conversion(self, kind: str, form: str, source: str, target: str, dtype: Any) -> list[Node]:
        if parameters := self._segments.parameters(form):
            node = make_node(kind, [source, *map(self._own, parameters)], [target])
            return [*self._constants(parameters), node]
        to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return [make_node("Cast", [source], [target], to=to)]

    def _constants(self, names: Iterable[str]) -> list[Node]:
        segments = self._segments
        behind = _nodes_of(segments.other, segments.own.source.behind(names))
        return nodes.renamed(behind, self._own, self._own)

    def _rounding(self, cut: Cut) -> list[Node]:
        ends = {cut.first: self._computed(cut), cut.grid[1].output[0]: self._read(cut)}
        pair = nodes.renamed(cut.grid, *[lambda x: ends.get(x, self._own(x))] * 2)
        return [*self._constants(x for node in cut.grid for x in node.input[1:]), *pair]

    def _no_rounding(self, cut: Cut) -> list[Node]:
        return [make_node("Identity", [self._computed(cut)], [self._read(cut)])]

    def _model(self, body: Sequence[Node], weights: Weights) -> Proto:
        """Of the nodes that lead to a result. The first to compute a value counts."""
        segments, reference = self._segments, self._segments.reference.proto
        results = set(segments.theirs.results.values())
        outputs = [value for value in reference.graph.output if value.name in results]
        needed, reads = _needed(body, results)
        fed = [value for value in inputs.declared(reference) if value.name not in self._stored]
        stored = (weights(*self._stored[name], name) for name in reads if name in self._stored)
        model = nodes.assemble(reference, needed, fed, outputs, stored)
        versions = nodes.opsets(segments.other.proto) | nodes.opsets(reference)
        del model.opset_import[:]
        model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in versions.items())
        model.ir_version = max(model.ir_version, segments.other.proto.ir_version)
        model.graph.name = reference.graph.name or "mixed"
        model.metadata_props.extend(reference.metadata_props)
        return model


def _nodes_of(graph: OnnxGraph, operations: Iterable[Operation]) -> list[Node]:
    return [graph.producers[op.outputs[0]] for op in operations if op.outputs[0] in graph.producers]


def _needed(body: Sequence[Node], results: Iterable[str]) -> tuple[list[Node], list[str]]:
    """The nodes behind some values, in order and under names of their own, and all they read."""
    producers = {name: node for node in reversed(body) for name in nodes.yields(node)}
    needed: list[Node] = []
    seen: dict[str, None] = {}
    names: set[str] = set()
    pending: list[str | Node] = sorted(results)
    while pending:
        item = pending.pop()
        if not isinstance(item, str):
            item.name = "" if item.name in names else item.name
            names.add(item.name)
            needed.append(item)
        elif item not in seen:
            node = producers.get(item)
            seen.update(dict.fromkeys(nodes.yields(node) if node else [item]))
            pending += [node, *reversed(nodes.reads(node))] if node else []
    return needed, list(seen)


def _choice(switch: str, lowered: list[Node], original: list[Node], names: list[str]) -> Node:
    def branch(body: list[Node], suffix: str) -> Proto:
        needed = _needed(body, names)[0]
        local = {name for node in needed for name in nodes.yields(node)}
        inside = nodes.renamed(needed, *[lambda x: x + suffix if x in local else x] * 2)
        outputs = [onnx.ValueInfoProto(name=name + suffix) for name in names]
        return onnx.helper.make_graph(inside, names[0] + suffix, [], outputs)

    branches = {"then_branch": branch(lowered, "_then"), "else_branch": branch(original, "_else")}
    return make_node("If", [switch], names, **branches)
