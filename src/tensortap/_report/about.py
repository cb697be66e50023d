"""What was run: the model, its compiler, the options and the versions."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from tensortap._core import registry
from tensortap._core.subject import Subject

# Short texts under their labels, in the order in which a page shows them.
About: TypeAlias = Mapping[str, str]

NO_OPTIONS = "none given"
_LIBRARIES = ("numpy", *registry.extras(), "triton", "transformers")


def title_of(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return Path(model).name
    if type(model).__name__ == "ModelProto":
        return f"the ONNX graph {model.graph.name}".strip()  # type: ignore[attr-defined]
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    return str(getattr(model, "__name__", type(model).__name__))


def compiler(name: str, options: Mapping[str, object] | None) -> About:
    given = (f"{key}={_shown(value)}" for key, value in (options or {}).items())
    return {"Compiler": name, "Options": ", ".join(given) or NO_OPTIONS}


def compiler_of(subject: Subject, options: Mapping[str, object] | None) -> About:
    """A model that came compiled has brought keywords of its own."""
    own = {key: x for key, x in getattr(subject, "keywords", {}).items() if x != {}}
    return compiler(subject.name, options or own)


def two_models(
    reference: object, other: object, name: str, options: Mapping[str, object] | None
) -> About:
    titles = {"Reference": title_of(reference), "Other model": title_of(other)}
    return {**titles, **compiler(name, options)}


def _shown(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_shown(x)}" for key, x in value.items()) + "}"
    return title_of(value) if callable(value) else repr(value)


def libraries() -> dict[str, str]:
    """The version of each that this process has loaded."""
    loaded = (name for name in _LIBRARIES if name in sys.modules)
    return {
        "python": platform.python_version(),
        "tensortap": importlib.metadata.version("tensortap"),
        **{name: _version_of(name) for name in loaded},
    }


def _version_of(name: str) -> str:
    installed = (x.version for x in importlib.metadata.distributions(name=name))
    return str(getattr(sys.modules[name], "__version__", None) or next(installed, "unknown"))


def versions(of: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in of.items())
