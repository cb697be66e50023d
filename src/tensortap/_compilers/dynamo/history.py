"""The earlier calls of a compiled function, which decide what code its next call runs."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Container, Iterator
from contextvars import ContextVar

from torch._dynamo import pgo

from tensortap._effects import places
from tensortap._effects.places import State
from tensortap._models.pytorch.flags import Modes
from tensortap._models.pytorch.model import TorchModel

_MOST_CALLS = 8  # Dynamo's own limit for one function

# Whatever follows a run must not take an earlier call for the one that is being judged.
is_replaying: ContextVar[bool] = ContextVar("is_replaying", default=False)


class EarlierCall:
    """A call with the Python state and the modes that it had. Tensors keep today's numbers."""

    def __init__(
        self, model: TorchModel, names: Container[str] | None = None, state: State | None = None
    ) -> None:
        """With `names`, no other attribute or global is kept, but for those in `state`."""
        self.model, self._state, self._modes = model, state or {}, Modes()
        held = [(str(place.name), value) for place, value in self._state.items() if place.name]
        self._objects = model.object_snapshot(names, held)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        token = is_replaying.set(True)
        try:
            with places.revisited(self._state), self._objects.revisited(), self._modes.entered():
                yield
        finally:
            is_replaying.reset(token)


class History:
    """A model at the call that is being judged, and the earlier calls that compiled something."""

    def __init__(self, model: TorchModel) -> None:
        self.model = model
        self.earlier: list[EarlierCall] = []
        # What Dynamo had learned before the first call, of the sizes that vary.
        self.shapes = copy.deepcopy(pgo._CODE_STATE)

    def keep(self) -> None:
        """Add the current call, before it is carried out."""
        self.add(self.earlier, EarlierCall(self.model))

    @staticmethod
    def add(earlier: list[EarlierCall], call: EarlierCall) -> None:
        earlier.append(call)
        if len(earlier) > _MOST_CALLS:
            del earlier[1]  # the first decides which sizes count as having changed

    def without_earlier_calls(self) -> History:
        alone = copy.copy(self)
        alone.earlier = []
        return alone
