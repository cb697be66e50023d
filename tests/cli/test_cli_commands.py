"""check, trace and get, as a user runs them."""

import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from cli.command import MLP, SCALED, command, in_own_process, line_of, save_onnx, tensortap

from tensortap._cli import terminal

CASES = Path(__file__).parents[1] / "cases"
ORT_FAULT = f"{CASES / 'ort_integer_reciprocal_mask.py'}:build"


def test_a_healthy_model_matches():
    outcome = tensortap("check", "mlp.py:build", "--backend", "fx", "--backward")
    assert outcome.status == 0
    assert outcome.out.startswith("MATCH")


def test_a_fault_exits_1_with_its_reproducer_and_page_in_new_folders():
    outcome = tensortap("check", ORT_FAULT, "--json", "--repro", "a/bug.py", "--html", "b/r.html")
    assert (outcome.status, outcome.json["verdict"]) == (1, "fault")
    assert "InferenceSession" in Path("a/bug.py").read_text()
    assert "FAULT" in Path("b/r.html").read_text()


def test_a_reproducer_that_cannot_be_written_leaves_the_verdict_alone():
    outcome = tensortap("check", ORT_FAULT, "--json", "--budget", "0", "--repro", "bug.py")
    assert (outcome.status, outcome.json["verdict"]) == (1, "fault")
    assert "No reproducer" in outcome.err
    assert any("No reproducer" in warning for warning in outcome.json["warnings"])
    assert not Path("bug.py").exists()


def test_options_are_literals_or_text():
    options = ["--option", "optimization_level=disable", "--option", "disabled_optimizers=[]"]
    assert tensortap("check", ORT_FAULT).status == 1
    assert tensortap("check", ORT_FAULT, *options).status == 0


def test_nothing_to_compare_exits_3():
    Path("void.py").write_text(
        "import torch\ndef build():\n    return lambda x: None, torch.ones(2)\n"
    )
    assert tensortap("check", "void.py:build", "--backend", "fx").status == 3
    assert "NO COMPILED STEP" in tensortap("trace", "void.py:build", "--backend", "fx").out


def test_a_model_may_import_its_neighbours_or_be_in_a_package():
    Path("my modèles").mkdir()
    Path("my modèles/file_beside_model.py").write_text("PATH = 'scaled.onnx'\n")
    Path("my modèles/net v2.py").write_text(
        "from file_beside_model import PATH\ndef build():\n    return PATH, None\n"
    )
    assert tensortap("check", "my modèles/net v2.py:build").status == 0
    Path("zoo_of_models").mkdir()
    Path("zoo_of_models/paths.py").write_text("PATH = 'scaled.onnx'\n")
    Path("zoo_of_models/net.py").write_text(
        "from .paths import PATH\ndef build():\n    return PATH, None\n"
    )
    assert tensortap("check", "zoo_of_models.net:build").status == 0
    tensortap("check", "zoo_of_models/net.py:build").refused("package.module:function")


def test_stdout_is_one_json_document_whoever_prints():
    Path("noisy.py").write_text(
        "import atexit, ctypes, os, sys\n"
        "def build():\n"
        "    print('python'); sys.__stdout__.write('original'); os.system('echo child')\n"
        "    ctypes.CDLL(None).printf(b'native'); atexit.register(print, 'exiting')\n"
        "    return 'scaled.onnx', None\n"
    )
    outcome = in_own_process("check", "noisy.py:build", "--json")
    assert (outcome.status, outcome.json["verdict"]) == (0, "match")
    assert all(x in outcome.err for x in ["python", "original", "child", "native", "exiting"])


def test_trace_lists_each_step():
    outcome = tensortap("trace", "mlp.py:build", "--backend", "fx", "--time")
    row = next(row for row in outcome.out.splitlines() if "torch.relu" in row)
    assert re.search(r"float32\[6, 16\] +0 +[\d.]+ +[\d.]+ +0 +0 +[\d.]+ ms", row)
    assert row.endswith(f"mlp.py:{line_of(MLP, 'torch.relu')}")
    assert "The slowest steps" in outcome.out


def test_the_table_fits_a_terminal(monkeypatch):
    def widest():
        return max(map(len, tensortap("trace", "mlp.py:build", "--backend", "fx").out.split("\n")))

    assert widest() > 105
    monkeypatch.setattr(terminal, "width", lambda: 105)
    assert widest() <= 105


def test_trace_counts_nans_and_infinities():
    save_onnx("log.onnx", "g (float[4] x) => (float[4] y) { y = Log(x) }")
    Path("x.json").write_text("[-1, -2, 0, 1]")
    outcome = tensortap("trace", "log.onnx", "--inputs", "x.json")
    assert re.search(r"float32\[4\] +0 +0 +0 +2 +1", outcome.out)
    assert "The first value with a NaN is y" in outcome.out


def test_a_selection_that_matches_nothing_shows_what_exists_and_records_nothing():
    outcome = tensortap("trace", "scaled.onnx", "--select", "prodcut", "--record", "out")
    outcome.refused("prodcut", "product")
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_fused_line_is_recomputed_and_marked():
    place = f"mlp.py:{line_of(MLP, '* self.gain')}"
    rows = tensortap("trace", "mlp.py:build", "--select", place).out.splitlines()
    assert "~" in rows[1] and rows[1].endswith(place) and rows[2] == ""
    name = rows[1].split()[1]
    assert "recomputed" in tensortap("get", "mlp.py:build", name).out


def test_get_saves_a_value_by_name_or_index():
    np.savez("in.npz", x=np.float32([[1, 2, 3]]), counts=np.int32([[4, 5, 6]]))
    by_name = tensortap("get", "scaled.onnx", "product", "--inputs", "in.npz", "-o", "a/p.npy")
    assert "min 4, max 18" in by_name.out
    assert np.load("a/p.npy").tolist() == [[4, 10, 18]]
    assert tensortap("get", "scaled.onnx", "1", "--inputs", "in.npz").out == by_name.out
    tensortap("get", "scaled.onnx", "prodcut").refused("product")
    tensortap("get", "scaled.onnx", "99").refused("no step 99")


def test_get_saves_bfloat16_exactly():
    outcome = tensortap("get", "mlp.py:half", "x", "--backend", "fx", "-o", "x.npy")
    assert "saved exactly as float32" in outcome.out
    saved = torch.from_numpy(np.load("x.npy"))
    assert saved.shape == (6, 8) and torch.equal(saved.bfloat16().float(), saved)


def test_names_are_never_markup_or_escape_codes():
    name = "[red]\x1b[2J../../x"
    save_onnx("odd.onnx", f'g (float[2] x) => (float[2] "{name}") {{ "{name}" = Neg(x) }}')
    outputs = [
        tensortap("trace", "odd.onnx", "--record", "deep/down/recording").out,
        tensortap("get", "odd.onnx", name).out,
        tensortap("view", "deep/down/recording").out,
        tensortap("get", "odd.onnx", "nope").err,
    ]
    assert all("[red]\\x1b[2J../../x" in text and "\x1b" not in text for text in outputs)
    assert not list(Path().rglob("x*"))


def test_version_and_help():
    listed = tensortap("--version").out
    assert all(re.search(rf"{x} +\d", listed) for x in ["tensortap", "torch", "onnxruntime", "tvm"])
    for words in [(), ("check",), ("trace",), ("get",), ("run",), ("diff",), ("view",)]:
        assert "examples:\n  tensortap " in tensortap(*words, "--help").out


@pytest.mark.parametrize(("setting", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_follows_the_terminal(setting, coloured):
    ours, theirs = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", **setting}
    subprocess.run(command("check", "scaled.onnx"), stdout=theirs, env=environment, check=True)
    shown = os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"MATCH" in shown and (b"\x1b[" in shown) == coloured


def test_a_native_crash_is_reported_with_its_stage():
    Path("crash.py").write_text("import ctypes\ndef build():\n    ctypes.string_at(0)\n")
    in_own_process("check", "crash.py:build").refused("loading crash.py", "Segmentation fault")


@pytest.mark.slow
def test_a_native_crash_of_a_runtime_is_diagnosed_though_a_fork_hangs():
    save_onnx("crash.onnx", SCALED)
    Path("crash.py").write_text(
        "import os, onnxruntime, subprocess\n"
        "from tensortap._core.crashes import native\n"
        "from tensortap._diagnose import passes\n"
        "onnxruntime.InferenceSession.run = lambda *_: os.abort()\n"
        "hang = lambda: subprocess.run(['cat'], stdin=os.pipe()[0])\n"
        "passes.blame = lambda *_: native.run(hang)\n"
        "def build():\n"
        "    return 'crash.onnx', None\n"
    )
    report = in_own_process("check", "crash.py:build", "--json").json
    assert report["verdict"] == "crash" and "hangs" in " ".join(report["warnings"]), report


@pytest.mark.slow
@pytest.mark.long
def test_a_native_crash_of_a_kernel_is_diagnosed(monkeypatch):
    Path("sitecustomize.py").write_text(  # the reproducer needs the fault too
        "from torch._inductor.codegen import cpp\n"
        "for kind in (cpp.CppOverrides, cpp.CppVecOverrides):\n"
        "    kind.relu = staticmethod(lambda x: f'(std::abort(), {x})')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
    outcome = in_own_process("check", "mlp.py:build", "--json", "--repro", "repro.py")
    report = outcome.json
    assert (outcome.status, report["verdict"]) == (2, "crash"), outcome
    assert report["culprit"]["stage"] == "codegen"
    assert report["culprit"]["lines"][0]["line"] == line_of(MLP, "torch.relu")
    assert report["workaround"]["scope"] == "operation" and "relu" in Path("repro.py").read_text()


@pytest.mark.slow
def test_a_native_crash_in_a_probe_keeps_what_was_found():
    Path("probed.py").write_text(
        "import os\n"
        "from mlp import build\n"
        "from torch._inductor.codegen import cpp\n"
        "from tensortap._diagnose.narrow import Narrowing\n"
        "cpp.CppOverrides.relu = cpp.CppVecOverrides.relu = staticmethod(lambda x: f'{x}')\n"
        "Narrowing.run = lambda self: os.abort()\n"
    )
    outcome = in_own_process("check", "probed.py:build", "--json")
    assert (outcome.status, outcome.json["verdict"]) == (1, "fault") and "Aborted" in outcome.err
    assert "cut short" in outcome.json["warnings"][-1]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_ends_the_work_too(number, status):
    Path("slow.py").write_text(
        "import time\ndef build():\n    print('ready', flush=True)\n    time.sleep(100)\n"
    )
    with subprocess.Popen(
        command("check", "slow.py:build"),
        stderr=subprocess.PIPE,
        # Started in the background, the tests hand down a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert b"ready\n" in iter(process.stderr.readline, b"")
        process.send_signal(number)
        rest = process.communicate(timeout=60)[1]  # ends only when the worker has let go of it
    assert process.returncode == status and b"Traceback" not in rest
