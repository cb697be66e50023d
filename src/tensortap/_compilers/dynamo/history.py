"""The earlier calls of a compiled function, which decide what code its next call runs."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch._dynamo import pgo

from tensortap._models.pytorch import flags
from tensortap._models.pytorch.model import TorchModel

_MOST_CALLS = 8  # Dynamo's own limit for one function

# Whatever follows a run must not take an earlier call for the one that is being judged.
is_replaying: ContextVar[bool] = ContextVar("is_replaying", default=False)


class EarlierCall:
    """A call with the Python state and the modes that it had. Tensors keep today's numbers."""

    def __init__(self, model: TorchModel) -> None:
        self.model = model
        self._objects = model.object_snapshot()
        self._autocasts = flags.autocasts()
        self._is_inference = torch.is_inference_mode_enabled()

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(is_replaying.reset, is_replaying.set(True))
            stack.enter_context(self._objects.revisited())
            stack.enter_context(torch.inference_mode(self._is_inference))
            for device in {*flags.autocasts(), *self._autocasts}:
                dtype = self._autocasts.get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


class History:
    """A model at the call that is being judged, and the earlier calls that compiled something."""

    def __init__(self, model: TorchModel) -> None:
        self.model = model
        self.earlier: list[EarlierCall] = []
        # What Dynamo had learned before the first call, of the sizes that vary.
        self.shapes = copy.deepcopy(pgo._CODE_STATE)

    def keep(self) -> None:
        """Add the current call, before it is carried out."""
        self.earlier.append(EarlierCall(self.model))
        if len(self.earlier) > _MOST_CALLS:
            del self.earlier[1]  # the first decides which sizes count as having changed

    def without_earlier_calls(self) -> History:
        alone = copy.copy(self)
        alone.earlier = []
        return alone
