"""The second process on macOS and Windows, which is a new one and not a fork."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

MAIN = """\
import sys
from tensortap._cli import crashes, main
crashes._FORKS = False
sys.exit(main.main())
"""
BUILDER = """\
import os, numpy, onnx.parser, onnxruntime
from tensortap._diagnose.narrow import Narrowing
run = onnxruntime.InferenceSession.run
onnxruntime.InferenceSession.run = lambda *given: {}
Narrowing.run = lambda self: os.abort()
def build():
    text = '<ir_version: 10, opset_import: ["": 21]> g(float[2] x) => (float[2] y) {{y = Sin(x)}}'
    return onnx.parser.parse_model(text), numpy.ones(2, "f")
"""


@pytest.mark.parametrize(
    ("run", "status"), [("[y + 1 for y in run(*given)]", 1), ("os.abort()", 2)]
)
def test_a_native_crash_is_reported_with_what_was_found(run, status):
    Path("model.py").write_text(BUILDER.format(run))
    command = [sys.executable, "-c", MAIN, "check", "model.py:build", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status and "native code crashed" in done.stderr, done.stderr
    assert status == 2 or json.loads(done.stdout)["verdict"] == "fault"
