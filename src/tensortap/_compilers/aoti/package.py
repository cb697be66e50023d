"""Exporting a model, compiling it to a package, and running that."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._inductor.package
from torch.export.pt2_archive._package import load_pt2

from tensortap._compilers.aoti.archive import Archive
from tensortap._compilers.dynamo.compiled import FAILS
from tensortap._core.crashes import native
from tensortap._core.errors import Error
from tensortap._core.records import Value
from tensortap._core.results import Fact
from tensortap._core.subject import Call
from tensortap._core.temporary import Folder
from tensortap._models.exported.export import export, exporting
from tensortap._models.pytorch.model import TorchModel, input_names
from tensortap._models.pytorch.run import Run


@dataclasses.dataclass(frozen=True)
class PackageOptions:
    """The arguments of the export and of the compile."""

    inductor_configs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dynamic_shapes: Any = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> PackageOptions:
        known = [field.name for field in dataclasses.fields(PackageOptions)]
        if unknown := [key for key in given if key not in known]:
            raise Error(f"{unknown[0]!r} is not an option of aoti. Choose: {', '.join(known)}.")
        configs = given.get("inductor_configs") or {}
        if not isinstance(configs, Mapping):
            raise Error(f"inductor_configs must be a mapping, not {configs!r}.")
        if unknown := sorted(configs.keys() - torch._inductor.list_options()):
            raise Error(
                f"{unknown[0]!r} is not a setting of Inductor. torch._inductor.list_options() "
                "has those that inductor_configs takes."
            )
        return PackageOptions(dict(configs), given.get("dynamic_shapes"))

    def for_a_part(self) -> PackageOptions:
        return dataclasses.replace(self, dynamic_shapes=bool(self.dynamic_shapes))

    def with_configs(self, changes: Mapping[str, Any]) -> PackageOptions:
        return dataclasses.replace(self, inductor_configs={**self.inductor_configs, **changes})


class Package:
    """A package, which `load` gives with the state that it was compiled with."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = load

    @staticmethod
    def of(program: Any, model: TorchModel, options: PackageOptions) -> Package:
        folder = Folder()  # which lives as long as the function that loads from it
        path = folder.path / "model.pt2"
        package = Package(lambda: load_package(path, folder))
        with (
            exporting(model, f"fails to compile with torch {torch.__version__}", stage=None),
            tempfile.TemporaryDirectory(dir=folder.path, ignore_cleanup_errors=True) as build,
            # Or each build would leave its weights in Inductor's cache, and race with others there.
            torch._inductor.config.patch({"aot_inductor.output_path": build}),
        ):
            configs = dict(options.inductor_configs)
            torch._inductor.aoti_compile_and_package(
                program, package_path=str(path), inductor_configs=configs
            )
        return package

    def results(self, model: TorchModel, earlier: Sequence[Call] = ()) -> Run:
        """Those of the example, after the `earlier` calls have changed the package's own state."""
        with exporting(model, FAILS, stage=None):
            loaded = self.load()
            for call in earlier:
                model.invoke(loaded, model.copied(call))
        return model.results(loaded, FAILS)


def load_package(path: Path, folder: Folder) -> Any:
    """The loader unpacks it, weights and all, and would leave that behind if we were killed."""
    archive = Archive(path)
    with mock.patch.dict(os.environ, TMPDIR=str(folder.path)):
        if archive.has_weights_beside:
            return load_pt2(str(path), load_weights_from_disk=True).aoti_runners[archive.name]
        return torch._inductor.package.load_package(str(path), archive.name)


def compile_and_run(model: TorchModel, options: PackageOptions, program: Any = None) -> Run:
    """The results of a new package, by default of a new export."""

    def run() -> Run:
        exported = program or export(model, options.dynamic_shapes)
        return Package.of(exported, model, options).results(model)

    return native.run(run)


def hidden_in_package(model: TorchModel) -> Callable[[str, Value], bool]:
    """Tells the results that are not outputs or inputs: a package has its own copy of the state."""
    roots = {"output", *input_names(model.function, model.call), *model.call.kwargs}

    def is_hidden(name: str, value: Value) -> bool:
        is_given = any(name == root or name.startswith((f"{root}.", f"{root}[")) for root in roots)
        return isinstance(value, Fact) or not is_given

    return is_hidden
