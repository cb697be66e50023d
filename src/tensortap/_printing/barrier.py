"""Keep Inductor from moving anything ahead of an earlier print.

Effect tokens order the prints in the graph that Inductor is given, but its scheduler loses that
order. A kernel that fails must also wait, or the print that was meant to explain it never runs.
"""

import functools
from typing import Any

from tensortap._printing import runtime
from tensortap._torch import compat


@functools.cache
def install() -> None:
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
