"""The one search for the pass at fault."""

import pytest

from tensortap import Error
from tensortap._core.experiments import Passes
from tensortap._core.findings import Finding, Mismatch
from tensortap._core.progress import Budget
from tensortap._diagnose.passes import blame

NAMES = [f"pass{index}" for index in range(64)]


def blamed(is_faulty, runs=lambda on: True, stage=None):
    """Both functions get the set of the numbers of the passes that are on."""
    trials = []

    def cures(off):
        trials.append(off)
        on = set() if off is None else {i for i, name in enumerate(NAMES) if name not in off}
        if not runs(on):
            raise Error("it does not compile")
        return not is_faulty(on)

    finding = Finding(stage, Mismatch("everywhere"), ())
    return blame(finding, [Passes("graph-pass", NAMES, cures)], Budget(60)), len(trials)


@pytest.mark.parametrize("faulty", [0, 1, 31, 63])
def test_one_pass_is_found_by_bisection(faulty):
    finding, trials = blamed(lambda on: faulty in on)
    assert (finding.stage, finding.pass_name) == ("graph-pass", NAMES[faulty])
    assert trials <= 10


def test_a_pass_that_only_paves_the_way_is_not_blamed():
    assert blamed(lambda on: on >= {3, 40})[0].passes == ("pass40",)


def test_two_passes_that_make_the_same_mistake_are_both_named():
    assert blamed(lambda on: bool(on & {3, 40}))[0].passes == ("pass3", "pass40")


def test_passes_that_need_later_ones_do_not_mislead():
    finding, _ = blamed(lambda on: 50 in on, runs=lambda on: 10 not in on or 60 in on)
    assert finding.passes == ("pass50",)


def test_a_fault_without_any_pass_is_the_kernels():
    finding, _ = blamed(lambda on: True)
    assert (finding.stage, finding.pass_name) == ("codegen", None)
    assert blamed(lambda on: True, stage="conversion")[0].stage == "conversion"


def test_no_stage_is_guessed_where_the_model_runs_only_with_its_passes():
    assert blamed(lambda on: True, runs=bool)[0].stage is None
