"""Find where the two arms of a branch meet again."""

from collections.abc import Hashable
from typing import Any

_RETURNS = ("RETURN_VALUE", "RETURN_CONST")
EXITS = (*_RETURNS, "RAISE_VARARGS", "RERAISE", "YIELD_VALUE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class Joins:
    """The control flow that follows one conditional jump. Positions index its instructions."""

    def __init__(self, tx: Any, jump: Any) -> None:
        self._instructions, self._index = tx.instructions, tx.indexof
        self._branch: int = tx.indexof[jump]
        self._identities: dict[int, Hashable] = {}

    def exists(self) -> bool:
        """Whether the arms meet, without raising or looping back to the branch."""
        position, seen = self._branch + 1, set()
        while position not in seen:  # a meeting point lies on every path, so on this one
            seen.add(position)
            if self.is_join(position):
                return True
            position = max(self._successors(position), default=position)
        return False

    def is_join(self, position: int) -> bool:
        goal = self.identity(position)
        waiting, seen = self._successors(self._branch), set()
        while waiting:
            each = waiting.pop()
            if each in seen or self.identity(each) == goal:
                continue
            seen.add(each)
            if each == self._branch or self._instructions[each].opname in EXITS:
                return False
            waiting.extend(self._successors(each))
        return True

    def identity(self, position: int) -> Hashable:
        """Equal for positions with the same future; Python copies short endings into each arm."""
        if position not in self._identities:
            self._identities[position] = self._ending(position) or position
        return self._identities[position]

    def _ending(self, position: int) -> Hashable:
        steps: list[Hashable] = []
        for inst in self._instructions[position:]:
            line = inst.positions and inst.positions.lineno if "CALL" in inst.opname else None
            steps.append((inst.opname, inst.arg, repr(inst.argval), line))
            if inst.opname in _RETURNS:
                return tuple(steps)
            if inst.target is not None or inst.opname in EXITS:
                break
        return None

    def _successors(self, position: int) -> list[int]:
        inst = self._instructions[position]
        following = [] if inst.opname in (*EXITS, *_ALWAYS_JUMPS) else [position + 1]
        return following + ([self._index[inst.target]] if inst.target is not None else [])
