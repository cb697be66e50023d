"""What can be read of a package without running it, mostly from the source of its wrapper."""

from __future__ import annotations

import operator
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tensortap._core.errors import Error
from tensortap._core.text import listing

_MODEL = re.compile(r"data/aotinductor/([^/]+)/")
_CONSTANT = re.compile(r"constants_info_\[(\d+)\]\.(\w+) = (.*);")
_WITHOUT_WEIGHTS = re.compile(r"std::move\(cubin_dir\),\s*false\)")
_SIZE = re.compile(
    r'input_handles\[(\d+)\]: [a-z ]*dim value [a-z ]*(\d+), "\s*<< "expected\D*?(:|>=|<=) (\d+)'
)
_HOLDS = {":": operator.eq, ">=": operator.ge, "<=": operator.le}


class Archive:
    """The file of a package, and the one model in it that torch would load."""

    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as file:
            found = {x: match[1] for x in file.namelist() if (match := _MODEL.search(x))}
            names = sorted(set(found.values()))
            if len(names) > 1 and "model" not in names:
                raise Error(
                    f"{path} holds several models: {listing(names)}. Load the one to compare, as "
                    f"in torch._inductor.aoti_load_package(path, {names[0]!r}), and give that."
                )
            self.name = names[0] if len(names) == 1 else "model"
            members = [x for x, name in found.items() if name == self.name]
            sources = (file.read(x).decode() for x in members if x.endswith("wrapper.cpp"))
            self.wrapper = Wrapper(next(sources, ""))
        self.has_weights_beside = any(x.endswith("weights_config.json") for x in members)
        is_held = self.has_weights_beside or any(x.endswith(".blob") for x in members)
        if self.wrapper.constants and _WITHOUT_WEIGHTS.search(self.wrapper.text) and not is_held:
            raise Error(
                f"{path} was compiled without its weights. Load it, give it those with "
                "load_constants, and compare the loaded package."
            )


class Wrapper:
    """The C++ that calls a package's kernels."""

    def __init__(self, text: str) -> None:
        self.text = text
        fields: dict[str, dict[str, str]] = {}
        for index, key, value in _CONSTANT.findall(text):
            fields.setdefault(index, {})[key] = value
        self.constants = {x.get("original_fqn", "").strip('"'): x for x in fields.values()}

    def holds(self, name: str, tensor: torch.Tensor) -> bool:
        """Whether it has a weight of that name, in that layout."""
        constant = self.constants.get(name, {})
        shape, stride = (re.findall(r"\d+", constant.get(key, "")) for key in ("shape", "stride"))
        is_alike = [*map(int, shape + stride)] == [*tensor.shape, *tensor.stride()]
        return is_alike and constant.get("dtype", "").endswith(f"_{str(tensor.dtype)[6:]}")

    def refusal(self, inputs: Sequence[torch.Tensor]) -> str | None:
        """What its own test of the sizes would say."""
        for at, axis, relation, size in _SIZE.findall(self.text):
            shape = inputs[int(at)].shape if int(at) < len(inputs) else ()
            if int(axis) >= len(shape) or not _HOLDS[relation](shape[int(axis)], int(size)):
                wanted = f"{relation} {size}".removeprefix(": ")
                return f"input {at} has the shape {list(shape)}, but axis {axis} must be {wanted}."
        return None


def wrappers_like(loaded: Any) -> Iterator[Wrapper]:
    """Those that may be a loaded package's. Only Linux tells where it was unpacked."""
    maps = Path("/proc/self/maps")
    libraries = re.findall(r"/.*wrapper(?=\.so$)", maps.read_text() if maps.exists() else "", re.M)
    for source in filter(Path.exists, (Path(f"{x}.cpp") for x in set(libraries))):
        wrapper = Wrapper(source.read_text())
        is_alike = all(spec[:1000] in wrapper.text for spec in loaded.loader.get_call_spec())
        if is_alike and wrapper.constants.keys() == set(loaded.get_constant_fqns()):
            yield wrapper
