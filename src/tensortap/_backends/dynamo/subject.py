"""What a subject behind `torch.compile` does whatever its back end."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensortap._backends.dynamo.observing import Audience, Witness
from tensortap._backends.dynamo.redirect import keywords_of
from tensortap._backends.pytorch import failures
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core.errors import Error
from tensortap._core.observer import Observer
from tensortap._core.subject import Call, Results, Subject


class DynamoSubject(Subject):
    reference_name = "eager PyTorch"

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        if options.get("backend", "inductor") != "inductor":
            raise Error("Choose the back end with the backend argument, not among the options.")
        self.keywords = {k: v for k, v in (options or keywords_of(model)).items() if k != "backend"}
        self.model = TorchModel(model, call, backward)
        self.audience = Audience()
        self.notes = []
        self.instrumented: Callable[..., Any]

    def run(self, call: Call | None, observer: Observer) -> Any:
        witness = Witness(observer)
        try:
            with self.audience.of(witness):
                outputs = self.model.invoke(self.instrumented, call)
        except Exception as error:
            if error is witness.raised or isinstance(error, Error):
                raise
            raise failures.describe(error, "fails") from error
        _require_graph(witness)
        return outputs

    def preserving(self, call: Call | None) -> contextlib.AbstractContextManager[Call | None]:
        return self.model.preserving(call)

    def reference(self, precise: bool = False) -> Results:
        return self.model.reference(precise)

    def observed(self, observer: Observer) -> Results:
        witness = Witness(observer)
        with self.audience.of(witness):
            results = self.model.results(self.instrumented, "fails at run time once compiled")
        _require_graph(witness)
        return results


def _require_graph(witness: Witness) -> None:
    if witness.graphs == 0 and _is_switched_off():
        raise Error(
            "torch.compile is switched off, so there is nothing to observe. Unset "
            "TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE, and leave the stance at its default."
        )


def _is_switched_off() -> bool:
    stance = torch._dynamo.eval_frame._stance.stance
    disabled = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    return bool(disabled or stance != "default")
