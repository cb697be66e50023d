"""Add output to the graph."""

import functools
from typing import Any

import torch

from tensortap._printing import regions, runtime
from tensortap._printing.capture import Capture
from tensortap._printing.leaves import ObjectLeaf, add_node
from tensortap._printing.recipe import Recipe
from tensortap._printing.session import session_of
from tensortap._torch import compat


class _Channel:
    """One graph's link to Python: its handle, its sites, and the objects lent to each run."""

    def __init__(self, tx: Any) -> None:
        _install_barrier()
        self.output = tx.output
        self.handle = self.output.synthetic_graph_input(runtime.open_handle, ())
        self.sites: list[runtime.OutputCall | runtime.Flush] = []
        self.first_queued: int | None = None
        self._positions: dict[Any, int] = {}
        name = self.output.install_global_by_id("__tensortap_sites", self.sites)
        self.lend(compat.GlobalSource(name))

    def lend(self, source: Any) -> int:
        """Fetch an object before each run of the graph, and return its position."""
        if source not in self._positions:
            self._positions[source] = len(self._positions)
            code = compat.PyCodegen(self.output.root_tx)
            code.add_push_null(lambda: code.load_import_from(runtime.__name__, "lend"))
            code(self.handle.source)
            code(source)
            code.call_function(2, False)
            code.pop_top()
            self.output.pregraph_bytecode.extend(code.get_instructions())
        return self._positions[source]

    def add(
        self, operator: Any, site: runtime.OutputCall | runtime.Flush, tensors: list[Any]
    ) -> None:
        args = (self.handle.as_proxy(), len(self.sites), [each.as_proxy() for each in tensors])
        self.output.create_proxy("call_function", operator, args, {})
        self.sites.append(site)


def emit(capture: Capture, action: Recipe) -> None:
    """Evaluate `action` at this point of every run."""
    tx = capture.tx
    session = session_of(tx)
    regions.check_output_allowed(tx)
    conditions = tuple((capture.value(test), wanted) for test, wanted in session.conditions)
    channel = session.channel = session.channel or _Channel(tx)
    tensors, objects = {}, {}
    for part, leaf in capture.leaves.items():
        if isinstance(leaf, ObjectLeaf):
            objects[part] = channel.lend(leaf.source)
        else:
            tensors[part] = leaf.as_tensor(tx)
    operator = runtime.emit
    if regions.in_control_flow(tx):
        operator = runtime.enqueue
        if channel.first_queued is None:
            channel.first_queued = len(channel.sites)
    site = runtime.OutputCall(action, conditions, tuple(tensors), objects, torch.is_grad_enabled())
    channel.add(operator, site, list(tensors.values()))
    session.printed = True


def flush_after_control_flow(tx: Any, result: Any) -> None:
    """If the call that gave `result` queued output, perform it once `result` exists."""
    session = session_of(tx)
    channel = session.channel
    if channel is None or channel.first_queued is None or regions.in_control_flow(tx):
        return
    results: list[Any] = []
    compat.Variable.visit(results.append, result)
    tensors = [add_node(tx, "detach", each.as_proxy()) for each in results if each.is_tensor()]
    if not tensors:
        session.decline(
            "the compiler would remove this control flow, which prints but returns no tensor",
            "Return a tensor from it, or use a plain `if`.",
        )
    positions, channel.first_queued = range(channel.first_queued, len(channel.sites)), None
    channel.add(runtime.emit, runtime.Flush(positions), tensors)


@functools.cache
def _install_barrier() -> None:
    """Keep Inductor from moving anything ahead of an earlier print.

    Effect tokens order the prints in the graph that Inductor is given, but its scheduler loses that
    order. A kernel that fails must also wait, or the print that was meant to explain it never runs.
    """
    compat.require("printing on inductor")
    from torch._inductor import lowering, virtualized

    call_in_python = lowering.fallback_handler(runtime.emit, add_to_fallback_set=False)

    @lowering.register_lowering(runtime.emit, type_promotion_kind=None)  # type: ignore[untyped-decorator]
    def lower_emit(*args: Any) -> Any:
        result, graph = call_in_python(*args), virtualized.V.graph
        printed = graph.operations[-1].get_name()

        def register_after_print(operation: Any) -> str:
            name: str = type(graph).register_operation(graph, operation)
            graph.additional_buffer_deps[name].add(printed)
            return name

        graph.register_operation = register_after_print
        return result
