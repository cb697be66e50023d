"""The generated code of a page's steps: each text once, and only so much in all."""

from __future__ import annotations

from tensortap._core import errors
from tensortap._core.records import Generated, Step, anatomy_of
from tensortap._core.text import counted, printable, printable_code

_LONGEST = 60_000  # characters of one text
_ROOM = 1_500_000  # of them all


class GeneratedCode:
    """The texts, which rows refer to by their positions."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}
        self._room = _ROOM

    def of(self, step: Step) -> list[tuple[str, int, str]] | None:
        """The title and position of each text, and what was cut. Empty once the page is full."""
        if (generated := anatomy_of(step).generated) is None:
            return None
        if self._room <= 0:
            return []
        try:
            pieces = list(generated())
        except Exception as error:  # the rest of the page is still worth having
            pieces = [Generated("It cannot be shown", errors.reason(error))]
        entries = []
        for title, whole in pieces:
            text = whole if len(whole) <= _LONGEST else whole[:_LONGEST].rpartition("\n")[0]
            lost = len(whole.splitlines()) - len(text.splitlines())
            text = printable_code(text)
            self._room -= 0 if text in self.texts else len(text)
            cut = f"Cut, to keep the page small: {counted(lost, 'more line')}." if lost else ""
            entries.append((printable(title), self.texts.setdefault(text, len(self.texts)), cut))
        return entries or None
