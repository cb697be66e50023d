"""Compiled programs give eager's text, streams, order, results and errors."""

import pytest
import torch
from printing import effect_programs, spellings
from printing.observe import Counting, behaviour

import tensortap as tt

BREAKING = {"checkpointed", *["gradient_hook"] * (torch.__version__ < "2.13")}
NEEDS_A_BREAK = [each for each in effect_programs.PROGRAMS if each[0].__name__ in BREAKING]
BASIC = [each for each in effect_programs.PROGRAMS if each not in NEEDS_A_BREAK]
ONE_GRAPH = BASIC + spellings.ONE_GRAPH
# The spellings that ask something new of the backend: many prints, symbols, a backward graph.
SCHEDULED = (
    spellings.building_text.numbers_from_tensors,
    spellings.control_flow.branch_with_else,
    spellings.building_text.symbolic_sizes,
    spellings.control_flow.hooks_and_custom_function,
)
ON_INDUCTOR = BASIC + [each for each in spellings.ONE_GRAPH if each[0] in SCHEDULED]
MAY_BREAK = NEEDS_A_BREAK + spellings.MAY_BREAK


def each_of(programs):
    names = [function.__name__ for function, _, _ in programs]
    return pytest.mark.parametrize(("function", "make_inputs", "reference"), programs, ids=names)


@each_of(ONE_GRAPH)
def test_in_one_graph(function, make_inputs, reference):
    compiled = tt.compile(function, backend="aot_eager", fullgraph=True)
    assert behaviour(compiled, make_inputs) == behaviour(reference, make_inputs)


@pytest.mark.slow
@each_of(ON_INDUCTOR)
def test_in_one_graph_on_inductor(function, make_inputs, reference):
    compiled = tt.compile(function, fullgraph=True)
    assert behaviour(compiled, make_inputs) == behaviour(reference, make_inputs)


@each_of(BASIC + MAY_BREAK)
def test_with_breaks_allowed(function, make_inputs, reference):
    compiled = tt.compile(function, backend="eager")
    assert behaviour(compiled, make_inputs) == behaviour(reference, make_inputs)


@each_of(MAY_BREAK)
def test_fullgraph_is_right_or_names_the_line(function, make_inputs, reference):
    compiled = tt.compile(function, backend="eager", fullgraph=True)
    seen, expected = behaviour(compiled, make_inputs), behaviour(reference, make_inputs)
    for (events, ending), wanted in zip(seen, expected, strict=True):
        if (events, ending) != wanted:
            assert not events
            assert ending.startswith(("Unsupported", "UserError", "UncapturedHigherOrderOpError"))
            assert f"in {function.__name__}\n" in ending


@pytest.mark.parametrize("name", ["fstring_item", "tolist", "only_if_nan", "logger_debug"])
def test_no_break_is_taken_just_because_it_is_allowed(name):
    backend = Counting()
    tt.compile(getattr(effect_programs, name), backend=backend)(torch.ones(4))
    assert len(backend.graphs) == 1
