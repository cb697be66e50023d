"""What the inputs and outputs of one of Inductor's graphs mean."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from tensortap._compilers.inductor.runtime import ObservedCall
from tensortap._core.outline import Input, Outline
from tensortap._models.pytorch import traits
from tensortap._models.pytorch.origins import lines_of
from tensortap._models.pytorch.translation import Translation, view_chain


@dataclass(frozen=True)
class Output:
    """One output of a compiled graph."""

    name: str
    position: int
    meaning: Any  # AOTAutograd's description, such as `GradAOTOutput`


@dataclass(frozen=True)
class Wiring:
    """What AOTAutograd means by each input and output of one of Inductor's graphs."""

    outline: Outline
    outputs: tuple[Output, ...]  # without what is only saved for the backward pass
    meanings: dict[str, Any]  # of the inputs
    may_draw: bool
    is_differentiated: bool  # it was compiled with a backward graph
    need_gradients: frozenset[str]  # of the inputs

    @functools.cached_property
    def names(self) -> dict[Any, str]:
        return {meaning: name for name, meaning in self.meanings.items() if meaning is not None}

    @functools.cached_property
    def changed(self) -> frozenset[str]:
        """The inputs that the graph writes to, or that AOTAutograd writes its outputs back to."""
        meanings = (getattr(output.meaning, "mutated_input", None) for output in self.outputs)
        later = {self.names[x] for x in meanings if x in self.names}
        return self.outline.graph.overwritten | later


def kind_of(meaning: Any) -> str:
    return type(meaning).__name__


def wiring_of(
    compiled: ObservedCall,
    arguments: Sequence[Any],
    forward: Wiring | None,
    is_differentiated: bool,
) -> Wiring:
    translation = compiled.translation
    is_backward = compiled.graph.phase == "backward"
    placeholders = translation.name_of_input
    latest = {base: name for new in translation.written.values() for base, name in new.items()}
    outputs = tuple(_outputs(translation))
    sources = {output.name: getattr(output.meaning, "grad_of", None) for output in outputs}
    known = forward.names if forward else {}
    outline = Outline(
        compiled.graph,
        translation.source,
        {name: _input(node, is_backward) for node, name in placeholders.items()},
        {name: placeholders[base] for base, name in latest.items() if base in placeholders},
        repeatable=all(op.nature != "opaque" for op in translation.source.operations),
        gradients={name: known[x] for name, x in sources.items() if x in known},
    )
    given = zip(translation.inputs, arguments, strict=True)
    return Wiring(
        outline,
        outputs,
        {name: node.meta.get("desc") for node, name in placeholders.items()},
        any(op.nature == "random" or _may_draw(node) for op, node in translation.nodes.items()),
        is_differentiated,
        frozenset(name for name, x in given if getattr(x, "requires_grad", False)),
    )


def _may_draw(node: Node) -> bool:
    is_pythons_own = getattr(node.target, "__module__", None) == "_operator"
    return node.op == "call_function" and not is_pythons_own and traits.may_draw(node.target)


def _input(node: Node, is_backward: bool) -> Input:
    if not is_backward or node.target.startswith("primals"):
        return Input()
    if node.target.startswith("tangents"):
        return Input("gradient")
    return Input("saved", lines_of(node))


def _outputs(translation: Translation) -> Iterator[Output]:
    nodes = [*translation.name_of_input, *translation.operations]
    if not nodes:
        return
    output = nodes[0].graph.output_node()
    meanings = output.meta.get("desc") or [None] * len(translation.outputs)
    described = zip(translation.outputs, output.args[0], meanings, strict=False)
    for position, (name, node, meaning) in enumerate(described):
        if name and not kind_of(meaning).startswith("SavedForBackwards") and not _in_flight(node):
            yield Output(name, position, meaning)


def _in_flight(node: Node) -> bool:
    """Whether it is the result of a collective that only the graph's caller will wait for."""
    target = view_chain(node)[0].target
    return traits.is_collective(target) and not target.__name__.startswith("wait")
