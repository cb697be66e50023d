"""Write a value out in one line, cutting cycles and huge values short."""

from typing import Any

from tensortap._printing.outline import MOST_PARTS, Group, KeyAndValue, Member, outline

_DEEPEST = 6
_MOST_VALUES = 150


class Describer:
    """Describes real values. A subclass teaches it the compiler's."""

    def __init__(self) -> None:
        self._enclosing: list[Any] = []
        self._values_left = 0

    def text(self, value: Any) -> str:
        self._values_left = _MOST_VALUES
        return self._text(value)

    def outline(self, value: Any) -> str | Group:
        return outline(value)

    def identity(self, value: Any) -> Any:
        """The object by which a value is recognised when it is met inside itself."""
        return value

    def part(self, owner: Any, part: Member) -> Any:
        return part.value

    def _text(self, value: Any) -> str:
        if type(value) is KeyAndValue:
            return f"{self._text(value.key)}: {self._text(value.value)}"
        self._values_left -= 1
        identity, group = self.identity(value), self.outline(value)
        if isinstance(group, str):
            return group
        if any(identity is outer for outer in self._enclosing):
            return f"{group.opening}<cycle>{group.closing}"
        self._enclosing.append(identity)
        shown = []
        for part in group.parts[:MOST_PARTS]:
            if self._values_left <= 0 or len(self._enclosing) > _DEEPEST:
                break
            shown.append(part.label + self._text(self.part(value, part)))
        self._enclosing.pop()
        if left_out := max(group.count, len(group.parts)) - len(shown):
            shown.append(f"... {left_out} more" if shown else "...")
        return group.opening + ", ".join(shown) + group.closing
