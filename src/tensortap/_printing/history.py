"""Work out the `grad_fn=` that eager would print for a traced tensor."""

import operator
from typing import Any

import torch

from tensortap._printing import rebuild, structure
from tensortap._torch import compat

_CUSTOM_NAME = "tensortap_name"


def name_outputs(function: type, outputs: list[Any]) -> None:
    """Dynamo runs a custom autograd function under a name of its own; remember the user's."""
    for fake in outputs:
        if fake.grad_fn is not None:
            fake.grad_fn.metadata[_CUSTOM_NAME] = f"{function.__name__}Backward"


def grad_fn_name(tx: Any, node: Any, fake: Any) -> str | None:
    if fake.grad_fn is None:
        return None
    name: str | None = fake.grad_fn.metadata.get(_CUSTOM_NAME)
    return name or _name_in_eager(tx, node, fake) or rebuild.grad_fn_name(fake)


def _name_in_eager(tx: Any, node: Any, fake: Any) -> str | None:
    """Dynamo decomposes some operators before autograd sees them. Repeat the last one without."""
    if not _can_repeat(node, fake):
        return None
    with compat.FakeTensorMode(), compat.outside_transforms(), torch.enable_grad():
        inputs = {each: _concrete(each.meta["example_value"]) for each in node.all_input_nodes}
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), inputs.get)
        try:
            result = compat.run_node(tx.output, node, args, kwargs, None)
        except RuntimeError:
            return None  # it needs Dynamo's decomposition, whose name is then the best we have
    if result.dtype != fake.dtype:
        return None  # it ran under an autocast that has ended since
    for source, value in inputs.items():
        if value is result:  # as from dropout in eval mode
            return grad_fn_name(tx, source, source.meta["example_value"])
    return rebuild.grad_fn_name(result)


def _can_repeat(node: Any, fake: Any) -> bool:
    if node.op not in ("call_function", "call_method") or node.target is operator.getitem:
        return False
    if fake is not node.meta.get("example_value") or fake._version:
        return False
    values = [each.meta.get("example_value") for each in node.all_input_nodes]
    return all(
        isinstance(value, torch.Tensor | torch.SymInt) and not compat.unbacked_symbols(value)
        for value in values
    )


def _concrete(value: Any) -> Any:
    """Without symbols, so that repeating the operator adds no guard."""
    if isinstance(value, torch.SymInt):
        return structure.example_number(value)
    shape, strides = (
        list(map(structure.example_number, each)) for each in (value.shape, value.stride())
    )
    made = torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return made.requires_grad_(value.requires_grad)
