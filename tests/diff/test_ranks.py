"""Jobs on two gloo ranks: against one process, by themselves, and under `check`."""

import functools
import json
import linecache
import shutil

import numpy as np
import pytest
from watch.support import SCRIPTS, marked, on_two_ranks, python

import tensortap as tt
from tensortap._numerics.sketch import sketch_of
from tensortap._recording import operations
from tensortap._report.content import evidence_of

pytestmark = pytest.mark.slow
SCRIPT = SCRIPTS / "transformer_ranks.py"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    @functools.cache
    def record(words):
        folder, launch = tmp_path_factory.mktemp("job"), python if words == "one" else on_two_ranks
        done = launch(
            "-m", "tensortap", "run", "--eager", "--record", folder, SCRIPT, *words.split()
        )
        assert done.returncode == 0, done.stderr
        return folder

    return record


@pytest.mark.parametrize("style", ["fsdp", "ddp", "tp", "hand"])
@pytest.mark.sampled(every=4)
def test_a_healthy_job_is_cleared(recorded, style):
    report = tt.diff(recorded("one"), recorded(style))
    assert (report.verdict, report.unchecked) == ("benign", ()), report
    assert not any(row.wrong for row in evidence_of(report).rows)
    assert "finding" not in python("-m", "tensortap", "view", recorded(style)).stdout


def test_a_value_that_differs_while_no_result_does_is_listed_as_unchecked(recorded):
    rows = evidence_of(tt.diff(recorded("one"), recorded("fsdp"))).rows
    assert any("but no compared result does" in str(row.unchecked) for row in rows)


@pytest.mark.parametrize(
    ("words", "said", "code"),
    [
        ("hand forgotten", "the gradient of head.bias is never reduced", "optimizer.step"),
        ("hand summed", "2 times A's: summed where A averages", "# reduce"),
        ("ddp same", "every rank has the same batch", "# batch"),
    ],
)
@pytest.mark.sampled(every=3)
def test_what_is_wrong_is_said_in_the_words_of_the_field(recorded, words, said, code):
    report = tt.diff(recorded("one"), recorded(words))
    first = report.culprit.lines[0]
    assert said in str(report) and code in linecache.getline(first.file, first.line), report


def test_one_recording_shows_parted_replicas_a_wrong_collective_and_a_missing_rank(
    recorded, tmp_path
):
    job = shutil.copytree(recorded("hand forgotten"), tmp_path / "job")
    shown = python("-m", "tensortap", "view", job).stdout
    assert "The ranks held head.bias alike, and after iteration 0 they do not: on rank 1" in shown

    log = job / "rank-1" / "operations.jsonl"
    records = log.read_text().splitlines(keepends=True)
    at = next(at for at, text in enumerate(records) if '"collective"' in text)
    text = json.loads(records[at])[2][0][2]
    other = json.loads(operations.packed(sketch_of(np.ones(json.loads(records[at])[2][0][1]))))[2]
    log.write_text("".join(records).replace(text, other))
    assert (
        "does not give the sum of what went into it"
        in python("-m", "tensortap", "view", job).stdout
    )

    shutil.rmtree(job / "rank-1")
    report = tt.diff(recorded("one"), job)
    assert report.verdict == "inconclusive" and "only 1 of 2 ranks" in str(report)


@pytest.mark.parametrize("style", ["tp", "ddp", "fsdp"])
@pytest.mark.sampled(every=3)
def test_check_clears_a_job_and_names_the_line_of_a_fault(style, tmp_path):
    words = ["-m", "tensortap", "check", SCRIPT, "--repro", tmp_path / "bug.py", "--", style]
    done = on_two_ranks(*words, "compiled")
    assert done.returncode == 0 and done.stdout.count("Judged 3 calls") == 2, done.stdout
    done = on_two_ranks(*words, "compiled", "fault")
    place = f"FAULT  {SCRIPT.name}:{marked(SCRIPT, 'culprit')}"
    assert place in done.stdout and "Workaround (verified)" in done.stdout, done.stdout
    assert list(tmp_path.glob("bug*.py"))
