"""What each kind of model takes, and how arrays by name become its arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensortap._cli.inputs.files import Given
from tensortap._core import arrays, registry
from tensortap._core.arrays import Array
from tensortap._core.errors import Error
from tensortap._core.inputs import InputSpec
from tensortap._core.subject import Call
from tensortap._pipeline.choice import format_of, open_side, registration_of


@dataclass(frozen=True)
class Signature:
    specs: Sequence[InputSpec]
    call: Callable[[Mapping[str, Array]], Call]
    # Shapes that the model is known to accept, where its own have open dimensions.
    examples: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def declares_inputs(model: Any) -> bool:
    return bool(registration_of(model).input_specs) or hasattr(model, "graph_signature")


def names(model: Any, example: Any) -> list[str]:
    """Those of the arrays that a model takes."""
    if example is None and not declares_inputs(model):
        return _parameters(model)
    return [
        x.name for x in of(model, None if example is None else Call.of(example, None), ()).specs
    ]


def of(model: Any, example: Call | None, given: Sequence[Given]) -> Signature:
    """`example` is the call that the model's builder returned."""
    if input_specs := registration_of(model).input_specs:
        return _of_declared(registry.load(input_specs)(model), example)
    if example is not None:
        return _of_example(model, example)
    if declares_inputs(model):
        return _of_exported(model)
    return _of_example(model, _resembling(model, given))


def _of_declared(specs: Sequence[InputSpec], example: Call | None) -> Signature:
    known: dict[str, Any] = {}
    if example is not None:
        order = (spec.name for spec in sorted(specs, key=lambda spec: spec.optional))
        known = {**dict(zip(order, example.args, strict=False)), **example.kwargs}
    return Signature(
        [InputSpec(x.name, x.dtype, x.shape, x.optional or x.name in known) for x in specs],
        lambda named: Call((), {**known, **named}),
    )


def _of_exported(program: Any) -> Signature:
    torch = registry.require("torch")
    from tensortap._models.pytorch.files import input_specs

    specs = input_specs(program)
    slots = [x.arg for x in program.graph_signature.input_specs if x.kind.name == "USER_INPUT"]
    saved = torch.utils._pytree.tree_leaves(program.example_inputs or ())
    examples = dict(zip((slot.name for slot in slots), saved, strict=False))

    def call(named: Mapping[str, Array]) -> Call:
        leaves = [
            _for_torch(named[slot.name], program)
            if slot.name in named
            else getattr(slot, "value", examples.get(slot.name))  # a constant or a symbolic number
            for slot in slots
        ]
        return Call(*program.call_spec.in_spec.unflatten(leaves))

    shapes = {name: tuple(x.shape) for name, x in examples.items() if arrays.is_tensor(x)}
    return Signature(specs, call, shapes)


def _of_example(model: Any, example: Call) -> Signature:
    """The example's arrays can be replaced one by one, by arrays of any shape."""
    order = _parameters(model)
    order += [f"input_{index}" for index in range(len(order), len(example.args))]
    known = {**dict(zip(order, example.args, strict=False)), **example.kwargs}
    readable = ((name, x) for name, x in known.items() if not arrays.is_foreign(x))
    templates = {name: x for name, x in readable if arrays.is_array(x)}

    def call(named: Mapping[str, Array]) -> Call:
        values = known | {name: _like(array, templates[name]) for name, array in named.items()}
        args = tuple(values[name] for name in order[: len(example.args)])
        return Call(args, {name: values[name] for name in example.kwargs})

    specs = [InputSpec(name, arrays.to_numpy(x).dtype, None, True) for name, x in templates.items()]
    return Signature(specs, call)


def _for_torch(array: Array, model: Any) -> Any:
    torch = registry.require("torch")
    from tensortap._models.pytorch.files import device_of

    return _like(array, torch.empty(0, device=device_of(model)))


def _like(array: Any, template: Any) -> Any:
    if arrays.is_tensor(array) and arrays.is_tensor(template):
        value = array.detach().to(template.device)
    else:
        value = arrays.like(arrays.to_numpy(array), template)
    return value.requires_grad_() if getattr(template, "requires_grad", False) else value


def _parameters(model: Any) -> list[str]:
    """Those that may go by position."""
    if hasattr(model, "graph_signature"):
        return [str(name) for name in model.graph_signature.user_inputs]
    takes = open_side(model).parameters
    return list(takes.names[: takes.positional] if takes.is_python else takes.names)


def _resembling(model: Any, given: Sequence[Given]) -> Call:
    """An example for a model that came without one, from the arrays that were given."""
    if not given:
        raise Error(
            "This model does not declare its inputs, so they cannot be generated. "
            "Return example inputs from its function, or give --inputs or --text."
        )

    def template(item: Given) -> Any:
        dtype = item.to_array().dtype
        is_double = dtype.name == "float64" or dtype.kind not in "biufc"
        empty = np.empty(0, np.float32 if is_double else dtype.newbyteorder("="))
        return _for_torch(empty, model) if format_of(model) == "PyTorch" else empty

    unnamed, order = [item for item in given if item.name is None], _parameters(model)
    if all(item.path.stem in order for item in unnamed):  # so that each keeps its own dtype
        unnamed.sort(key=lambda item: order.index(item.path.stem))
    args = tuple(map(template, unnamed))
    return Call(args, {item.name: template(item) for item in given if item.name is not None})
