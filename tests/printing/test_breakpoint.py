"""`breakpoint()` and `pdb.set_trace()` in compiled code."""

import inspect
import io
import pdb
import re
import sys
import types

import pytest
import torch
from printing.observe import Counting
from torch.utils.checkpoint import checkpoint

import tensortap as tt


@pytest.fixture
def stops(monkeypatch):
    """The function, line and variables of each stop, and its hook's arguments."""
    seen = []

    def hook(*args, **kwargs):
        frame = sys._getframe(1)
        seen.append((frame.f_code.co_name, frame.f_lineno, dict(frame.f_locals), args, kwargs))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return seen


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def helper(h, scale):
    scaled = h * scale
    breakpoint()
    return scaled.add_(1)


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, label="unused"):
        self.count += 1
        hidden = x + self.count
        return helper(hidden, 2)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_pdb_shows_the_values_of_each_call_and_of_the_callers(backend, monkeypatch, capsys):
    commands = "p scaled\nup\np hidden, self.count, label\ncontinue\np scaled\nnext\n"
    screen = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO(commands), stdout=screen, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", debugger.set_trace)
    model = tt.compile(Counter(), backend=backend, fullgraph=True)
    assert [model(torch.ones(1)).item() for _ in range(2)] == [5, 7]
    stop = f"> {__file__}({line_of(helper, 'breakpoint')})helper()\n-> breakpoint()\n"
    assert screen.getvalue().split("(Pdb) ") == [
        stop,
        "tensor([4.])\n",
        f"> {__file__}({line_of(Counter, 'helper')})forward()\n-> return helper(hidden, 2)\n",
        "(tensor([2.]), tensor(1.), 'unused')\n",
        stop,
        "tensor([6.])\n",
        "",
    ]
    assert capsys.readouterr().err.count("compiled code cannot be stepped") == 1


def test_the_hook_sees_what_it_would_in_eager(stops):
    def program(x, name, unread=3, deleted=4):
        del deleted
        y = x.log()
        text = f"{name}: {y.sum().item():.1f}"
        if y.isnan().any():
            breakpoint(text, call=x.shape[0])
        later = y + 1
        return (lambda: y + later)()

    def run(function):
        for value, name in ((1.0, "a"), (-1.0, "b"), (-2.0, "c")):
            function(torch.tensor([value]), name)
        seen = [repr((*each[:2], sorted(each[2].items()), *each[3:])) for each in stops]
        stops.clear()
        return seen

    backend, expected = Counting(), run(program)
    assert run(tt.compile(program, backend=backend, fullgraph=True)) == expected
    assert (len(expected), len(backend.graphs)) == (2, 1)


def test_set_trace_stops_even_with_breakpoints_turned_off(monkeypatch):
    def program(x):
        y = x + 1
        breakpoint()
        pdb.set_trace()
        return y

    seen = []
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    monkeypatch.setattr(sys, "breakpointhook", sys.__breakpointhook__)
    # The debugger that pytest puts in pdb's place would take over the terminal.
    debugger = types.SimpleNamespace(set_trace=lambda frame: seen.append(frame.f_locals["y"]))
    monkeypatch.setattr(pdb.set_trace.__self__, "_init_pdb", lambda *_: debugger)
    backend = Counting()
    tt.compile(program, backend=backend, fullgraph=True)(torch.ones(1))
    assert seen == [2]
    assert backend.graphs[0].code.count("tensortap.emit") == 1


def test_a_variable_without_a_value_says_why(stops):
    def program(x):
        early = x + 1
        torch._dynamo.graph_break()
        items = (each for each in [early])
        breakpoint()
        return next(items)

    tt.compile(program, backend="eager")(torch.ones(1))
    [(name, _, variables, _, _)] = stops
    assert (name, sorted(variables), variables["early"]) == ("program", ["early", "items", "x"], 2)
    assert "dropped at a graph break" in repr(variables["x"])
    assert "generator cannot be rebuilt" in repr(variables["items"])


def test_a_checkpointed_function_stops_in_eager_or_is_refused(stops):
    def program(x):
        return checkpoint(helper, x, 2, use_reentrant=False)

    x = torch.ones(1, requires_grad=True)
    place = re.escape(f"{__file__}:{line_of(helper, 'breakpoint')}")
    with pytest.raises(tt.Error, match=f"{place} cannot stop inside .*checkpoint.*Move the"):
        tt.compile(program, backend="eager", fullgraph=True)(x)
    assert not stops
    tt.compile(program, backend="eager")(x)
    assert [each[2]["h"] for each in stops] == [1]
