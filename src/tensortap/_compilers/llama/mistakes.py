"""What converters get wrong, each as a change that would mend it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensortap._compilers.llama.graph import GgmlGraph
from tensortap._compilers.llama.operators import Node
from tensortap._core.arrays import Array
from tensortap._core.dataflow import Mend
from tensortap._core.graph import Operation

_ORDERS = {
    "not reordered for the rotation": (2, -1),
    "reordered, which this architecture does not need": (-1, 2),
}


def mends(
    graph: GgmlGraph,
    part: Sequence[Operation],
    read: Callable[[str], Array],
    theirs: Sequence[Array],
) -> Iterator[Mend]:
    """As in `Dataflow.mistakes`."""
    names = [name for op in part for name in op.outputs]
    for name in filter(graph.keys.__contains__, names):
        key, own = graph.keys[name], float(read(name))
        for number in dict.fromkeys(x for value in theirs for x in _readings(key, value)):
            if key.startswith("1 / ") and number:
                said = f"{key[4:]} is {1 / own:.6g}, and {1 / number:.6g} in the reference."
            else:
                said = f"{key} is {own:.6g}, and {number:.6g} in the reference."
            yield Mend(said, {name: np.asarray(number, np.float32)}, [key.removeprefix("1 / ")])
    yield from _reorderings([graph.nodes[x.outputs[0]] for x in part if x.kind == "ROPE"], read)
    for name in (x for x in names if x in graph.nodes and graph.nodes[x].is_weight):
        if (weight := read(name)).ndim == 1:
            yield Mend(f"{name} is too large by 1.", {name: weight - 1}, [name])
            yield Mend(f"{name} is too small by 1.", {name: weight + 1}, [name])
        elif weight.shape[-1] == weight.shape[-2]:
            yield Mend(f"{name} is transposed.", {name: weight.swapaxes(-1, -2)}, [name])


def _readings(key: str, value: Array) -> list[float]:
    """What a constant of the reference may say of a setting. A rotation's is its frequencies."""
    if value.size == 1 or "rope" not in key:
        return value.ravel().tolist() if value.size == 1 else []
    first, second = map(float, value.ravel()[:2])
    base = float(f"{(first / second) ** value.size:.4g}") if first > second > first / 100 else None
    found = {"rope.freq_base": base, "rope.dimension_count": 2 * value.size}.get(key, first)
    return [found] if base and found else []


def _reorderings(rotations: Sequence[Node], read: Callable[[str], Array]) -> Iterator[Mend]:
    """Of what each rotation reads, and then of what all do."""
    for group, how in itertools.product([*([x] for x in rotations), rotations], _ORDERS):
        changed, names = {}, []
        for node in (x.sources[0] for x in group if x.sources[0]):
            order = np.arange(node.shape[-1]).reshape(_ORDERS[how]).T.ravel()
            changed[node.name] = read(node.name)[..., order]
            while not node.multiplied and node.sources and node.sources[0]:
                node = node.sources[0]
            names += [x.name for x in node.sources[:1] if x]
        verb = "are" if len(names := list(dict.fromkeys(names))) > 1 else "is"
        yield Mend(f"{' and '.join(names)} {verb} {how}.", changed, names)
