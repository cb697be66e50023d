"""Decide whether traced code can run even when its condition is false."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tensortap._printing import runtime
from tensortap._torch import compat


class Harmful(Exception):
    """The code does more than compute values and print them."""


# Beyond views, pointwise operators and reductions: those that no value can make fail.
_TOTAL = (
    *("clone", "_to_copy", "_unsafe_view", "cat", "stack", "flip", "lift_fresh_copy"),
    *("mm", "bmm", "addmm", "dot", "_softmax", "_log_softmax", "cumsum"),
    *("sort", "topk", "median", "nanmedian", "nonzero", "masked_select"),
    *("scalar_tensor", "arange", "full", "zeros", "ones", "full_like", "zeros_like", "ones_like"),
    *("_local_scalar_dense", "device"),
)
_INTEGER_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def _is_total(operator: Any, args: Any, kwargs: Any) -> bool:
    name, tags = operator.overloadpacket.__name__, operator.tags
    tensors = [each for each in compat.tree_leaves(args) if isinstance(each, torch.Tensor)]
    if operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in tags:
        return False
    if any(compat.unbacked_symbols(each.shape) for each in tensors):
        return name in ("detach", "clone", "device")  # it may be empty
    if name == "index":
        return all(each.dtype == torch.bool for each in tensors[1:])
    if name in _INTEGER_DIVISIONS and len(tensors) > 1 and not tensors[1].is_floating_point():
        return name == "div" and kwargs.get("rounding_mode") is None
    return bool(operator.is_view or name in _TOTAL) or any(
        tag in tags for tag in (torch.Tag.pointwise, torch.Tag.reduction)
    )


class _Inspector(compat.DispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.harmful: list[Any] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if not _is_total(operator, args, kwargs or {}):
            self.harmful.append(operator)
        return operator(*args, **kwargs or {})


def _check_node(tx: Any, node: Any) -> None:
    if node.op == "placeholder" or node.target in (runtime.emit, runtime.enqueue):
        return
    if node.target is torch._C._set_grad_enabled:
        return
    results = compat.tree_leaves(node.meta.get("example_value"))
    if not any(isinstance(each, torch.Tensor) for each in results):
        if all(isinstance(each, int | torch.SymInt | torch.SymBool) for each in results):
            return
        raise Harmful(node.target)
    if node.op == "get_attr" or any(each.op == "get_attr" for each in node.all_input_nodes):
        raise Harmful(node.target)
    args, kwargs = torch.fx.node.map_arg(
        (node.args, node.kwargs), lambda each: each.meta["example_value"]
    )
    fresh_symbols = tx.output.shape_env.ignore_fresh_unbacked_symbols()
    with tx.fake_mode, fresh_symbols, _Inspector() as inspector:
        compat.run_node(tx.output, node, args, kwargs, None)
    if inspector.harmful:
        raise Harmful(inspector.harmful[0])


def _python_state(tx: Any) -> tuple[Any, ...]:
    hooks = tx.output.side_effects.tensor_hooks
    return len(hooks), len(tx.output.random_calls), torch.is_grad_enabled()


@contextlib.contextmanager
def only_output(tx: Any) -> Iterator[None]:
    """Raise if what is traced inside changes an older object or tensor, or might fail."""
    effects, graph = tx.output.side_effects, tx.output.current_tracer.graph
    older_nodes, state = set(graph.nodes), _python_state(tx)
    assigned = {owner: dict(fields) for owner, fields in effects.store_attr_mutations.items()}
    older = set(effects.id_to_variable.values())
    with compat.new_scope():  # Dynamo refuses most changes to objects from another scope
        yield
    for owner, fields in effects.store_attr_mutations.items():
        if (owner in older or owner.source is not None) and fields != assigned.get(owner, {}):
            raise Harmful(owner)
    if _python_state(tx) != state:
        raise Harmful("a hook, a random number or the gradient mode")
    for node in graph.nodes:
        if node not in older_nodes:
            _check_node(tx, node)
