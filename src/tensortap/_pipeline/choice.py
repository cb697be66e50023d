"""Telling a model's format, and choosing its compiler."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensortap._core import decoders, protected, registry
from tensortap._core.errors import Error
from tensortap._core.model import Compiler, Model
from tensortap._core.registry import Format
from tensortap._core.side import Side
from tensortap._core.subject import Call, Subject
from tensortap._pipeline.pipeline import Pipeline
from tensortap._report.about import title_of

_HUB = "hf:"


def is_pretrained(model: object) -> bool:
    """Whether it is the folder of a transformers model, or its name on the hub."""
    if not isinstance(model, str | os.PathLike):
        return False
    return os.fspath(model).startswith(_HUB) or os.path.isfile(Path(model, "config.json"))


def loaded(model: object) -> object:
    """A transformers model in place of its folder or its name, and any other model as it is."""
    if not is_pretrained(model):
        return model
    name = os.fspath(model)  # type: ignore[call-overload]
    if not (name := name.removeprefix(_HUB)):
        raise Error(f"Name a model after {_HUB}, as in {_HUB}distilbert/distilgpt2.")
    for path in Path(name).iterdir() if os.path.isdir(name) else ():
        protected.note(path)
    return registry.load("tensortap._models.pretrained.loading:load")(name)


def completed(model: object, call: Call) -> Call:
    """A call of an exported language model, with the inputs that follow from its tokens."""
    specs = registration_of(model).input_specs
    if not (specs and decoders.IDS in call.kwargs and not call.args):
        return call
    return Call((), {**call.kwargs, **decoders.implied(call.kwargs, registry.load(specs)(model))})


def format_of(model: object) -> Format:
    if is_pretrained(model):
        return "PyTorch"
    if isinstance(model, str | os.PathLike):
        if found := registry.suffixes().get(Path(model).suffix.lower()):
            return found
        if os.path.isdir(model):
            raise Error(
                f"The folder {model} has no config.json, so it is not a transformers model."
            )
        raise Error(f"{model} is not a model file that can be read. Give {registry.model_files()}.")
    bases = [(x.__module__.partition(".")[0], x.__name__) for x in type(model).__mro__]
    classes = {spelled for package, name in bases for spelled in (name, f"{package}.{name}")}
    for name, entry in registry.FORMATS.items():
        if classes.intersection(entry.classes):
            return name
    if callable(model) and not isinstance(model, type):
        return "PyTorch"
    kinds = ", ".join(entry.described for entry in registry.FORMATS.values())
    raise Error(
        f"A {type(model).__name__} is not a model. Give {kinds}, or a path to "
        f"{registry.model_files()}."
    )


def registration_of(model: object) -> registry.FormatRegistration:
    return registry.FORMATS[format_of(model)]


def own_tokens(model: object, texts: Sequence[str]) -> list[list[int]] | None:
    """Those of each text, if the model's file holds a tokenizer."""
    tokenizer = registration_of(model).tokenizer
    return registry.load(tokenizer)(model, texts) if tokenizer else None


def open_side(model: object, options: Mapping[str, object] | None = None) -> Side:
    refuse_package(model)
    side: Side = registry.load(registration_of(model).side)(loaded(model), title_of(model))
    side.options = options or {}
    return side


def is_package(model: object) -> bool:
    """Whether it is a package of AOTInductor, in its file or loaded."""
    return type(model).__name__ == "AOTICompiledModel" or _has_folder(model, "data/aotinductor")


def refuse_package(model: object) -> None:
    """An archive may hold the exported program too, which is a model like any other."""
    if is_package(model) and not _has_folder(model, "models"):
        name = Path(model).name if isinstance(model, str | os.PathLike) else "package.pt2"
        raise Error(
            "An AOTInductor package is compiled already, and has no reference of its own. Hold it "
            f"to its model with compare, as in: tensortap compare model.py:build {name}"
        )


def _has_folder(model: object, folder: str) -> bool:
    if not (isinstance(model, str | os.PathLike) and zipfile.is_zipfile(model)):
        return False
    with zipfile.ZipFile(model) as archive:
        return any(f"/{folder}/" in name for name in archive.namelist())


def open_subject(
    model: object,
    call: Call,
    backend: str | None,
    options: Mapping[str, object] | None,
    backward: bool,
) -> Subject:
    refuse_package(model)
    given = format_of(model)
    choices = [name for name, entry in registry.COMPILERS.items() if entry.takes(given)]
    name = choices[0] if backend is None else backend
    if name not in choices:
        listed = ", ".join(choices)
        raise Error(f"{name!r} is not a backend for this {given} model. Choose: {listed}.")
    if options is not None and not isinstance(options, Mapping):
        raise Error(f"options must be a mapping, not {type(options).__name__}.")
    entry, options = registry.COMPILERS[name], dict(options or {})
    captures = "PyTorch" in entry.accepts
    if backward and not captures:
        raise Error(f"{name} computes no gradients. Leave out backward, or choose inductor.")
    registry.require(entry.package)
    if captures:
        subject: Subject = registry.load(entry.factory)(model, call, options, backward)
        return subject
    return _open_pipeline(entry, model, call, options)


def _open_pipeline(
    entry: registry.Registration, whole: object, call: Call, options: dict[str, object]
) -> Pipeline:
    opener = entry.opener(format_of(whole))
    converting = {
        key: options.pop(key)
        for key in (registry.load(opener).options if opener else ())
        if key in options
    }
    compiler: Compiler = registry.load(entry.factory)(options)

    def open_model(model: object, call: Call) -> Model:
        opener = entry.opener(format_of(model))
        if opener is None:
            return compiler.own_model(model, call)
        kind = registry.load(opener)
        keywords = {key: x for key, x in converting.items() if key in kind.options}
        if model is not whole and keywords.get("dynamic_shapes"):  # a fragment has other inputs
            keywords["dynamic_shapes"] = True
        opened: Model = kind(model, call, **keywords)
        return opened

    return Pipeline(whole, call, compiler, open_model)
