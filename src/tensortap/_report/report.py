"""The public report of a check, a comparison, a diff or a watched call."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensortap._core import protected
from tensortap._core.errors import Error
from tensortap._report import html, text
from tensortap._report.content import ReportContent, evidence_of


@dataclasses.dataclass(frozen=True)
class Report(ReportContent):
    """A verdict and its evidence. Print it, or see `to_dict` for the JSON form.

    Attributes:
        verdict: "match" or "benign" (nothing to mend), "fault" or "crash" (a compiler is wrong),
            "diverged" (two models or runs differ), or "inconclusive" (not an all-clear).
        cause: Of a harmless difference: "rounding", "tie", "quantization" or "randomness".
        culprit: A `Culprit`, or None.
        workaround: Its `text` is code to paste, and `verified` says whether that was run.
        error: The largest relative error of a result, where there is one.
        calls: How many calls or iterations were judged.
        undisturbed: Whether observing changed no bit. None where that is not known.
        coverage: The number of `steps`, and of those `checked`.
        unchecked: Each other `step`, with its `reason`.
        warnings: Sentences on all else that you should know.
        losses: For a lower-precision copy, each `node` with its `effect` on the results.
        keep: The nodes to keep in float, to be within `max_error`.

    >>> report = tt.compare(torch.relu, torch.relu, torch.ones(2))
    >>> report.to_dict()["verdict"]
    'match'
    """

    def __str__(self) -> str:
        return text.render(self).plain

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for `json.dumps`."""
        return {"schema": self.schema, **_plain(self)}

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML file that works offline."""
        self._write(functools.partial(html.save, html.of_report(self)), path)

    def _repr_html_(self) -> str:
        return html.inline(html.of_report(self))

    def save_repro(self, path: str | os.PathLike[str]) -> None:
        """Write a script that shows the fault with the compiler alone, after running it.

        Raises `Error`, and writes nothing, where no script reproduces the fault.
        """
        if self.verdict not in ("fault", "crash"):
            raise Error(f"There is no fault to reproduce: the verdict is {self.verdict}.")
        if (save := evidence_of(self).save_repro) is None:
            raise Error(
                "No reproducer was written: the fault was not cut out of the model. "
                "The warnings of the report say why; a larger budget may help."
            )
        self._write(save, path)

    def save_repaired(self, path: str | os.PathLike[str]) -> None:
        """Write the mixed-precision ONNX model that `compare` verified to be within `max_error`.

        Raises `Error`, and writes nothing, where there is none.
        """
        if (save := evidence_of(self).save_repaired) is None:
            raise Error(
                "No repaired model was written: none was found within max_error."
                if self.keep is not None or self.verdict == "diverged"
                else "There is no repaired model. Give max_error to compare, with a float ONNX "
                "model and its quantized or half-precision copy."
            )
        self._write(save, path)

    def _write(self, save: Callable[[Path], None], path: str | os.PathLike[str]) -> None:
        evidence = evidence_of(self)
        with protected.inputs([*evidence.inputs, *(Path(line.file) for line in evidence.lines)]):
            save(Path(path))


class CompileError(Error):
    """The reference runs, and the compiled model does not. `report` says where and why."""

    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        public = (f.name for f in dataclasses.fields(value) if not f.name.startswith("_"))
        return {name: _plain(getattr(value, name)) for name in public}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
