"""Keep Inductor from moving anything ahead of an earlier print.

Effect tokens order the prints in the graph that Inductor is given, but its scheduler loses that
order. A kernel that fails must also wait, or the print that was meant to explain it never runs.
"""

import functools
from typing import Any

from tensortap._dynamo import internals, runtime


@functools.cache
def install() -> None:
    inductor = internals.load_inductor()
    call_in_python = inductor.fallback_handler(runtime.emit, add_to_fallback_set=False)

    @inductor.register_lowering(runtime.emit, type_promotion_kind=None)  # type: ignore[untyped-decorator]
    def lower_emit(*args: Any) -> Any:
        result, graph = call_in_python(*args), inductor.state.graph
        printed = graph.operations[-1].get_name()

        def register_after_print(operation: Any) -> str:
            name: str = type(graph).register_operation(graph, operation)
            graph.additional_buffer_deps[name].add(printed)
            return name

        graph.register_operation = register_after_print
        return result
