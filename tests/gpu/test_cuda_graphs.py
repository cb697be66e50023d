"""The modes of torch.compile that replay CUDA graphs."""

import pytest
from compilers.conformance.models import Block, Net, line_of, net_inputs
from compilers.dynamo.judging import assert_cleared, assert_located, watched
from gpu.device import needs_triton
from gpu.support import wrong_in_triton
from torch._inductor import compile_fx, config

import tensortap as tt

pytestmark = needs_triton

REPLAYING = {"mode": "reduce-overhead"}


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_healthy_model_is_judged_step_by_step(mode):
    report = tt.check(Net(), net_inputs(), options={"mode": mode})
    assert_cleared(report)
    assert report.coverage.checked == report.coverage.steps > 0


def test_a_fault_in_a_kernel_is_located_and_worked_around():
    with wrong_in_triton("sin"):
        report = tt.check(Net(), net_inputs(), options=REPLAYING)
    assert_located(line_of(Block, "torch.sin"), report)
    assert report.workaround.scope == "operation"


def test_a_watch_says_that_it_turns_them_off():
    with pytest.warns(RuntimeWarning, match="CUDA graphs are off"):
        assert_cleared(watched(Net(), *net_inputs(), **REPLAYING))


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_the_results_of_a_replay_are_compared(monkeypatch, factor):
    """As with CUDA graphs, the third run is the first replay, and all runs share their memory."""
    lower = compile_fx.compile_fx_inner

    def replaying(*args, **kwargs):
        compiled, runs = lower(*args, **kwargs), []
        if not config.triton.cudagraphs:
            return compiled
        call = compiled.current_callable

        def run(arguments):
            runs.append([x.clone() for x in call(arguments)])
            for memory, new in zip(runs[0], runs[-1], strict=True):
                memory.copy_(new * (factor if len(runs) > 2 else 1.0))
            return list(runs[0])

        compiled.current_callable = run
        return compiled

    monkeypatch.setattr(compile_fx, "compile_fx_inner", replaying)
    report = tt.check(Net(), net_inputs(), options=REPLAYING)
    if factor == 1:
        assert (report.verdict, report.undisturbed) == ("match", True), report
    else:
        assert (report.verdict, report.culprit.pass_name) == ("fault", "cudagraphs"), report
        assert report.workaround.text == "options={'triton.cudagraphs': False}"
