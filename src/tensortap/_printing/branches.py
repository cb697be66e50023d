"""Keep `if x.isnan().any(): print(x)` in the graph.

Both arms are traced, one after the other, and their output is made to depend on the condition at
run time. That is sound when output is all that they do. Otherwise the branch is Dynamo's.
"""

import dataclasses
import dis
from typing import Any

from tensortap._printing import structure
from tensortap._printing.deferred import is_deferred
from tensortap._printing.formatting import defer_choice
from tensortap._printing.harmless import Harmful, only_output
from tensortap._printing.joins import EXITS, Joins
from tensortap._printing.session import Place, place_of, session_of
from tensortap._torch import compat

JUMPS = [
    name for name in dis.opmap if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))
]


@dataclasses.dataclass
class _State:
    position: int
    stack: list[Any]
    names: dict[str, Any]
    blocks: list[Any]

    @classmethod
    def of(cls, tx: Any) -> "_State":
        return cls(
            tx.instruction_pointer, list(tx.stack), dict(tx.symbolic_locals), list(tx.block_stack)
        )

    def restore(self, tx: Any) -> None:
        tx.instruction_pointer = self.position
        tx.stack, tx.block_stack = list(self.stack), list(self.blocks)
        tx.symbolic_locals = dict(self.names)


def trace_jump(tx: Any, jump: Any) -> bool:
    session, place = session_of(tx), place_of(tx)
    if not _depends_on_data(tx.stack[-1]) or not session.may_bet_at(place):
        return False
    joins = Joins(tx, jump)
    if not joins.exists():
        return False
    one_graph, tx.one_graph = tx.one_graph, True  # no graph break inside an arm
    try:
        with only_output(tx):
            _trace_arms(tx, jump, joins, place)
    except compat.RestartAnalysis:
        raise
    except Exception:
        # An arm may never run, so its errors are not the program's. If they are, Dynamo meets
        # them again when it handles this branch itself.
        session.retract([place])
    finally:
        tx.one_graph = one_graph
    return True


def _depends_on_data(condition: Any) -> bool:
    if is_deferred(condition):
        return True
    if not condition.is_realized():
        return (
            False
            if structure.known_object(condition) is structure.UNKNOWN
            else (condition.is_tensor() and _depends_on_data(condition.realize()))
        )
    if isinstance(condition, compat.SymbolVariable):
        return bool(compat.unbacked_symbols(condition.sym_num))
    if isinstance(condition, compat.TensorVariable):
        return all(
            type(size) is int and size == 1 for size in structure.fake_value(condition).shape
        )
    return False


def _trace_arms(tx: Any, jump: Any, joins: Joins, place: Place) -> None:
    conditions = session_of(tx).conditions
    condition, jumps_if = tx.pop(), jump.opname.endswith("TRUE")
    start, ends = _State.of(tx), []
    for position, wanted in ((start.position, not jumps_if), (tx.indexof[jump.target], jumps_if)):
        dataclasses.replace(start, position=position).restore(tx)
        conditions.append((condition, wanted))
        _run_to_join(tx, joins, len(start.stack))
        conditions.pop()
        ends.append(_State.of(tx))
    first, second = ends
    live = compat.live_variables(tx.instructions, tx.instructions[second.position])
    if (
        joins.identity(first.position) != joins.identity(second.position)
        or len(first.stack) != len(second.stack)
        or not all(map(_same, first.stack, second.stack))
    ):
        raise Harmful("the arms leave different values")
    for name in live:
        options = [first.names.get(name), second.names.get(name)]
        if _same(*options):
            continue
        if not all(map(_is_constant_text, options)):
            raise Harmful(name)
        if_true, if_false = options[::-1] if jumps_if else options
        tx.symbolic_locals[name] = defer_choice(tx, condition, if_true, if_false, place)


def _run_to_join(tx: Any, joins: Joins, depth: int) -> None:
    while not (len(tx.stack) <= depth and joins.is_join(tx.instruction_pointer)):
        if tx.instructions[tx.instruction_pointer].opname in EXITS or not tx.step():
            raise Harmful("an arm leaves the function")


def _is_constant_text(variable: Any) -> bool:
    return type(variable) is compat.ConstantVariable and type(variable.value) is str


def _same(first: Any, second: Any) -> bool:
    return first is second or all(
        type(each) is compat.ConstantVariable and each.value is None for each in (first, second)
    )
