"""`check_every`: wrong kernels are found, healthy programs are cleared and left as they were."""

import copy
import dataclasses
import runpy
from pathlib import Path

import pytest
import torch
from compilers.conformance.plant_inductor import wrong_sine
from torch import nn
from watch.scripts import train_faulty
from watch.support import SIZE, marked, ramp

import tensortap as tt
from tensortap._core.results import Reference
from tensortap._numerics import audit
from tensortap._numerics.comparison import Comparison
from tensortap._numerics.usual import Usual

slow = pytest.mark.slow
CASE = Path(__file__).parents[1] / "cases" / "inductor_uint8_row_minimum.py"


def verdicts(watcher):
    return [report.verdict for report in watcher.reports]


def culprit_lines(model, inputs):
    compiled = torch.compile(model)
    if torch.allclose(compiled(*inputs), model(*inputs), atol=1e-3):
        return None
    with tt.watch(check_every=2) as watcher:
        train_faulty.train(compiled, inputs, 3)
    assert verdicts(watcher) == ["fault"] * 2 and watcher.reports[0].culprit.stage == "codegen"
    return [line.line for line in watcher.reports[0].culprit.lines]


def test_a_planted_fault_in_a_function_that_was_already_compiled():
    with wrong_sine(), torch._inductor.config.patch(fx_graph_cache=False):
        lines = culprit_lines(train_faulty.Wave(), (torch.linspace(-3, 3, 32).view(4, 8),))
    assert marked(train_faulty.Wave, "culprit") in lines[:2]


@slow
def test_a_live_fault_in_a_function_that_was_already_compiled():
    lines = culprit_lines(*runpy.run_path(str(CASE))["build"]())
    if lines is None:
        pytest.skip("this compiler does not have the bug")
    assert lines[0] == marked(CASE, "culprit")


def test_a_difference_that_was_rounding_in_earlier_calls_hides_no_later_fault():
    usual, expected = Usual(), {"y": torch.linspace(1, 2, 1000)}
    reference = Reference("eager", expected, lambda precise: {"y": expected["y"].double()})
    reference = dataclasses.replace(reference, jittered=lambda _: {"y": expected["y"] * (1 + 1e-6)})
    for error, is_usual in [(1e-5, True), (1e-4, False), (1e-5, True)]:
        comparison = Comparison({"y": expected["y"] * (1 + error)}, reference, usual)
        assert (comparison.is_usual, bool(comparison.far)) == (is_usual, not is_usual)


def test_a_call_whose_inputs_magnify_rounding_needs_no_float64_and_excuses_no_other():
    usual, expected = Usual(), {"y": torch.linspace(1, 2, 1000)}

    def is_usual(jitter):
        reference = Reference(
            "eager", expected, None, lambda _: {"y": expected["y"] * (1 + jitter)}
        )
        return Comparison({"y": expected["y"] * 1.002}, reference, usual).is_usual

    assert is_usual(1e-3) and not is_usual(1e-6)


def test_a_failure_to_judge_is_reported_and_the_program_goes_on(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(audit, "judge", out_of_memory)
    with tt.watch(check_every=1) as watcher:
        assert torch.equal(torch.compile(lambda x: x * 3)(ramp()), ramp() * 3)
    assert verdicts(watcher) == ["inconclusive"] and "no room" in str(watcher.reports[0])


def in_place(hidden):
    hidden.mul_(2)
    return hidden.square()


def test_an_input_that_needs_a_gradient_and_is_changed_in_place():
    x = ramp(requires_grad=True)
    with tt.watch(nan=True, check_every=1) as watcher:
        hidden = x * 1
        torch.compile(in_place)(hidden).sum().backward()
    assert torch.equal(hidden, ramp() * 2) and torch.equal(x.grad, ramp() * 8)
    assert verdicts(watcher) == ["match"]


def train_with_compiled_optimizer(model):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    compiled, update = torch.compile(model), torch.compile(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            compiled(torch.randn(4, 2, SIZE)).float().square().mean().backward()
        update()
    return model.state_dict().values()


@slow
@pytest.mark.parametrize("seed", [0, 5])
def test_buffers_autocast_and_a_compiled_optimizer_are_left_as_they_were(seed):
    """The gradient of the norm's weight is that very weight, but for a rounding to bfloat16."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(2, 2, 3, bias=False), nn.BatchNorm1d(2))
    expected = train_with_compiled_optimizer(copy.deepcopy(model))
    with tt.watch(nan=True, check_every=2) as watcher:
        assert all(map(torch.equal, train_with_compiled_optimizer(model), expected))
    assert len(watcher.reports) == 4 and set(verdicts(watcher)) <= {"match", "benign"}
    assert "agree with eager" in str(watcher.reports[-1])


@slow
def test_generate_with_a_compiled_forward_raises_no_alarm():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])  # padding leaves rows fully masked
    keywords = {"attention_mask": tokens > 0, "cache_implementation": "static", "pad_token_id": 0}
    expected = model.generate(tokens, max_new_tokens=4, **keywords)
    model.forward = torch.compile(model.forward)
    with tt.watch(nan=True, check_every=1) as watcher:
        assert torch.equal(model.generate(tokens, max_new_tokens=4, **keywords), expected)
    assert verdicts(watcher) == ["match"] * 4
