"""A part of a model as Python text, which is both what is probed and what is handed over."""

from __future__ import annotations

import io
import itertools
import linecache
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensortap._backends.dynamo.compiled import MakeBackend, run_once
from tensortap._backends.pytorch import code, script
from tensortap._backends.pytorch.model import TorchModel
from tensortap._core import arrays
from tensortap._core.errors import Error, first_line
from tensortap._core.findings import Mismatch
from tensortap._core.subject import Call, Script
from tensortap._numerics import measure, results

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


@dataclass(frozen=True)
class Bench:
    """Compiles pieces as the whole model was compiled."""

    backend: MakeBackend
    backend_name: str
    keywords: Mapping[str, Any]
    backward: bool

    def probe(self, piece: Piece) -> Mismatch | None:
        failure = self._failure(piece)
        return failure[1] if failure else None

    def _failure(self, piece: Piece) -> tuple[str, Mismatch, Any] | None:
        model = TorchModel(_define(piece), Call(tuple(piece.inputs.values())), self.backward)
        expected = model.reference()
        actual = run_once(model, self.keywords, self.backend)
        if not results.differing(actual, expected):
            return None
        try:
            exact = model.reference(precise=True)
        except Error:
            exact = None  # the test is then only a little stricter
        found = results.first_mismatch(actual, expected, exact)
        return found and (*found, expected.get(found[0], actual.get(found[0])))

    def script(self, piece: Piece) -> Script:
        failure = self._failure(piece)
        if failure is None:
            raise Error("the fault did not show a second time")
        name, mismatch, value = failure
        roundoff = measure.roundoff(arrays.to_numpy(value).dtype)
        data = io.BytesIO()
        torch.save(tuple(piece.inputs.values()), data)
        text = _SCRIPT.format(
            version=torch.__version__,
            python=platform.python_version(),
            machine=_machine(piece),
            imports="\n".join(piece.imports),
            definition="\n\n\n".join([*piece.preamble, piece.definition]),
            suffix=_DATA_SUFFIX,
            unpack=script.tuple_of(list(piece.inputs)),
            weights_only=piece.weights_only,
            backward=self.backward,
            arguments=", ".join(piece.inputs),
            backward_pass=_BACKWARD_PASS if self.backward else "",
            result=re.sub(r"\.(\d+)\b", r"[\1]", name),
            keywords=", ".join(["model", *self._keywords()]),
            rtol=min(256 * roundoff, max(4 * roundoff, 1e-4)),
            atol=2 * mismatch.allowed or 64 * roundoff,
        )
        return Script(text, {_DATA_SUFFIX: data.getvalue()})

    def _keywords(self) -> list[str]:
        backend = {} if self.backend_name == "inductor" else {"backend": self.backend_name}
        return [f"{key}={code.literal(x, str)}" for key, x in {**self.keywords, **backend}.items()]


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
