"""`tensortap run` under torchrun, on two gloo ranks."""

import re

import pytest
from watch.support import SCRIPTS, marked, on_two_ranks, python

import tensortap as tt

pytestmark = pytest.mark.slow
SCRIPT = SCRIPTS / "train_ranks.py"
PLACE = f"{SCRIPT.name}:{marked(SCRIPT)}"


@pytest.fixture(scope="module")
def plain_losses():
    done = on_two_ranks(SCRIPT, "ddp", "fsdp", "dtensor")
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines())


@pytest.mark.parametrize(
    ("style", "floor", "phase"),
    [("ddp", -1, "forward"), ("fsdp", 0, "backward"), ("dtensor", -1, "forward")],
)
@pytest.mark.sampled(every=3)
def test_a_nan_on_rank_1_after_healthy_iterations(style, floor, phase, plain_losses, tmp_path):
    options = ["--nan", "--check-every=2", "--record", tmp_path / "run"]
    done = on_two_ranks("-m", "tensortap", "run", *options, SCRIPT, style, f"--bad-floor={floor}")
    assert done.returncode != 0 and f"NaN  {PLACE}" in done.stderr, done.stderr
    assert f"{phase} pass of iteration 3" in done.stderr and "on rank 1, " in done.stderr
    losses = set(done.stdout.splitlines())
    # Rank 0 may finish the bad step before the launcher ends it.
    losses = {line for line in losses if "rank 0 step 3" not in line}
    assert len(losses) == 2 * 3 and losses <= plain_losses

    recording = tt.open_recording(tmp_path / "run")
    assert {(event.rank, event.step.phase) for event in recording} == {
        (rank, each) for rank in (0, 1) for each in ("forward", "backward")
    }
    view = python("-m", "tensortap", "view", tmp_path / "run").stdout
    assert f"The earliest finding, in call 3, rank 1:\nNaN  {PLACE}" in view
    # Rank 0 may begin another judged step before the launcher ends it.
    assert re.search("[45] checks found nothing wrong", view), view
    if style == "dtensor":  # the collective is inside the graph
        assert "arrives from another rank" in done.stderr and "Also in call 3, rank 0" in view
