"""Models, options and outputs that cannot be used."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.command import tensortap

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.mark.parametrize("name", ["model.onnx", "model.pt2"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "does not exist"), (b"", "empty"), (LFS_POINTER, "Git LFS"), ("cut", "truncated")],
)
def test_a_model_file_that_is_not_there_in_full(name, content, cause):
    if content is not None:
        whole = Path("scaled.onnx").read_bytes()
        Path(name).write_bytes(whole[:60] if content == "cut" else content)
    tensortap("check", name).refused(name, cause)


def test_missing_external_data():
    model = onnx.load("scaled.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 3), "i4"), "counts"))
    del model.graph.input[1]
    onnx.save(model, "big.onnx", save_as_external_data=True, location="big.data", size_threshold=0)
    assert tensortap("check", "big.onnx").status == 0
    Path("big.data").unlink()
    tensortap("check", "big.onnx").refused("big.data")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def make(): ...", ["no function 'build'", "make"]),
        ("def build(): ...", ["returned None", "(model, inputs)"]),
        ("def build(): return 1, 2, 3", ["a tuple of 3"]),
        ("def build(): return 1, 2", ["bad.py:build", "int is not a model"]),
        ("def build(size): ...", ["bad.py:build", "size"]),
        ("def build():\n    return 1 / 0", ["bad.py:2", "ZeroDivisionError", "return 1 / 0"]),
        ("def build(:", ["SyntaxError", "line 1"]),
        ("import no_such_library", ["bad.py:1", "no_such_library"]),
        ("raise SystemExit(0)", ["bad.py:1", "SystemExit"]),
    ],
)
def test_a_bad_builder(source, words):
    Path("bad.py").write_text(source)
    tensortap("check", "bad.py:build").refused(*words)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nope.py:build"], ["nope.py", "does not exist"]),
        (["no.such.module:build"], ["no.such.module"]),
        (["weights.bin"], ["weights.bin", ".onnx"]),
        (["scaled.onnx", "--backend", "inductor"], ["onnxruntime, tvm"]),
        (["scaled.onnx", "--option", "speed=11"], ["speed", "optimization_level"]),
        (["scaled.onnx", "--option", "speed"], ["KEY=VALUE"]),
        (["scaled.onnx", "--budget", "nan"], ["budget"]),
        (["scaled.onnx", "--input", "x.npy"], ["--input is not an option", "mean --inputs?"]),
        (["scaled.onnx", "--input-shapes", "x:[2,3] counts:[4,3]"], ["counts int32[4, 3]"]),
        (["scaled.onnx", "--seed", "-1"], ["--seed"]),
        (["scaled.onnx", "--backward"], ["gradients"]),
    ],
)
def test_bad_arguments(arguments, words):
    tensortap("check", *arguments).refused(*words)


@pytest.mark.parametrize(
    "arguments",
    [
        ["check", "--html", "mlp.py/report.html"],
        ["check", "--repro", "."],
        ["trace", "--record", "mlp.py/recording"],
        ["trace", "--record", "."],
        ["get", "0", "-o", "mlp.py/value.npy"],
        ["get", "0", "-o", "value.txt"],
    ],
)
def test_an_unwritable_output_is_refused_before_any_work(arguments):
    Path("work.py").write_text("open('started', 'w')")
    tensortap(arguments[0], "work.py:build", *arguments[1:]).refused(arguments[-1])
    assert not Path("started").exists()


def test_a_traceback_is_shown_on_request():
    for words in [("--traceback", "check", "nope.onnx"), ("check", "nope.onnx", "--traceback")]:
        outcome = tensortap(*words)
        assert outcome.status == 2 and "Traceback" in outcome.err
