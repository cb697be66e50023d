"""A PyTorch model under Inductor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensortap._backends.dynamo.compiled import Compiled
from tensortap._backends.dynamo.subject import DynamoSubject
from tensortap._backends.inductor.compiler import (
    ObservedInductor,
    PlainInductor,
    refuse_unobservable,
)
from tensortap._core.subject import Call, Results, Subject


def open_subject(model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> Subject:
    return _InductorSubject(model, call, options, backward)


class _InductorSubject(DynamoSubject):
    name = "inductor"

    def __init__(self, model: Any, call: Call, options: Mapping[str, Any], backward: bool) -> None:
        super().__init__(model, call, options, backward)
        audience, root = self.audience, self.model.function
        self._plain = Compiled(self.model, self.keywords, PlainInductor)
        self._observed = self.instrumented = Compiled(
            self.model, self.keywords, lambda own: ObservedInductor(own, audience.current, root)
        )
        refuse_unobservable(self.keywords.get("options") or {})

    def plain(self) -> Results:
        return self._plain.results()

    def close(self) -> None:
        self._plain.close()
        self._observed.close()
