"""What we remember while Dynamo traces one frame."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from tensortap._printing.recipe import Recipe
from tensortap._torch import compat

Place = tuple[Any, int]
"""A code object and the index of one of its instructions."""

# Dynamo gives up on a frame after 100 restarts.
_MOST_RETRACTIONS = 32


@dataclasses.dataclass
class Plan:
    """What earlier attempts at tracing this frame have shown.

    We bet that a value is only printed, or that a branch only prints. A lost bet is retracted:
    tracing starts again, and Dynamo handles that place as it would without us.
    """

    retracted: set[Place] = dataclasses.field(default_factory=set)
    ends_in_error: bool = False


class TracingAttempt:
    """One attempt at tracing a frame, and everything that it inlines."""

    def __init__(self, root: Any, has_fallback: bool) -> None:
        self.root = root
        self.has_fallback = has_fallback
        # The speculation log is the one object that Dynamo keeps from attempt to attempt.
        self.plan: Plan = vars(root.speculation_log).setdefault("tensortap_plan", Plan())
        self.printed = False
        self.has_deferred = False
        self.frames_inlined = 0
        self.conditions: list[tuple[Any, bool]] = []
        self.rehearsals: dict[float, dict[Recipe, Any]] = {}
        self.channel: Any = None

    def may_bet_at(self, place: Place) -> bool:
        retracted = self.plan.retracted
        return place not in retracted and len(retracted) < _MOST_RETRACTIONS

    def retract(self, places: Iterable[Place]) -> NoReturn:
        self.plan.retracted.update(places)
        self.restart("a value or a branch is used for more than output")

    def restart(self, reason: str) -> NoReturn:
        self.root.speculation_log.clear()  # the next attempt takes another path
        raise compat.RestartAnalysis(restart_reason=f"tensortap: {reason}")

    def decline(self, reason: str, remedy: str) -> NoReturn:
        """Break the graph or, under fullgraph, raise with the user's line."""
        compat.unimplemented(
            gb_type="tensortap cannot keep this in the graph",
            context="",
            explanation=f"{reason[0].upper()}{reason[1:]}.",
            hints=[remedy, "Without fullgraph=True, this line runs in Python between two graphs."],
        )
        raise AssertionError("unimplemented() returned")

    def ask_every_call(self, question: Callable[[], Any]) -> Any:
        """A variable for `question()`. Dynamo guards it by asking again before each call."""
        name = self.root.output.install_global_by_id("__tensortap_question", question)
        source = compat.CallSource(compat.GlobalSource(name))
        return compat.Variable.build(self.root, question(), source)


def session_of(tx: Any) -> TracingAttempt:
    session: TracingAttempt = tx.output.tensortap_session
    return session


def place_of(tx: Any) -> Place:
    return tx.f_code, tx.indexof[tx.current_instruction]
