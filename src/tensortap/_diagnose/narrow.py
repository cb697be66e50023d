"""Finding the fewest operations that the compiler still gets wrong."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tensortap._core.errors import Error
from tensortap._core.experiments import Failure, Fragments
from tensortap._core.graph import Operation, Source
from tensortap._core.progress import Budget
from tensortap._core.text import counted

Subset = tuple[Operation, ...]

_WIDENINGS = (1, 2, 4, 8)  # how many operations away from the suspects to look
_MOST_TO_TRY_SINGLY = 10
_MOST_SUSPECTS_ALONE = 4


class Narrowing:
    """A search whose best result so far stands in `smallest`, also when the budget ends it."""

    def __init__(self, fragments: Fragments, budget: Budget) -> None:
        self.smallest: Failure | None = None
        self.last_error: Error | None = None
        self._fragments = fragments
        self._budget = budget
        self._source = Source(fragments.operations)
        self._outcomes: dict[Subset, bool] = {}

    def run(self) -> None:
        failing = next(filter(self._fails, self._candidates()), None)
        if failing is None:
            return
        failing = self._shortest(failing, lambda ops, count: self._leading_to(ops, count - 1))
        self._shortest(failing, lambda ops, count: ops[-count:])

    def thin_out(self, budget: Budget) -> None:
        """After `run`, drop the operations in the middle that the fault does not need."""
        self._budget, failing = budget, self.smallest.operations if self.smallest else ()
        if len(failing) <= _MOST_TO_TRY_SINGLY:
            for op in failing[:-1]:
                rest = tuple(other for other in failing if other is not op)
                if self._fails(rest):
                    failing = rest

    def _candidates(self) -> Iterable[Subset]:
        suspects = self._fragments.suspects
        yield tuple(suspects[:1])
        chosen = set(suspects)
        yield self._source.ordered(chosen)
        # A long step allows for so much rounding that it can hide what one operation gets wrong.
        yield from ((op,) for op in suspects[1:_MOST_SUSPECTS_ALONE])
        neighbours = defaultdict(set)
        for op in self._source.operations:
            for producer in filter(None, map(self._source.producers.get, op.inputs)):
                neighbours[op].add(producer)
                neighbours[producer].add(op)
        for distance in range(1, _WIDENINGS[-1] + 1):
            chosen.update(*(neighbours[op] for op in chosen))
            # Where even the whole does not fail, the fault lies outside these operations.
            if distance == _WIDENINGS[2] and not self._fails(self._source.operations):
                return
            if distance in _WIDENINGS:
                yield self._source.ordered(chosen)
        yield self._source.operations

    def _shortest(self, failing: Subset, part: Callable[[Subset, int], Subset]) -> Subset:
        """The failing `part(failing, count)` of the least count, or all of `failing`."""
        counts = range(1, len(failing) + 1)
        found = bisect.bisect_left(counts, True, key=lambda n: self._fails(part(failing, n)))
        shorter = part(failing, counts[min(found, len(counts) - 1)])
        return shorter if self._fails(shorter) else failing

    def _leading_to(self, operations: Subset, position: int) -> Subset:
        """The operations up to a position; at the end, only those that the last one needs."""
        if position < len(operations) - 1:
            return operations[: position + 1]
        return Source(operations).behind(operations[-1].outputs) or operations

    def _fails(self, operations: Subset) -> bool:
        if not operations:
            return False
        if operations not in self._outcomes:
            self._budget.spend_on(f"narrowing: compiling {counted(len(operations), 'operation')}")
            try:
                wrong = self._fragments.probe(operations)
            except Error as error:
                wrong, self.last_error = None, error
            self._outcomes[operations] = wrong is not None
            if wrong and (not self.smallest or len(operations) < len(self.smallest.operations)):
                self.smallest = Failure(self._fragments, operations, wrong)
        return self._outcomes[operations]


def likeliest_first(operations: Sequence[Operation], suspects: Sequence[Operation]) -> Subset:
    """Order the operations of a failing subset, where the wrong value appears at the end.

    Those that were not under suspicion before are likely there only to bring the fault to light.
    """
    rank = {op: position for position, op in enumerate(suspects)}
    computing = [op for op in reversed(operations) if op.inputs] or list(operations)
    return tuple(sorted(computing, key=lambda op: rank.get(op, len(rank))))


def origin_first(operations: Sequence[Operation]) -> Subset:
    """Order the operations of a subset that crashes: the first, then the last, where it raises.

    With the reference's value in place of the first, it runs. So that is where the trouble starts.
    """
    first, *others = [op for op in operations if op.inputs] or operations
    return (first, *reversed(others))
