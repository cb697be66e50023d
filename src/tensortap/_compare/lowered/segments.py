"""Cutting an ONNX model and its lowered copy into segments that can take each other's place.

Quantizers keep the names of values, or add to them. They change the form in which a value is
held, and put conversions between the forms.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from tensortap._core import arrays
from tensortap._core.dataflow import Dataflow, natively, stream
from tensortap._core.graph import Operation, outside_inputs
from tensortap._core.records import Value
from tensortap._models.onnx import nodes, traits
from tensortap._models.onnx.graph import OnnxGraph
from tensortap._models.onnx.nodes import Node

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_MOST_SUFFIXES = 2


@dataclass(eq=False)
class Cut:
    """A value of the reference, and the forms that it has in the other model."""

    name: str
    forms: list[str]  # the first is computed, and the others are converted from it
    # Where every reader gets it rounded onto a grid: the two nodes that do that.
    grid: tuple[Node, ...] = ()
    rounded_for: list[Segment] = field(default_factory=list)  # the segments that need the grid

    @property
    def first(self) -> str:
        return self.forms[0]


@dataclass(eq=False)
class Segment:
    """The operations of each model that lead from some cuts to the next."""

    cuts: list[Cut]
    reference: tuple[Operation, ...]
    own: tuple[Operation, ...]
    is_lowered: bool = False

    @property
    def main(self) -> Operation:
        """The reference's operation that it goes by."""
        computing = [op for op in self.reference if op.inputs] or self.reference
        return next((op for op in computing if op.sums == "product"), computing[-1])


class Segments:
    """All segments of a model and its lowered copy. `cuts` has one for each form of a value."""

    def __init__(
        self, reference: OnnxGraph, theirs: Dataflow, other: OnnxGraph, own: Dataflow
    ) -> None:
        self.reference, self.theirs, self.other, self.own = reference, theirs, other, own
        self.readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in other.nodes:
            for name in nodes.reads(node):
                self.readers[name].append(node)
        self.by_name = {cut.name: cut for cut in self._cuts()}
        self.cuts = {form: cut for cut in self.by_name.values() for form in cut.forms}
        # What a segment of the other model starts from.
        self.entries = {cut.first for cut in self.by_name.values()}
        self.entries |= {cut.grid[1].output[0] for cut in self.by_name.values() if cut.grid}
        self.all = list(self._segments())
        self.dtypes, self.reference_dtypes = _dtypes(own), _dtypes(theirs)
        for segment in self.all:
            segment.is_lowered = self._is_quantized(segment) or self._is_half(segment)
        self._share_out_grids()

    def _cuts(self) -> Iterator[Cut]:
        theirs, own = self.theirs, self.own
        forms = {name: [name] for name in own.inputs}
        firsts = {name: name for name in own.inputs}
        for op in own.steps:
            for name in op.outputs:
                converts = self._is_conversion(self.other.producers[name])
                firsts[name] = firsts.get(op.inputs[0], name) if converts else name
                forms.setdefault(firsts[name], []).append(name)
        given = dict(zip(own.inputs, theirs.inputs, strict=False)) | {x: x for x in theirs.inputs}
        given |= dict(zip(own.results.values(), theirs.results.values(), strict=True))
        computed = {name for op in theirs.steps for name in op.outputs}
        taken: set[str] = set()
        for first, names in forms.items():
            found = [given[x] for x in names if x in given] + [x for x in names if x in computed]
            if self.parameters(first) or len(names) > 1:
                found += [x for x in _stems(first) if x in computed]
            is_held = self.parameters(first) or not self._yields_integers(first)
            if found and found[0] not in taken and (is_held or first in computed):
                taken.add(found[0])
                yield Cut(found[0], names, self._grid(first))

    def _is_conversion(self, node: Node) -> bool:
        if node.op_type != "Cast":
            return node.op_type in ("QuantizeLinear", "DequantizeLinear")
        twin = self.reference.producers.get(node.output[0])
        is_new = twin is None or twin.op_type != "Cast"
        return (
            is_new
            and nodes.attributes(node)["to"] in _FLOATS
            and not self._yields_integers(node.input[0])
        )

    def _yields_integers(self, name: str) -> bool:
        node = self.other.producers.get(name)
        return node is not None and node.op_type.endswith("Integer")

    def parameters(self, name: str) -> tuple[str, ...]:
        """The scale and the zero point of a quantized value, as a reader is given them."""
        for node in self.readers[name]:
            is_reader = node.op_type.startswith(("QLinear", "QGemm", "DequantizeLinear"))
            if is_reader and name in node.input:
                after = list(node.input)[list(node.input).index(name) + 1 :][:2]
                if after and self.own.variables.isdisjoint(after):
                    return tuple(filter(None, after))
        return ()

    def _grid(self, name: str) -> tuple[Node, ...]:
        chain = []
        for kind in ("QuantizeLinear", "DequantizeLinear"):
            readers = self.readers[name]
            if len(readers) != 1 or readers[0].op_type != kind or name in self.other.output_names:
                return ()
            chain.append(readers[0])
            name = readers[0].output[0]
        is_static = all(self.own.variables.isdisjoint(node.input[1:]) for node in chain)
        return tuple(chain) if is_static else ()

    def _segments(self) -> Iterator[Segment]:
        computed = (cut for cut in self.by_name.values() if cut.first not in self.own.inputs)
        for _, group in itertools.groupby(computed, lambda x: self.own.source.producers[x.first]):
            cuts = list(group)
            reference = self.theirs.source.behind([cut.name for cut in cuts], self.by_name)
            own = self.own.source.behind([cut.first for cut in cuts], self.entries)
            yield Segment(cuts, reference, own)

    def core(self, segment: Segment) -> list[Node]:
        """The other's nodes in a segment, but for those that convert what it reads."""
        names = (op.outputs[0] for op in segment.own if op.inputs)
        return [self.other.producers[x] for x in names if x in self.entries or x not in self.cuts]

    def _is_half(self, segment: Segment) -> bool:
        dtypes = (self.dtypes.get(x) for op in segment.own for x in (*op.inputs, *op.outputs))
        is_float = any(_is_float(self.reference_dtypes[cut.name]) for cut in segment.cuts)
        return is_float and any(str(x) in ("float16", "bfloat16") for x in dtypes)

    def _is_quantized(self, segment: Segment) -> bool:
        if any(map(traits.is_quantized, self.core(segment))):
            return True
        reads = [x for x in self.reads(segment) if _is_float(self.reference_dtypes[x.name])]
        if any(self.parameters(cut.first) for cut in segment.cuts):
            return True
        gets_levels = bool(reads) and all(cut.grid for cut in reads)
        return gets_levels and (segment.main.sums == "product" or all(x.grid for x in segment.cuts))

    def reads(self, segment: Segment) -> list[Cut]:
        return list(
            dict.fromkeys(self.cuts[x] for x in outside_inputs(segment.own) if x in self.cuts)
        )

    def _share_out_grids(self) -> None:
        """A grid is there for the lowered segments beside it, and else for its neighbours."""
        beside = defaultdict(list)
        for segment in self.all:
            for cut in (*segment.cuts, *self.reads(segment)):
                beside[cut].append(segment)
        for cut in (cut for cut in self.by_name.values() if cut.grid):
            cut.rounded_for = [x for x in beside[cut] if x.is_lowered] or beside[cut][:1]
            for segment in cut.rounded_for:
                segment.is_lowered = True

    def node_name(self, segment: Segment) -> str:
        value = segment.main.outputs[0]
        node = self.reference.producers.get(value)
        return str(node.name if node is not None and node.name else value)


def _dtypes(flow: Dataflow) -> dict[str, Any]:
    found = {name: getattr(x, "dtype", None) for name, x in flow.inputs.items()}

    def run(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
        outputs = natively(op, inputs)
        found.update(zip(op.outputs, (getattr(x, "dtype", None) for x in outputs), strict=True))
        return outputs

    dict(stream(flow.source, flow.results.values(), flow.inputs, run))
    return found


def _is_float(dtype: Any) -> bool:
    return dtype is not None and arrays.float_info(dtype) is not None


def _stems(name: str) -> Iterator[str]:
    """`h` for `h_quantized`."""
    for _ in range(_MOST_SUFFIXES):
        name = name.rpartition("_")[0]
        yield name
