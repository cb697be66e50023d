import logging

import numpy as np
import pytest
import torch
from compilers.conformance.models import (
    Block,
    Counter,
    Net,
    Structured,
    events_of,
    line_of,
    net_inputs,
    numbers,
    same,
)
from gpu.device import DEVICE

import tensortap as tt

SINE = f"models.py:{line_of(Block, 'torch.sin')}"


def eager_sine(inputs):
    net = Net()
    return torch.sin(net.block.fc(torch.relu(net.embed(*inputs))))


def test_steps_are_numbered_and_their_names_are_unique(program):
    assert [step.index for step in program.steps] == list(range(len(program.steps)))
    assert all(step.name == step.values[-1] and step.ops and str(step) for step in program.steps)
    names = [event.name for event in events_of(program, include_fused=True)]
    assert len(names) == len(set(names))


def test_steps_know_their_lines_and_modules(program):
    assert SINE in {str(line) for step in program.steps for line in step.lines}
    modules = {event.module for event in events_of(program, include_fused=True)}
    assert {"embed", "block", "block.fc", "head"} <= modules


def test_the_callback_gets_every_value_in_order(program):
    names = []
    program.run(callback=lambda name, value: names.append(name))
    assert names == [name for step in program.steps for name in step.values]


def test_values_have_the_back_ends_array_type(program, backend):
    expected = torch.Tensor if backend in ("aoti", "fx", "inductor") else np.ndarray
    assert all(isinstance(event.value, expected) for event in events_of(program))


@pytest.mark.parametrize("include_fused", [False, True])
def test_kept_values_equal_get_output(program, include_fused):
    events = events_of(program, include_fused=include_fused)
    program.run(net_inputs(seed=2))  # reuses every buffer
    assert events
    for event in events:
        assert same(event.value, program.get_output(event.name)), event.name


def test_observing_leaves_the_outputs_alone(program):
    quiet = program.run()
    np.testing.assert_allclose(numbers(quiet), numbers(Net()(*net_inputs())), atol=1e-5)
    assert same(quiet, program.run(callback=lambda name, value: None, include_fused=True))
    assert same(quiet, program.run(callback=lambda name, value: value.__imul__(0)))


def test_a_source_line_selects_its_value_even_if_fused(program):
    inputs = net_inputs(seed=3)
    (event,) = events_of(program, inputs, select=SINE)
    np.testing.assert_allclose(numbers(event.value), numbers(eager_sine(inputs)), atol=1e-5)
    assert event.recomputed == (event.name not in event.step.values)


def test_a_glob_selects_a_module(program):
    modules = {event.module for event in events_of(program, select=["block*", "head"])}
    assert modules == {"block", "block.fc", "head"}


def test_a_selection_without_a_match_shows_what_exists(program):
    with pytest.raises(tt.Error, match=r"(?s)matches no value.*block\.fc"):
        program.run(callback=print, select="blok.fc")


def test_calls_are_counted(program):
    first, second = events_of(program), events_of(program)
    assert {event.call for event in second} == {first[0].call + 1}


def test_a_callbacks_exception_arrives_as_it_is(program):
    before, error = program.run(), ZeroDivisionError("mine")

    def fail(name, value):
        raise error

    with pytest.raises(ZeroDivisionError) as caught:
        program.run(callback=fail, select=SINE)
    assert caught.value is error
    assert SINE in error.__notes__[0]
    assert same(program.run(), before)


def test_the_log_has_one_record_for_each_step_of_each_run(program, caplog):
    with caplog.at_level(logging.DEBUG, "tensortap.steps"):
        program.run()
        program.run()
    records = [record for record in caplog.records if record.name == "tensortap.steps"]
    assert [record.step for record in records] == [*program.steps, *program.steps]
    assert all(r.getMessage().startswith(f"run_node {r.step}  # ") for r in records)
    assert not logging.getLogger("tensortap.steps").handlers


def test_get_output_stops_early(program, caplog):
    with caplog.at_level(logging.DEBUG, "tensortap.steps"):
        value = program.get_output(1)
    assert [r.step.index for r in caplog.records if r.name == "tensortap.steps"] == [0, 1]
    assert same(value, program.get_output(program.steps[1].name))


@pytest.mark.parametrize("empty", [np.empty, lambda shape, dtype: torch.empty(shape)])
def test_get_output_fills_out(program, empty):
    out = empty((5, 3), np.float32)
    assert program.get_output(len(program.steps) - 1, out=out) is out
    assert same(out, program.run())


@pytest.mark.parametrize("out", [np.ones((3, 5), np.float32), np.ones((5, 3), np.float64)])
def test_a_wrong_out_is_left_untouched(program, out):
    with pytest.raises(tt.Error, match=r"float32\[5, 3\]"):
        program.get_output(len(program.steps) - 1, out=out)
    assert (out == 1).all()


def test_get_output_explains_a_bad_name_or_index(program):
    name = program.steps[-1].name
    with pytest.raises(tt.Error, match="closest") as caught:
        program.get_output(name + "x")
    assert name in str(caught.value).partition("closest")[2]
    with pytest.raises(tt.Error, match="no step 999"):
        program.get_output(999)


def test_keyword_inputs_and_nested_outputs(backend):
    x, shift = torch.randn(2, 4, device=DEVICE), torch.randn(4, device=DEVICE)
    outputs = tt.load(Structured(), x, kwargs={"shift": shift}, backend=backend).run()
    assert same(outputs["parts"][1][0], (x + shift).abs())


def test_load_and_get_output_leave_the_state_alone(backend):
    model, x = Counter(), torch.ones(2, 4, device=DEVICE)
    program = tt.load(model, x, backend=backend)
    first = program.get_output(len(program.steps) - 1)
    assert same(first, program.get_output(len(program.steps) - 1))
    assert not model.total.any()
