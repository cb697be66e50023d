"""Writing recordings and reading them back."""

import shutil
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from cli.command import tensortap
from recording.recorded import FIXTURE, event, size_of, write

import tensortap as tt
from tensortap._recording.writer import Writer
from tensortap._report.content import Evidence

STANDARD = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
EXTENDED = [x for x in dir(ml_dtypes) if x.startswith(("bfloat", "float", "int", "uint"))]


@pytest.mark.parametrize("dtype", STANDARD + EXTENDED)
def test_every_dtype_round_trips_in_any_layout(tmp_path, dtype):
    array = np.random.default_rng(0).integers(0, 7, (3, 5)).astype(dtype)
    layouts = [array, array.T, array[::2, ::-1], array[0, 0], array[:0]]
    write(tmp_path, [event(f"v{index}", x, index) for index, x in enumerate(layouts)])
    for found, wanted in zip(tt.open_recording(tmp_path), layouts, strict=True):
        assert (found.value.dtype, found.value.shape) == (wanted.dtype, wanted.shape)
        assert found.value.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_torch_reads_a_value_file_as_the_tensor_that_it_was(tmp_path, dtype):
    tensor = torch.linspace(-3, 3, 12).reshape(3, 4).to(dtype).T
    write(tmp_path, [event("x", tensor)])
    stored = safetensors.torch.load_file(tmp_path / "rank-0/values/000000.safetensors")["value"]
    assert stored.dtype == dtype and torch.equal(stored.float(), tensor.float())
    assert tt.open_recording(tmp_path).value("x").tolist() == tensor.float().tolist()


def test_text_and_foreign_byte_order_round_trip(tmp_path):
    values = [np.array([["é", ""]], object), np.array(["ab", "c"]), np.arange(3, dtype=">i4")]
    write(tmp_path, [event(f"v{index}", x, index) for index, x in enumerate(values)])
    assert [x.value.tolist() for x in tt.open_recording(tmp_path)] == [x.tolist() for x in values]


def test_calls_and_ranks(tmp_path):
    for rank in (1, 0):
        events = [event("x", np.full(2, 10 * rank + call), call=call) for call in (0, 1, 2)]
        write(tmp_path, [*events, event("grad", call=1, phase="backward")], rank=rank, ranks=2)
    recording = tt.open_recording(tmp_path)
    assert [(x.rank, x.call) for x in recording] == [(r, c) for r in (0, 1) for c in (0, 1, 2, 1)]
    assert [(step.name, step.phase) for step in recording.steps] == [
        ("x", "forward"),
        ("grad", "backward"),
    ]
    assert recording.value("x", call=2, rank=1).tolist() == [12, 12]
    assert recording.value("grad", call=1).tolist() == [1, 2, 3, 4]
    for name, where, words in [("x", {"rank": 2}, "0, 1"), ("x", {"call": 3}, "0, 1, 2")]:
        with pytest.raises(tt.Error, match=f"It has: {words}"):
            recording.value(name, **where)
    with pytest.raises(tt.Error, match="closest are: grad"):
        recording.value("gard", call=1)


def test_statistics_stand_in_for_a_value_that_was_not_kept(tmp_path):
    write(tmp_path, [event("x", np.array([1, np.nan, 3, np.inf]))], keep=False)
    recording = tt.open_recording(tmp_path)
    (found,) = recording
    assert isinstance(found, tt.Event) and found.value is None
    assert (found.statistics.mean, found.statistics.nans, found.statistics.infinities) == (2, 1, 1)
    with pytest.raises(tt.Error, match="Only statistics of x"):
        recording.value("x")


def test_values_are_read_only_when_asked_for(tmp_path):
    write(tmp_path, [event("a"), event("b", index=1)])
    (tmp_path / "rank-0/values/000000.safetensors").unlink()
    lost, kept = tt.open_recording(tmp_path)
    assert kept.value.tolist() == [0, 1, 2, 3]
    with pytest.raises(tt.Error, match=r"000000\.safetensors is missing"):
        _ = lost.value


def test_nothing_is_overwritten(tmp_path):
    write(tmp_path / "old", [event()])
    (tmp_path / "file").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name, settings in [("old", {}), ("old", {"rank": 1, "ranks": 2}), ("", {}), ("file", {})]:
        with pytest.raises(tt.Error, match="Choose a new folder"):
            Writer(tmp_path / name, **settings)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def nan_report(step, line, phase="forward"):
    lines = (tt.Line("train.py", line),)
    culprit = tt.Culprit(None, None, phase, ("log",), ("y",), lines, None)
    evidence = Evidence(findings=("A NaN.",), lines=lines, step=step, headline="NAN")
    return tt.Report("fault", culprit=culprit, _evidence=evidence)


def test_the_size_limit_drops_values_then_statistics_but_not_the_finding(tmp_path):
    said = []
    with Writer(tmp_path, max_size=50_000, warn=said.append) as writer:
        for call in range(1000):
            writer.add(event("x", np.ones(500), call=call), keep_value=True)
        writer.add_finding(nan_report(0, 7), call=1000)
    assert size_of(tmp_path) <= 50_000 and len(said) == 2
    kept = [x.value is not None for x in tt.open_recording(tmp_path)]
    assert 1 < sum(kept) < len(kept) < 1000
    shown = tensortap("view", tmp_path).out
    assert "size limit" in shown and "train.py:7" in shown


def test_view_shows_the_earliest_finding_across_ranks(tmp_path):
    findings = [(4, nan_report(0, 10)), (3, nan_report(1, 20, "backward")), (3, nan_report(5, 30))]
    for rank, (call, report) in enumerate(findings):
        with Writer(tmp_path, rank=rank, ranks=3) as writer:
            writer.add_finding(tt.Report("match"), 0)
            writer.add_finding(report, call)
    shown = tensortap("view", tmp_path).out
    assert "The earliest finding, in call 3, rank 2:\nNAN  train.py:30" in shown
    assert shown.index("rank 1: NAN train.py:20") < shown.index("rank 0: NAN train.py:10")
    assert "3 checks found nothing wrong" in shown
    shutil.rmtree(tmp_path / "rank-1")
    assert "only 2 of 3 ranks" in tensortap("view", tmp_path).out


def test_the_writer_does_not_grow_with_the_run(tmp_path):
    with Writer(tmp_path) as writer:
        tracemalloc.start()
        held = []
        for call in range(2000):
            writer.add(event(call=call))
            if call in (199, 1999):
                held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 20_000


def test_the_stored_recording_opens_without_any_framework():
    script = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnxruntime=None, tvm=None)\n"
        "import tensortap as tt\n"
        "recording = tt.open_recording(sys.argv[1])\n"
        "value = recording.value('shifted')\n"
        "step = next(step for step in recording.steps if step.name == 'shifted')\n"
        "print(value.dtype, value.tolist(), step.lines[0], tt.diff(recording, recording).verdict)"
    )
    done = subprocess.run([sys.executable, "-c", script, FIXTURE], capture_output=True, text=True)
    assert done.stdout == "bfloat16 [[3.0, 5.0], [7.0, 9.0]] model.py:6 match\n", done.stderr
