"""A Relax module as one side of a comparison."""

from __future__ import annotations

from typing import Any

from tensortap._compilers.tvm import signature
from tensortap._compilers.tvm.compiler import TvmCompiler
from tensortap._compilers.tvm.from_relax import RelaxModel
from tensortap._core.dataflow import Dataflow
from tensortap._core.results import Results
from tensortap._core.side import Parameters, Side
from tensortap._core.subject import Call


class RelaxSide(Side):
    def __init__(self, model: Any, title: str) -> None:
        super().__init__(model, title)
        function = model[signature.entry_of(model)]
        names = [str(param.name) for param in function.params]
        required = names[: len(names) - len(function.attrs.get("params", ()))]
        self.parameters = Parameters(names, required)

    def turn_to(self, call: Call) -> None:
        model = TvmCompiler.of({}).own_model(self.model, call)
        assert isinstance(model, RelaxModel)
        self.call, self._model = call, model

    def results(self) -> Results:
        return self._model.reference()

    def dataflow(self) -> Dataflow:
        return self._model.dataflow()
