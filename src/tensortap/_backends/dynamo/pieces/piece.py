"""A part of a model as Python text, which is both what is probed and what is handed over."""

from __future__ import annotations

import io
import itertools
import linecache
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tensortap._backends.dynamo.compiled import MakeBackend, run_once
from tensortap._backends.pytorch import code, facts, script
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core import arrays
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Mismatch
from tensortap._core.results import Fact
from tensortap._core.subject import Call, Script
from tensortap._numerics import measure, results
from tensortap._numerics.bands import bands_of
from tensortap._numerics.comparison import Comparison

_DATA_SUFFIX = ".data.pt"
_serial = itertools.count()

_SCRIPT = '''\
"""torch.compile gives a wrong result. This prints MISMATCH and exits 1 while it does.

Seen with torch {version} and Python {python} on {machine}.
"""

import pathlib
import sys
{imports}


{definition}


def run(function):
    data = pathlib.Path(__file__).with_suffix("{suffix}")
    {unpack} = torch.load(data, weights_only={weights_only})
    torch.manual_seed(0)
    with torch.set_grad_enabled({backward}):
        output = function({arguments})
{backward_pass}    return {result}


expected = run(model)
actual = run(torch.compile({keywords}))
try:
    torch.testing.assert_close(actual, expected, rtol={rtol:.1g}, atol={atol:.1g}, equal_nan=True)
except AssertionError as error:
    print(f"MISMATCH with torch {{torch.__version__}}: {{error}}")
    sys.exit(1)
print("The results agree.")
'''
_BACKWARD_PASS = """\
    roots = [tensor for tensor in output if tensor.requires_grad]
    torch.autograd.backward(roots, [torch.randn(root.shape).to(root) for root in roots])
"""
_EAGERS_DRAWS = "torch._inductor.config.fallback_random = True  # the same numbers as in eager"
RESERVED = ("data", "function", "model", "output", "roots")


@dataclass(frozen=True)
class Piece:
    """`definition` defines the function `model`, which takes `inputs` and returns a tuple."""

    imports: Sequence[str]
    definition: str
    inputs: Mapping[str, Any]
    weights_only: bool = True
    # Statements that a script needs before it, and that have already run in this process.
    preamble: Sequence[str] = ()


class _Failure(NamedTuple):
    result: str
    mismatch: Mismatch
    value: Any  # the right one, if there is one
    draws: bool  # the piece draws random numbers


@dataclass(frozen=True)
class Bench:
    """Compiles pieces as the whole model was compiled."""

    backend: MakeBackend
    backend_name: str
    keywords: Mapping[str, Any]
    backward: bool

    def probe(self, piece: Piece) -> Mismatch | None:
        failure = self._failure(piece)
        return failure.mismatch if failure else None

    def _failure(self, piece: Piece) -> _Failure | None:
        model = TorchModel(
            _define(piece), Call(tuple(piece.inputs.values())), self.backward, with_facts=True
        )
        own, draws = model.reference(), model.surveyed.draws
        # A script has no way to share Inductor's own random numbers, so a piece draws eager's.
        with torch._inductor.config.patch({"fallback_random": True} if draws else {}):
            actual = run_once(model, self.keywords, self.backend)
        comparison = Comparison(actual, model.reference_for(actual.draws, own))
        for name in comparison.differing:
            found = results.mismatch_of(
                name, comparison.actual, comparison.expected, comparison.exact
            )
            if found and not comparison.doubt:
                return _Failure(name, found, own.get(name, actual.get(name)), draws)
        return None

    def script(self, piece: Piece) -> Script:
        failure = self._failure(piece)
        if failure is None:
            raise Error("the fault did not show a second time")
        name, mismatch, value, draws = failure
        result, roundoff, scale = _as_python(name), 0.0, 0.0
        if isinstance(value, Fact):
            result = _test_of_memory(name, value, list(piece.inputs))
        else:
            array = arrays.to_numpy(value)
            roundoff, scale = measure.roundoff(array.dtype), bands_of(array)[0].scale
        settings = [_EAGERS_DRAWS] if draws and self.backend_name == "inductor" else []
        data = io.BytesIO()
        torch.save(tuple(piece.inputs.values()), data)
        text = _SCRIPT.format(
            version=torch.__version__,
            python=platform.python_version(),
            machine=_machine(piece),
            imports="\n".join(piece.imports),
            definition="\n\n\n".join([*settings, *piece.preamble, piece.definition]),
            suffix=_DATA_SUFFIX,
            unpack=script.tuple_of(list(piece.inputs)),
            weights_only=piece.weights_only,
            backward=self.backward,
            arguments=", ".join(piece.inputs),
            backward_pass=_BACKWARD_PASS if self.backward else "",
            result=result,
            keywords=", ".join(["model", *self._keywords()]),
            rtol=min(256 * roundoff, max(4 * roundoff, 1e-4)),
            atol=2 * mismatch.allowed or 64 * roundoff * min(scale, 1.0),
        )
        return Script(text, {_DATA_SUFFIX: data.getvalue()})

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
    among = f"for x in {script.tuple_of(inputs)} if torch.is_tensor(x)"
    return f"[{_as_python(fact.about)}{address} == x{address} {among}]"


def _define(piece: Piece) -> Callable[..., Any]:
    text = "\n".join([*piece.imports, piece.definition, ""])
    file = f"<piece {next(_serial)}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace: dict[str, Any] = {"__name__": "piece"}
    try:
        exec(compile(text, file, "exec", dont_inherit=True), namespace)
    except Exception as error:
        raise Error(f"This part of the model cannot stand alone: {first_line(error)}") from error
    function: Callable[..., Any] = namespace["model"]
    return function


def _machine(piece: Piece) -> str:
    if any(arrays.is_tensor(x) and x.is_cuda for x in piece.inputs.values()):
        return str(torch.cuda.get_device_name())
    return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
