"""`tensortap check` on scripts that know nothing of it."""

import json
import signal
import subprocess
import sys

import pytest
from watch.support import PATIENCE, SCRIPTS, marked, on_two_ranks, python

from tensortap._cli.main import main

slow = pytest.mark.slow
FAULTY, HUGGING_FACE = SCRIPTS / "train_faulty.py", SCRIPTS / "hugging_face.py"
ENDLESS = """\
import itertools, sys, time, torch
double = torch.compile(lambda x: x * 2, backend="eager")
for step in itertools.count():
    print("step", step, double(torch.ones(2)), flush=True)
    time.sleep(0.2)  # a call that Ctrl-C interrupts is not cleared
    if "fail" in sys.argv:
        raise KeyError("mine")
"""


def check(*words, **keywords):
    return python("-m", "tensortap", "check", *words, **keywords)


@pytest.fixture
def endless(tmp_path):
    (path := tmp_path / "endless.py").write_text(ENDLESS)
    return path


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["-m", "missing.train"], "no module named 'missing.train'"),
        ([__file__, "--stop-after", "0"], "--stop-after must be 1 or more"),
        ([__file__, "--backward"], "--backward does not apply to a script"),
        ([__file__, "--lr", "0.1"], "after --"),
        (["model.onnx", "--stop-after", "1"], "are for a script"),
    ],
)
def test_bad_usage(words, cause, capsys):
    try:
        status = main(["check", *words])
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize("words", [["echo.py"], ["-m", "echo"]])
def test_a_script_that_compiles_nothing_is_inconclusive(words, tmp_path):
    (tmp_path / "echo.py").write_text("import sys\nprint(__name__, sys.argv[1:])")
    done = check(*words, "--json", "--", "--json", "two words", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["calls"]) == (3, "inconclusive", 0)
    assert f"give {words[-1]}:FUNCTION" in report["warnings"][0]
    assert "__main__ ['--json', 'two words']" in done.stderr


def test_stop_after(endless):
    done = check(endless, "--stop-after", 3, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["calls"]) == (0, "match", 3), done.stderr


@slow
def test_ctrl_c_reports_on_the_calls_so_far(endless):
    with subprocess.Popen(
        [sys.executable, "-m", "tensortap", "check", endless, "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # Started in the background, the tests hand down a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert any(line.startswith(b"step 2") for line in process.stderr)
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate(timeout=PATIENCE)[0])
    assert (process.returncode, report["verdict"]) == (0, "match") and report["calls"] >= 3
    assert "The script was interrupted." in report["warnings"]


@slow
def test_the_scripts_own_failure_comes_with_its_traceback(endless):
    done = check(endless, "--", "fail")
    assert (done.returncode, done.stdout) == (2, "")
    assert 'raise KeyError("mine")' in done.stderr and "1 call judged, match" in done.stderr


@slow
def test_the_first_fault_ends_the_script(tmp_path):
    done = check(FAULTY, "--json", "--html", tmp_path / "report.html")
    report, line = json.loads(done.stdout), marked(FAULTY, "culprit")
    assert (done.returncode, report["culprit"]["call"]) == (1, 0) and "trained" not in done.stderr
    assert report["culprit"]["lines"][0]["line"] == line
    assert report["workaround"]["scope"] == "operation" and report["workaround"]["verified"]
    assert "torch.sin" in (tmp_path / "report.html").read_text()
    assert done.stderr.index("so far: fault") < done.stderr.index("narrowing")


@slow
@pytest.mark.parametrize("job", ["train", "generate"])
@pytest.mark.sampled(every=2)
def test_a_hugging_face_script_is_cleared(job, tmp_path):
    done = check(HUGGING_FACE, "--json", "--", job, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["calls"] >= 3


@slow
@pytest.mark.parametrize("job", ["train", "generate"])
@pytest.mark.long
def test_a_fault_in_one_layer_of_a_hugging_face_script(job, tmp_path):
    done = check(HUGGING_FACE, "--json", "--", job, "--fault", cwd=tmp_path)
    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["culprit"]["lines"][0]["line"] == marked(HUGGING_FACE, "culprit"), report
    assert report["workaround"]["scope"] == "operation", report


@slow
def test_no_collective_is_replayed():
    script = SCRIPTS / "train_ranks.py"
    done = on_two_ranks("-m", "tensortap", "check", script, "--", "ddp", "dtensor")
    assert done.returncode == 0 and done.stdout.count("Judged 12 calls") == 2, done.stdout
    assert "communicates with other ranks" in done.stdout
    assert "dtensor rank 0 step 5" in done.stderr and "dtensor rank 1 step 5" in done.stderr


@slow
def test_a_compiled_module_inside_ddp_is_judged(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "model = torch.nn.parallel.DistributedDataParallel(torch.compile(torch.nn.Linear(4, 4)))\n"
        "for _ in range(3):\n"
        "    model(torch.randn(2, 4)).sum().backward()\n"
        "torch.distributed.destroy_process_group()\n"
    )
    done = on_two_ranks("-m", "tensortap", "check", script)
    assert done.returncode == 0 and done.stdout.count("Judged 3 calls") == 2, done
    assert "This report is on rank 1 of 2." in done.stdout
