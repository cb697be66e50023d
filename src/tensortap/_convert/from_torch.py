"""A PyTorch model on its way to a compiler that starts from an export of it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tensortap._convert.export_stages import audit_export
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, UntriedWorkaround
from tensortap._core.findings import Audit, Finding
from tensortap._core.model import Cutter, Executable, Feed, Model, Outputs
from tensortap._core.results import Reference, Results
from tensortap._core.subject import Call
from tensortap._core.text import listing
from tensortap._models.exported import workarounds
from tensortap._models.exported.export import decomposed, export
from tensortap._models.exported.fragment import cutter, cutters_for_crash
from tensortap._models.exported.program import Exported, captured_or_none
from tensortap._models.pytorch import reference
from tensortap._models.pytorch.draws import Draw, Drawn, Draws, GraphDraws
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import named_outputs


class FromTorch(Model):
    """A conversion that begins with `torch.export`. It is held to eager, by its outputs alone."""

    reference_name = reference.NAME

    def __init__(self, model: object, call: Call, **options: Any) -> None:
        self.original = TorchModel(model, call)
        self._options = {key: x for key, x in options.items() if x not in (None, False)}
        self._state: list[str] = []  # the results of eager's that an export does not have

    @property
    @abstractmethod
    def exported(self) -> Exported:
        """The export, made when it is first asked for."""

    @functools.cached_property
    def crash(self) -> Crash | None:
        try:
            self.exported  # noqa: B018
        except Crash as crash:
            return crash
        return None

    @functools.cached_property
    def captured(self) -> Exported | None:
        """What there is of an export, where the conversion crashes."""
        return captured_or_none(self.original, self._options.get("dynamic_shapes"))

    def blank(self) -> Model:
        return type(self)(torch.nn.ReLU().eval(), Call((torch.zeros(1),)))

    @functools.cached_property
    def feed(self) -> Feed:  # type: ignore[override]
        return self.feed_of(self.original.call)

    @property
    def notes(self) -> Sequence[str]:
        note = (
            f"Not compared: the model changes {listing(self._state)}, but its export keeps no "
            "state and changes no input."
        )
        return [note] if self._state else []

    def fits(self, call: Call) -> bool:
        return self.original.exported is not None or self.exported.accepts(call)

    def turn_to(self, call: Call) -> bool:
        if not self.exported.accepts(call):
            return False
        self.original = TorchModel(self.original.exported or self.original.function, call)
        self.exported.turn_to(self.original)
        vars(self).pop("feed", None)
        return True

    def results(self, outputs: Outputs) -> Results:
        return named_outputs(self.returned(outputs))

    @functools.cached_property
    def _output_names(self) -> set[str]:
        if self.crash:
            return {name for name in self.original.reference() if re.match(r"output\b", name)}
        stand_ins = dict.fromkeys(filter(None, self.exported.output_names), np.zeros(()))
        return set(named_outputs(self.exported.outputs(stand_ins)))

    def _outputs_among(self, results: Results) -> Drawn:
        assert isinstance(results, Drawn)
        return Drawn({k: x for k, x in results.items() if k in self._output_names}, results.draws)

    def reference(self, precise: bool = False) -> Results:
        results = self.original.reference(precise)
        self._state = [name for name in results if name not in self._output_names]
        return self._outputs_among(results)

    def shared_draws(self, keeps_draws: bool) -> Sequence[Draw]:
        """What the compiled run drew, as far as eager can take it over."""
        return ()

    def reference_for(self, own: Results, keeps_draws: bool) -> Reference:
        assert isinstance(own, Drawn)
        draws = [] if self.crash else list(self.shared_draws(keeps_draws))
        # The runtime has a generator of its own, and leaves PyTorch's where it was.
        record = Draws([GraphDraws(draws)]) if draws else Draws(end=own.draws.start)
        whole = self.original.reference_for(record, own)
        return dataclasses.replace(
            whole,
            results=self._outputs_among(whole.results),
            run=lambda precise: self._outputs_among(whole.run(precise)),
            unwritten={k: x for k, x in whole.unwritten.items() if k in self._output_names},
        )

    def audits(self) -> Iterator[Audit]:
        yield audit_export(self.exported)

    def form_of(self, finding: Finding) -> Exported:
        """The program that the suspects of a finding belong to."""
        is_last = finding.source in (None, self.exported.source)
        return self.exported if is_last else self.exported.captured

    def cutters(self, finding: Finding) -> Iterator[Cutter]:
        if self.crash:
            yield from cutters_for_crash(self.original, self.captured, finding)
            return
        form = self.form_of(finding)
        yield cutter(form, finding.suspects)
        # A fault in how an operator is rewritten does not recur in what it was rewritten to.
        if form is not form.captured and (origins := form.origins(finding.suspects)):
            yield cutter(form.captured, origins)

    def workarounds(self, finding: Finding, executable: Executable) -> Iterator[UntriedWorkaround]:
        def run(edited: TorchModel) -> Results:
            model = type(self)(edited.function, edited.call, **self._options)
            with contextlib.closing(model):
                return model.results(executable.compiler.run(model))

        if self.crash:
            yield from workarounds.for_state(self.original, run)


class TorchAsExported(FromTorch):
    """A PyTorch model as an `ExportedProgram` of core ATen operators."""

    format = "ExportedProgram"

    @functools.cached_property
    def exported(self) -> Exported:
        captured = export(self.original)
        return Exported(self.original, decomposed(captured), captured)

    def feed_of(self, call: Call) -> Feed:
        if not self.exported.accepts(call):
            raise Error("The inputs do not fit the exported model. Pass its shapes and dtypes.")
        return self.exported.inputs(call)

    def returned(self, outputs: Outputs) -> object:
        return self.exported.outputs(outputs)

    def code(self, compiling: Code) -> Code:
        return Code(["model = torch.export.export(module, inputs)"]) + compiling
