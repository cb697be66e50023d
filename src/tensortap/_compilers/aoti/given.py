"""A package that the user has compiled, of which only the results and the weights can be told."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tensortap._compilers.aoti.package import Package, load_package
from tensortap._compilers.aoti.subject import AotiSubject
from tensortap._core import protected
from tensortap._core.errors import Error, first_line, reworded
from tensortap._core.results import Results
from tensortap._core.subject import Call
from tensortap._core.temporary import Folder
from tensortap._models.pytorch.files import without_python
from tensortap._numerics import results

_CONSTANT = re.compile(r"constants_info_\[(\d+)\]\.(\w+) = (.*);")


class GivenPackage(AotiSubject):
    """`package` is a file, or what `aoti_load_package` made of one."""

    def __init__(self, model: Any, package: Any, call: Call, options: Mapping[str, Any]) -> None:
        super().__init__(model, call, options, backward=False)
        self._path = Path(package) if isinstance(package, str | os.PathLike) else None
        if self._path:
            protected.note(self._path)
        self._folder = Folder()
        self._own = Package(self._load if self._path else lambda: package)

    def _load(self) -> Any:
        def describe(error: Exception) -> Error:
            return Error(
                f"{self._path} cannot be loaded by torch {torch.__version__} "
                f"({first_line(error)}). Compare it on the kind of machine that it is for."
            )

        assert self._path is not None
        with reworded(describe), without_python(self._path):
            return load_package(self._path, self._folder)

    def package(self) -> Package:
        if self.state and not self._path:
            raise Error(
                f"The model changes {self.state[0]}, and a loaded package cannot be put back to "
                "its first state. Give the path of its file."
            )
        return self._own

    def plain(self) -> Results:
        # Otherwise it reads whatever lies behind an input of the wrong shape.
        with mock.patch.dict(os.environ, AOTI_RUNTIME_CHECK_INPUTS="1"):
            return super().plain()

    def with_weights(self, names: Sequence[str]) -> Results:
        """The results with some of the model's weights in place of the package's own."""
        weights = self._weights()

        def load() -> Any:
            loaded = self._load()
            loaded.load_constants({x: weights[x].clone() for x in names}, check_full_update=False)
            return loaded

        return Package(load).results(self.model)

    def _weights(self) -> dict[str, torch.Tensor]:
        exported = self.exported.program
        state = {**exported.state_dict, **exported.constants}
        return {name: x.detach() for name, x in state.items() if torch.is_tensor(x)}

    def replaceable(self) -> list[str]:
        """The weights that it holds in the model's own layout. Its loader does not check that."""
        if self._path is None or self.earlier:
            return []
        constants: dict[str, dict[str, str]] = {}
        with zipfile.ZipFile(self._path) as archive:
            for member in (x for x in archive.namelist() if x.endswith("wrapper.cpp")):
                for index, key, text in _CONSTANT.findall(archive.read(member).decode()):
                    constants.setdefault(member + index, {})[key] = text
        held = {x.get("original_fqn", "").strip('"'): x for x in constants.values()}
        return [name for name, x in self._weights().items() if _is_laid_out(x, held.get(name, {}))]

    def changing(self, names: Sequence[str], own: Results) -> Iterator[str]:
        """Those of the model's weights that change the package's `own` results, in order."""
        if names and not results.identical(self.with_weights(names), own):
            if len(names) == 1:
                yield names[0]
            else:
                yield from self.changing(names[: len(names) // 2], own)
                yield from self.changing(names[len(names) // 2 :], own)


def _is_laid_out(tensor: torch.Tensor, constant: Mapping[str, str]) -> bool:
    shape, stride = (re.findall(r"\d+", constant.get(key, "")) for key in ("shape", "stride"))
    is_alike = [*map(int, shape + stride)] == [*tensor.shape, *tensor.stride()]
    return is_alike and constant.get("dtype", "").endswith(f"_{str(tensor.dtype)[6:]}")
