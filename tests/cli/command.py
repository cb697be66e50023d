"""Running the command line from a test, and small models to run it on."""

from __future__ import annotations

import contextlib
import io
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.parser

from tensortap._cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda word: 1 / 0)

    def refused(self, *words):
        """Bad input gets a short message with the cause, exit status 2 and no traceback."""
        assert self.status == 2, self
        message = self.err[self.err.index("tensortap: error:") :]
        assert self.out == ""
        assert "Traceback" not in self.err and "Unexpected" not in message
        assert len(message) < 700
        assert [word for word in words if word not in message] == [], message


def tensortap(*words) -> Outcome:
    """In this process, which has the frameworks loaded already."""
    out, err, path = io.StringIO(), io.StringIO(), list(sys.path)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        finally:
            sys.path[:] = path
    return Outcome(status, out.getvalue(), err.getvalue())


def command(*words) -> list[str]:
    return [sys.executable, "-m", "tensortap", *map(str, words)]


def in_own_process(*words, **keywords) -> Outcome:
    done = subprocess.run(command(*words), capture_output=True, text=True, timeout=300, **keywords)
    return Outcome(done.returncode, done.stdout, done.stderr)


def save_onnx(path: Path | str, graph: str) -> Path:
    header = '<ir_version: 10, opset_import: ["": 21]>'
    onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)
    return Path(path)


SCALED = """
scaled (float[batch, 3] x, int32[batch, 3] counts) => (float[batch, 3] y) {
    weights = Cast<to = 1>(counts)
    product = Mul(x, weights)
    y = Tanh(product)
}"""

MLP = """\
import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = torch.nn.Linear(8, 16)
        self.last = torch.nn.Linear(16, 4)
        self.gain = 1.5

    def forward(self, x):
        hidden = self.first(x)
        hidden = torch.relu(hidden)
        hidden = hidden * self.gain
        hidden = hidden + 0.25
        out = self.last(hidden)
        return torch.softmax(out, dim=-1)


def build(dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(6, 8)
    return Model().eval().to(dtype), (x.to(dtype),)


def half():
    return build(torch.bfloat16)
"""


def line_of(source: str, code: str) -> int:
    return next(number for number, text in enumerate(source.splitlines(), 1) if code in text)
