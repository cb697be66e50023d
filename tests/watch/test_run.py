"""`tensortap run` on scripts that know nothing of it."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from watch.support import SCRIPTS, marked, python, run

import tensortap as tt
from tensortap._cli.main import main
from tensortap._recording.reader import findings_in

slow = pytest.mark.slow
TRANSFORMER, FAULTY = SCRIPTS / "train_transformer.py", SCRIPTS / "train_faulty.py"
CASE = Path(__file__).parents[1] / "cases" / "inductor_uint8_row_minimum.py"
ECHO = """\
import atexit, sys
import neighbour
atexit.register(print, "goodbye")
print(__name__, __file__, sys.argv, sys.path[0], input(), "torch" in sys.modules)
if "fail" in sys.argv:
    raise KeyError("mine")
sys.exit(7)
"""


@pytest.mark.parametrize(
    "words",
    [["echo.py", "--nan", "-m", "two words", "--help"], ["-m", "echo", "-x"], ["echo.py", "fail"]],
)
def test_a_script_or_module_runs_as_it_does_alone(words, tmp_path):
    (tmp_path / "echo.py").write_text(ECHO)
    (tmp_path / "neighbour.py").touch()
    where = {"cwd": tmp_path, "input": "typed\n"}
    alone, watched = python(*words, **where), run("--nan", *words, **where)
    assert (watched.returncode, watched.stdout) == (alone.returncode, alone.stdout)
    assert alone.returncode in (1, 7) and "goodbye" in alone.stdout
    assert watched.stderr.startswith(f"{alone.stderr}tensortap: NO COMPILED STEP WAS SEEN")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "Name a script"),
        (["missing.py"], "missing.py does not exist"),
        (["-m", "missing.train"], "no module named 'missing.train'"),
        (["--check-every", "0", __file__], "--check-every must be 1 or more"),
        (["--repro", "repro.py", __file__], "Add --check-every"),
        (["--max-size", "1MB", __file__], "Add --record"),
        (["--record", "new", "--max-size", "10", __file__], "at least 4,096 bytes"),
        (["--record", str(SCRIPTS), __file__], "nothing is overwritten"),
        (["--select", " ", __file__], "is not a pattern"),
    ],
)
def test_bad_usage(words, cause, capsys):
    assert main(["run", *words]) == 2
    assert cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def plain_losses():
    done = python(TRANSFORMER)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@slow
def test_a_healthy_transformer_gives_the_same_losses_and_no_alarm(plain_losses):
    done = run("--nan", "--check-every", 5, TRANSFORMER)
    assert (done.returncode, done.stdout.splitlines()) == (0, plain_losses), done.stderr
    assert len(plain_losses) == 11
    assert "No NaN or infinity reached a result. Judged 3 calls: 3 benign." in done.stderr


@slow
@pytest.mark.parametrize(("floor", "phase"), [(-1, "forward"), (0, "backward")])
@pytest.mark.sampled(every=2)
def test_a_nan_is_traced_to_its_line_and_recorded(floor, phase, plain_losses, tmp_path):
    place, folder, limit = f"{TRANSFORMER.name}:{marked(TRANSFORMER)}", tmp_path / "run", 150_000
    options = ["--nan", "--trace", "--select", place, "--record", folder, "--max-size", limit]
    done = run(*options, TRANSFORMER, f"--bad-floor={floor}")
    assert (done.returncode, done.stdout.splitlines()) == (4, plain_losses[:3]), done.stderr
    assert f"NaN  {place}, in block" in done.stderr
    assert f"In the {phase} pass of iteration 3 of Transformer" in done.stderr

    traced = [line for line in done.stderr.splitlines() if line.startswith("tensortap: call ")]
    assert traced and all(line.endswith(place) for line in traced)
    recording = tt.open_recording(folder)
    kept = [event for event in recording if event.value is not None]
    assert kept and {str(event.lines[0]) for event in kept} == {place}
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) <= limit
    assert [(x.call, x.report.culprit.phase) for x in findings_in(recording)] == [(3, phase)]


def plain_compiler_differs(path):
    model, inputs = runpy.run_path(str(path))["build"]()
    with torch.no_grad():
        return not torch.allclose(torch.compile(model)(*inputs), model(*inputs), atol=1e-3)


@slow
@pytest.mark.parametrize("case", [None, CASE], ids=["planted", "live"])
@pytest.mark.sampled(every=2)
def test_a_wrong_kernel_is_found_in_a_training_loop_which_goes_on(case, tmp_path):
    done = run("--check-every", 2, "--repro", tmp_path / "repro.py", FAULTY, *filter(None, [case]))
    if case and done.returncode == 0 and not plain_compiler_differs(case):
        pytest.skip("this compiler does not have the bug")
    assert (done.returncode, done.stdout) == (4, "trained\n"), done.stderr
    source = case or FAULTY
    assert done.stderr.count("FAULT") == 1 and "Judged 3 calls: 3 fault." in done.stderr
    assert (
        f"{marked(source, 'culprit')} |" in done.stderr and f"FAULT  {source.name}:" in done.stderr
    )
    assert f"# In place of {source.name}:{marked(source, 'culprit')}," in done.stderr
    assert (tmp_path / "repro.py").exists() == bool(case)  # a planted fault is not in a new process


@pytest.mark.parametrize("ending", ["", "raise KeyboardInterrupt"])
def test_a_recording_has_no_arguments_and_says_whether_it_was_cut_short(ending, tmp_path):
    (tmp_path / "train.py").write_text(ending)
    run("--record", "kept", "train.py", "--key", "not-for-the-public", cwd=tmp_path)
    texts = {path.name: path.read_text() for path in (tmp_path / "kept" / "rank-0").iterdir()}
    assert "train.py" in texts["manifest.json"] and "not-for-the-public" not in str(texts)
    assert json.loads(texts["end.json"])["complete"] == (not ending)


def test_a_watch_that_ctrl_c_cut_short_is_not_complete(tmp_path):
    with pytest.raises(KeyboardInterrupt), tt.watch(record=tmp_path):
        raise KeyboardInterrupt
    assert not json.loads((tmp_path / "rank-0" / "end.json").read_text())["complete"]
