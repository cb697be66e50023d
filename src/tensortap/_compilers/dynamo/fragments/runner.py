"""A part of a model as Python text, which is both what is probed and what is handed over."""

from __future__ import annotations

import functools
import io
import itertools
import linecache
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tensortap._compilers.dynamo.compiled import MakeBackend, run_once
from tensortap._core.errors import Error, first_line
from tensortap._core.experiments import Code, WrongResult
from tensortap._core.results import Fact
from tensortap._core.subject import Call
from tensortap._models.pytorch import code, facts, flags
from tensortap._models.pytorch.model import TorchModel
from tensortap._numerics import results
from tensortap._numerics.comparison import Comparison
from tensortap._torch.tensors import is_on_gpu

_DATA_SUFFIX = ".data.pt"
_serial = itertools.count()

_CLAIM = "Under torch.compile, this function disagrees with eager PyTorch."
_RUNNING = """
{definition}


{autocast}def run(function):
    data = pathlib.Path(__file__).with_suffix("{suffix}")
    {unpack} = torch.load(data, weights_only={weights_only})
    torch.manual_seed(0)
    with torch.set_grad_enabled({backward}):
        output = function({arguments})
{backward_pass}    return {result}


expected = run(model)
actual = run(torch.compile({keywords}))"""
_BACKWARD_PASS = """\
    roots = [tensor for tensor in output if tensor.requires_grad]
    torch.autograd.backward(roots, [torch.randn(root.shape).to(root) for root in roots])
"""
_EAGERS_DRAWS = "torch._inductor.config.fallback_random = True  # the same numbers as in eager"
RESERVED = ("data", "function", "model", "output", "roots")


@dataclass(frozen=True)
class PythonFragment:
    """The text of a function `model`, which takes `inputs` and returns a tuple."""

    imports: Sequence[str]
    definition: str
    inputs: Mapping[str, Any]
    weights_only: bool = True
    # Gives the statements that a script needs before it, and that have run in this process.
    preamble: Callable[[], Sequence[str]] = tuple


@dataclass(frozen=True)
class FragmentRunner:
    """The settings of the whole model's compile, with which a fragment is probed."""

    backend: MakeBackend
    backend_name: str
    keywords: Mapping[str, Any]
    backward: bool

    def probe(self, fragment: PythonFragment) -> WrongResult | None:
        model = TorchModel(
            _define(fragment), Call(tuple(fragment.inputs.values())), self.backward, with_facts=True
        )
        own, draws = model.reference(), model.surveyed.draws
        # A script has no way to share Inductor's own random numbers, so a fragment draws eager's.
        with torch._inductor.config.patch({"fallback_random": True} if draws else {}):
            actual = run_once(model, self.keywords, self.backend)
        comparison = Comparison(actual, model.reference_for(actual.draws, own))
        for name in comparison.differing:
            if comparison.reference.reduced and comparison.is_allowed(
                comparison.measured(name, comparison.actual.get(name))
            ):
                continue
            found = results.mismatch_of(
                name, comparison.actual, comparison.expected, comparison.exact
            )
            if found and not comparison.doubt:
                got, want = actual.get(name), own.get(name, actual.get(name))
                lines = functools.partial(self._code, fragment, name, want, draws)
                return WrongResult(found, got, want, _CLAIM, lines)
        return None

    def _code(self, fragment: PythonFragment, name: str, value: Any, draws: bool) -> Code:
        inputs = list(fragment.inputs)
        settings = [_EAGERS_DRAWS] if draws and self.backend_name == "inductor" else []
        gpus = [x.device for x in tree_leaves(dict(fragment.inputs)) if is_on_gpu(x)]
        settings += flags.statements() if gpus else ()
        if (device := torch.get_default_device()).type != "cpu":
            settings.append(f'torch.set_default_device("{device}")')
        data = io.BytesIO()
        torch.save(tuple(fragment.inputs.values()), data)
        parts = ["\n".join(settings), *fragment.preamble(), fragment.definition]
        text = _RUNNING.format(
            definition="\n\n\n".join(filter(None, parts)),
            autocast="".join(
                f'@torch.autocast("{device}", {dtype})\n'
                for device, dtype in flags.autocasts().items()
            ),
            suffix=_DATA_SUFFIX,
            unpack=code.tuple_of(inputs),
            weights_only=fragment.weights_only,
            backward=self.backward,
            arguments=", ".join(inputs),
            backward_pass=_BACKWARD_PASS if self.backward else "",
            result=_test_of_memory(name, value, inputs)
            if isinstance(value, Fact)
            else _as_python(name),
            keywords=", ".join(["model", *self._keywords()]),
        )
        version = f"torch {torch.__version__} ({_processor(gpus)})"
        imports = ["import pathlib", *fragment.imports]
        return Code([text], imports, [version], {_DATA_SUFFIX: data.getvalue()})

    def _keywords(self) -> list[str]:
        backend = {} if self.backend_name == "inductor" else {"backend": self.backend_name}
        return [f"{key}={code.literal(x, str)}" for key, x in {**self.keywords, **backend}.items()]


def _as_python(result: str) -> str:
    return re.sub(r"\.(\d+)\b", r"[\1]", result)


def _test_of_memory(name: str, fact: Fact, inputs: Sequence[str]) -> str:
    """Python for which inputs a result shares its memory with."""
    if not (fact.about and name == facts.memory_name(fact.about)):
        raise Error(f"a script cannot compare {name}")
    address = ".untyped_storage().data_ptr()"
    among = f"for x in {code.tuple_of(inputs)} if torch.is_tensor(x)"
    return f"[{_as_python(fact.about)}{address} == x{address} {among}]"


def _define(fragment: PythonFragment) -> Callable[..., Any]:
    text = "\n".join([*fragment.imports, fragment.definition, ""])
    file = f"<fragment {next(_serial)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "fragment"}
    try:
        exec(compile(text, file, "exec", dont_inherit=True), namespace)
    except Exception as error:
        raise Error(f"This part of the model cannot stand alone: {first_line(error)}") from error
    function: Callable[..., Any] = namespace["model"]
    return function


def _processor(gpus: Sequence[torch.device]) -> str:
    if gpus and torch.cuda.is_available():
        return str(torch.cuda.get_device_name(gpus[0]))
    return str(torch.backends.cpu.get_cpu_capability())
