"""No output replaces an input or another output, and nothing stays in the temporary folder."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.command import in_own_process, save_onnx, tensortap

import tensortap as tt
from tensortap._core.experiments import Code, WrongResult
from tensortap._core.findings import Mismatch
from tensortap._diagnose.reproducer import Reproducer

BUILDER = """\
import numpy as np, neighbour_of_the_builder
def build():
    return "weighted.onnx", (np.load("ones.npy"),)
"""


@pytest.fixture
def users_files():
    model = onnx.load(save_onnx("weighted.onnx", "g (float[512] x) => (float[512] y) {y=Mul(x,w)}"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(512, "f"), "w"))
    onnx.save(model, "weighted.onnx", save_as_external_data=True, location="w.bin")
    np.save("ones.npy", np.ones(512, "f"))
    Path("package").mkdir()
    for name in ("package/__init__", "package/train", "train", "x_rank1"):
        Path(f"{name}.py").write_text("# mine\n")
    Path("neighbour_of_the_builder.py").write_text("# mine\n")
    Path("builder.py").write_text(BUILDER)
    os.symlink("train.py", "link.py")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    yield
    sys.modules.pop("neighbour_of_the_builder", None)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "line",
    [
        "run --check-every 1 --repro train.py train.py",
        "run --check-every 1 --repro link.py train.py",
        "run --check-every 1 --repro package/train.py -m package.train",
        "run --check-every 1 --repro ones.npy train.py --data=ones.npy",
        "check -m package.train --html package/__init__.py",
        "check package.train:build --repro package/train.py",
        "check builder.py:build --repro neighbour_of_the_builder.py",
        "get builder.py:build y -o ones.npy",
        "check weighted.onnx --html w.bin",
        "trace builder.py:build --html w.bin",
        "compare scaled.onnx weighted.onnx --max-error 1 --repaired w.bin",
        "check scaled.onnx --html same --repro ./same",
        "check scaled.onnx --html bug.data.pb --repro bug.py",
        "trace scaled.onnx --record run --html run/rank-0/end.json",
        "trace scaled.onnx --record run --html run",
    ],
)
def test_an_output_in_the_place_of_another_file_is_refused(line, users_files):
    tensortap(*line.split()).refused("Cannot write", "Choose another path")


def test_the_name_that_a_rank_writes_to(users_files, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    tensortap("check", "x_rank1.py", "--html", "x.py").refused("x_rank1.py", "one of the inputs")


def test_a_module_that_the_script_imports(users_files):
    Path("importing.py").write_text("import train")
    outcome = in_own_process("check", "importing.py", "--html", "train.py")
    assert outcome.status == 2 and "Cannot write" in outcome.err


def test_a_recording_is_an_input_and_an_earlier_output_is_not():
    tensortap("trace", "scaled.onnx", "--record", "run")
    for command in (["view", "run"], ["diff", "run", "run"]):
        tensortap(*command, "--html", "run/rank-0/end.json").refused("one of the inputs")
        assert tensortap(*command, "--html", "run/page.html").status == 0
    with pytest.raises(tt.Error, match="one of the inputs"):
        tt.diff("run", "run").save_html("run/rank-0/end.json")


@pytest.mark.parametrize("name", ["weighted.onnx", "w.bin", __file__])
def test_a_report_knows_its_inputs(name, users_files):
    x = np.ones(512, "f")
    for report in tt.check("weighted.onnx", x), tt.compare("weighted.onnx", "weighted.onnx", x):
        with pytest.raises(tt.Error, match="Cannot write"):
            report.save_html(name)


def test_a_reproducers_data_replaces_only_its_own_from_before():
    code = Code(["actual, expected = np.ones(1), np.zeros(1)  # .data.pb"], data={".data.pb": b"1"})
    reproducer = Reproducer.of(WrongResult(Mismatch(""), np.ones(1), np.zeros(1), "", lambda: code))
    Path("mine.data.pb").write_text("mine")
    with pytest.raises(tt.Error, match=r"would replace mine\.data\.pb"):
        reproducer.save(Path("mine.py"))
    assert Path("mine.data.pb").read_text() == "mine" and not Path("mine.py").exists()
    for _ in range(2):
        reproducer.save(Path("bug.py"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_program_that_is_killed_leaves_no_temporary_folder(number):
    (temporary := Path("temporary").absolute()).mkdir()
    source = "from tensortap._core.temporary import Folder\nwith Folder(): input('ready\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", source],
        env=os.environ | {"TMPDIR": str(temporary)},
        start_new_session=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        job.stdout.readline()
        assert list(temporary.iterdir())
        os.killpg(job.pid, number)
        job.wait()
    deadline = time.monotonic() + 30
    while list(temporary.iterdir()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
