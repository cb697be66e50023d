"""The one list of formats, compilers, conversions and array types. Each loads on first use."""

from __future__ import annotations

import importlib
import os
import pkgutil
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

from tensortap._core.errors import Error, first_line

Format: TypeAlias = str  # a key of `FORMATS`, or a form that only a conversion makes

# ONNX Runtime and OpenVINO send usage data unless these are set before they are imported, which a
# user's builder or script may be the first to do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")


@dataclass(frozen=True)
class FormatRegistration:
    """A format of models: how one is recognized, and the `Side` that stands for it."""

    side: str
    described: str  # as in "an ONNX model"
    suffixes: tuple[str, ...] = ()
    # The names of its objects' classes or of their bases. A common one comes after its package.
    classes: tuple[str, ...] = ()
    runs_itself: bool = False  # so under `compare` it needs no back end
    input_specs: str | None = None  # gives the `InputSpec`s that a model declares
    data_files: str | None = None  # gives the other files that a model's file needs
    mix: str | None = None  # gives the `Mix` of a model and its lowered copy in the same format
    tokenizer: str | None = None  # gives the tokens of some texts, if the model holds a tokenizer


# Any other callable is a PyTorch model too.
FORMATS = {
    "PyTorch": FormatRegistration(
        "tensortap._models.pytorch.side:TorchSide",
        "a PyTorch module or function, an ExportedProgram",
        (".pt2",),
        runs_itself=True,
        mix="tensortap._compare.lowered.pytorch:mix_of",
    ),
    "ONNX": FormatRegistration(
        "tensortap._models.onnx.side:OnnxSide",
        "an ONNX model",
        (".onnx",),
        ("ModelProto",),
        input_specs="tensortap._models.onnx.inputs:input_specs",
        data_files="tensortap._models.onnx.inputs:data_files",
        mix="tensortap._compare.lowered.switching:mix_of",
    ),
    "IR": FormatRegistration(
        "tensortap._compilers.openvino.ir.side:IrSide",
        "an OpenVINO model",
        (".xml",),
        ("openvino.Model",),
        input_specs="tensortap._compilers.openvino.ir.graph:input_specs",
        data_files="tensortap._compilers.openvino.ir.graph:data_files",
    ),
    "GGUF": FormatRegistration(
        "tensortap._compilers.llama.side:GgufSide",
        "a GGUF file",
        (".gguf",),
        input_specs="tensortap._models.sequences:input_specs",
        data_files="tensortap._compilers.llama.file:data_files",
        tokenizer="tensortap._compilers.llama.runtime:tokenized",
    ),
    "Relax": FormatRegistration(
        "tensortap._compilers.tvm.side:RelaxSide", "a Relax IRModule", classes=("IRModule",)
    ),
}


@dataclass(frozen=True)
class Registration:
    """A compiler: what makes it, which formats it accepts, and the package that it needs.

    `factory(options)` makes a `Compiler`. One that accepts PyTorch captures its graphs while the
    model runs, so its `factory(model, call, options, backward)` makes a whole `Subject`.
    """

    factory: str
    accepts: tuple[Format, ...]
    package: str
    extra: str
    # `precompiled(model, file, call, options)` makes the `Subject` of what a user has compiled.
    precompiled: str | None = None
    # `mixed(options)` runs the models with which the nodes of a lowered copy are ranked.
    mixed: str | None = None

    def takes(self, given: Format) -> bool:
        return given in self.accepts or self.opener(given) is not None

    def opener(self, given: Format) -> str | None:
        """The `Model` class that presents a model of that format as this compiler wants it."""
        return next(filter(None, (_MODELS.get((given, x)) for x in self.accepts)), None)


# A model's default is the first that takes it.
COMPILERS = {
    "inductor": Registration(
        "tensortap._compilers.inductor.subject:InductorSubject", ("PyTorch",), "torch", "torch"
    ),
    "fx": Registration("tensortap._compilers.fx.subject:open_fx", ("PyTorch",), "torch", "torch"),
    "onnxruntime": Registration(
        "tensortap._compilers.onnxruntime.compiler:OrtCompiler.of",
        ("ONNX",),
        "onnxruntime",
        "onnx",
        mixed="tensortap._compilers.onnxruntime.mixed:MixedRunner",
    ),
    "tvm": Registration(
        "tensortap._compilers.tvm.compiler:TvmCompiler.of",
        ("Relax", "ExportedProgram", "ONNX"),
        "tvm",
        "tvm",
    ),
    "aoti": Registration(
        "tensortap._compilers.aoti.subject:AotiSubject",
        ("PyTorch",),
        "torch",
        "torch",
        precompiled="tensortap._compilers.aoti.given:GivenPackage",
    ),
    "openvino": Registration(
        "tensortap._compilers.openvino.compiler:OpenVinoCompiler.of",
        ("ONNX", "IR"),
        "openvino",
        "openvino",
    ),
    "llama.cpp": Registration(
        "tensortap._compilers.llama.compiler:LlamaCompiler", ("GGUF",), "llama_cpp", "gguf"
    ),
}
# By the format that the user has, and the one that the compiler accepts.
_MODELS = {
    ("ONNX", "ONNX"): "tensortap._models.onnx.model:OnnxModel",
    ("PyTorch", "ExportedProgram"): "tensortap._convert.from_torch:TorchAsExported",
    ("PyTorch", "ONNX"): "tensortap._convert.to_onnx.conversion:TorchAsOnnx",
}
# Beside NumPy's, by the package and the name of their class.
ARRAY_TYPES = {
    ("torch", "Tensor"): "tensortap._torch.tensors:TENSORS",
    ("tensortap", "DeviceArray"): "tensortap._torch.device_arrays:DEVICE_ARRAYS",
}


def suffixes() -> dict[str, Format]:
    return {suffix: name for name, entry in FORMATS.items() for suffix in entry.suffixes}


def model_files() -> str:
    """As in "a .onnx, .pt2 or .xml file"."""
    *others, last = sorted(suffixes())
    return f"a {', '.join(others)} or {last} file"


def extras() -> dict[str, str]:
    """Each framework, with the extra that installs it."""
    compilers = {entry.package: entry.extra for entry in COMPILERS.values()}
    return {"torch": "torch", "onnx": "onnx", "onnxscript": "onnx", "gguf": "gguf", **compilers}


def load(name: str) -> Any:
    """The object `module:attribute`."""
    require(name.partition(":")[0])
    return pkgutil.resolve_name(name)


def require(module: str) -> ModuleType:
    """Import a module, or say which extra installs the framework that it lacks."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # A native library that is interrupted while it loads says that it failed to.
        if isinstance(error.__cause__ or error.__context__, KeyboardInterrupt):
            raise KeyboardInterrupt from error
        is_ours = module.startswith("tensortap.")
        raise missing((error.name or module) if is_ours else module, error) from error


def missing(module: str, error: ImportError) -> Error:
    """The error for a failed import, with the remedy if an extra of ours has the package."""
    extra = {**extras(), "transformers": "transformers"}.get(module.partition(".")[0])
    remedy = f" Install it with the [{extra}] extra: pip install 'tensortap[{extra}]'"
    return Error(f"{module} cannot be imported ({first_line(error)}).{remedy if extra else ''}")
