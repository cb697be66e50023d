"""Recordings that were cut off, damaged or tampered with."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import warnings

import pytest
from cli.command import SCALED, in_own_process, save_onnx, tensortap
from hypothesis import given, settings
from hypothesis import strategies as st
from recording.recorded import FIXTURE, event, write

import tensortap as tt
from tensortap._recording.reader import Recording
from tensortap._recording.summarize import summarize
from tensortap._report import html, summary

FILES = sorted(str(x.relative_to(FIXTURE)) for x in FIXTURE.rglob("*") if x.is_file())
FILES = [name for name in FILES if (FIXTURE / name).stat().st_size]

ENDLESS = """
import itertools, sys
import numpy as np
import tensortap as tt
from tensortap._recording.writer import Writer

step = tt.Step(0, "x", ("x",), ("full",))
with Writer(sys.argv[1]) as writer:
    for call in itertools.count():
        writer.add(tt.Event("x", np.full(8, call), step, call), keep_value=True)
        if call == 50:
            print("going", flush=True)
        if writer.failure:
            break
"""


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "copy")


def limited_to(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def sound_calls(folder):
    with pytest.warns(UserWarning, match=r"end\.json is missing|events\.jsonl is damaged"):
        events = list(tt.open_recording(folder))
    assert all(x.value.tolist() == [call] * 8 for call, x in enumerate(events))
    return len(events)


def test_a_killed_run_opens_up_to_its_last_moment(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ENDLESS, tmp_path], stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"going\n"
        run.kill()
    assert sound_calls(tmp_path) > 50
    assert "The run was killed" in tensortap("view", tmp_path).out


def test_failed_writes_end_the_recording_and_not_the_run(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", ENDLESS, tmp_path], capture_output=True, preexec_fn=limited_to(3000)
    )
    assert done.returncode == 0 and b"File too large" in done.stderr
    assert sound_calls(tmp_path) > 10


def test_trace_fails_when_its_recording_does(tmp_path):
    model, folder = save_onnx(tmp_path / "scaled.onnx", SCALED), tmp_path / "recording"
    words = ["trace", model, "--input-shapes", "x:[9000,3]", "--record", folder]
    in_own_process(*words, preexec_fn=limited_to(50_000)).refused("File too large", "still opens")
    assert "stops before the end" in tensortap("view", folder).out


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("cut", ["to nothing", "in the middle", "between lines", "away"])
def test_damage_to_any_file_is_named_and_never_matches(copy, name, cut):
    content = (copy / name).read_bytes()
    if cut == "away":
        (copy / name).unlink()
    else:
        line_end = content.rfind(b"\n", 0, -1) + 1
        end = {"to nothing": 0, "in the middle": len(content) // 2, "between lines": line_end}[cut]
        (copy / name).write_bytes(content[:end])
    viewed, compared = tensortap("view", copy), tensortap("diff", FIXTURE, copy)
    if name.endswith("manifest.json"):
        viewed.refused(name)
        compared.refused(name)
    else:
        assert viewed.status == 0 and name in viewed.out
        assert compared.status == 3 and name in compared.out


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_newer_format_is_refused_in_words(copy):
    edit(copy / "rank-0/manifest.json", '"version":1', '"version":2')
    with pytest.raises(tt.Error, match=r"format version 2.*Upgrade tensortap"):
        tt.open_recording(copy)


def test_what_is_no_recording(tmp_path):
    tensortap("view", tmp_path / "nope").refused("does not exist")
    tensortap("view", tmp_path).refused("not a recording")
    tensortap("view", FIXTURE / "rank-0").refused("folder above")
    tensortap("diff", FIXTURE, __file__).refused("Not a directory")


def test_a_link_out_of_the_folder_is_not_followed(copy, tmp_path):
    inside = copy / "rank-0/values"
    inside.symlink_to(inside.rename(tmp_path / "outside"))
    with pytest.raises(tt.Error, match="leads out of the recording"):
        tt.open_recording(copy).value("shifted")


def test_a_pipe_in_place_of_a_file_is_not_waited_for(copy):
    (copy / "rank-0/events.jsonl").unlink()
    os.mkfifo(copy / "rank-0/events.jsonl")
    assert "events.jsonl is not a plain file" in tensortap("view", copy).out


def test_the_files_that_a_recording_names_are_not_read(copy, tmp_path):
    private = tmp_path / "private.txt"
    private.write_text("not for sharing\n" * 20)
    edit(copy / "rank-0/steps.jsonl", '"model.py"', json.dumps(str(private)))
    edit(copy / "rank-0/events.jsonl", '"shape":[2,2],"low":3.0', '"shape":[4],"low":3.0')
    compared = tensortap("diff", FIXTURE, copy, "--html", tmp_path / "diff.html")
    viewed = tensortap("view", copy, "--html", tmp_path / "view.html")
    assert compared.status == 1 and "private.txt:6" in compared.out
    pages = [path.read_text() for path in tmp_path.glob("*.html")]
    assert len(pages) == 2 and "not for sharing" not in "".join([compared.out, viewed.out, *pages])


def places_in(data):
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from places_in(data[key])


ODD = [None, True, -1, 0, 1, 7, 2**63, 10**400, 1e308, -1e308, float("nan"), "", "../x", "\0\ud800"]
ODD += [[], [0], [2**40, 2**40], {}, "object", "void", "datetime64", "bool", "complex64", "int4"]


def test_a_tampered_recording_raises_only_our_error(tmp_path):
    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.sampled_from([x for x in FILES if "json" in x]), st.randoms(use_true_random=False))
    def tamper(name, random):
        records = [json.loads(line) for line in (FIXTURE / name).read_text().splitlines()]
        for _ in range(random.randint(1, 2)):
            holder, key = random.choice(list(places_in(records)))
            holder[key] = json.loads(json.dumps(random.choice(ODD)))
        copy = shutil.copytree(FIXTURE, tmp_path / "copy", dirs_exist_ok=True)
        (copy / name).write_text("".join(f"{json.dumps(record)}\n" for record in records))
        with contextlib.suppress(tt.Error), warnings.catch_warnings(action="ignore"):
            recording = Recording(copy)
            summarized = summarize(recording, with_pictures=True)
            assert list(summary.render(summarized))
            json.dumps(html.of_summary(summarized).data, allow_nan=False)
            for report in (tt.diff(FIXTURE, recording), tt.diff(recording, FIXTURE)):
                json.dumps([str(report), html.of_report(report).data], allow_nan=False)
            assert all(x.value is None or x.value.shape == x.statistics.shape for x in recording)

    tamper()


def test_a_run_cut_off_in_a_call_is_not_called_different(tmp_path):
    events = [event(name, index=index) for index, name in enumerate("abc")]
    whole, cut = write(tmp_path / "whole", events), write(tmp_path / "cut", events[:2])
    (cut / "rank-0/end.json").unlink()
    assert tt.diff(whole, cut).verdict == "inconclusive"
