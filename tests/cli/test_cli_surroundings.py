"""Files, folders and signals as a shell really hands them over."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from cli.command import command, in_own_process, save_onnx, tensortap

from tensortap._core import registry


@pytest.mark.parametrize("order", [sorted, list, lambda names: names[::-1]])
def test_numbered_files_go_by_number_unless_the_user_ordered_them(order):
    names = [f"v{k}" for k in range(12)]
    inputs = ", ".join(f"float[1] {name}" for name in names)
    save_onnx(
        "m.onnx", f"m ({inputs}) => (float[12] y) {{ y = Concat<axis=0>({', '.join(names)}) }}"
    )
    for k in range(12):
        np.save(f"in_{k}.npy", np.float32([k]))
    files = order([f"in_{k}.npy" for k in range(12)])
    tensortap("get", "m.onnx", "y", "-o", "y.npy", "--inputs", *files)
    assert np.load("y.npy").tolist() == sorted(range(12), reverse=files[0] == "in_11.npy")


def test_a_saved_tensor_keeps_its_strides():
    source = "import torch\ndef build():\n    return lambda x: x * x.stride(0), torch.ones(3, 3)\n"
    Path("m.py").write_text(source)
    torch.save(torch.ones(3, 3).T, "x.pt")
    tensortap("get", "m.py:build", "mul", "--backend", "fx", "--inputs", "x.pt", "-o", "y.npy")
    assert np.load("y.npy").max() == 1


def test_a_missing_named_file_is_named():
    tensortap("check", "scaled.onnx", "--inputs", "x=nope.npy").refused(": nope.npy does not exist")


def test_a_dimension_that_is_a_sum():
    graph = """m (float[past] k, float[length] x, float[n] mask) => (float[n] y) {
        c = Concat<axis = 0>(k, x) y = Mul(c, mask) }"""
    model = onnx.load(save_onnx("m.onnx", graph))
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past + length"
    onnx.save(model, "m.onnx")
    assert tensortap("check", "m.onnx", "--input-shapes", "k:[5]").status == 0


def test_a_builder_has_its_own_arguments_and_folder():
    os.mkdir("sub")
    Path("b.py").write_text(
        "import argparse, os\nargparse.ArgumentParser().parse_args()\n"
        "def build():\n    os.chdir('sub')\n    return '../scaled.onnx', None\n"
    )
    assert tensortap("get", "b.py:build", "y", "-o", "y.npy").status == 0
    assert Path("y.npy").exists() and Path("b.py").exists()


def test_a_closed_stderr_does_not_change_the_status():
    outcome = in_own_process("check", "scaled.onnx", preexec_fn=lambda: os.close(2))
    assert outcome.status == 0 and outcome.out.startswith("MATCH")


def test_a_terminated_command_leaves_no_temporary_folder():
    (temporary := Path("temporary").absolute()).mkdir()
    Path("b.py").write_text(
        "import numpy, time, tensortap\ndef build():\n"
        "    program = tensortap.load('scaled.onnx', (numpy.ones((1, 3), 'f'), [[1, 2, 3]]))\n"
        "    open('ready', 'w')\n    time.sleep(60)\n"
    )
    variables = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command("check", "b.py:build"), env=variables) as process:
        while process.poll() is None and not Path("ready").exists():
            time.sleep(0.02)
        assert list(temporary.glob("tensortap-*"))
        process.send_signal(signal.SIGTERM)
    assert not list(temporary.glob("tensortap-*"))


def test_an_interrupted_import_is_not_a_missing_package(monkeypatch):
    Path("slow_library.py").write_text("raise ImportError('failed') from KeyboardInterrupt()\n")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(KeyboardInterrupt):
        registry.require("slow_library")


def test_a_lack_of_memory_is_not_the_models_failure():
    source = "import torch\ndef build():\n    return lambda x: x.repeat(2**48), torch.ones(4)\n"
    Path("m.py").write_text(source)
    tensortap("check", "m.py:build", "--backend", "fx").refused("not enough memory", "m.py:3")


def test_zeroed_bytes_in_a_value_file_are_damage_and_not_a_difference():
    for name in "ab":
        tensortap("trace", "scaled.onnx", "--record", name)
    file = sorted(Path("b").rglob("*.safetensors"))[-2]
    file.write_bytes(file.read_bytes()[:-24] + bytes(24))
    outcome = tensortap("diff", "a", "b")
    assert outcome.status == 3 and file.name in outcome.out
