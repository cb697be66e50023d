import logging

import pytest
import torch
from torch import nn

import tensortap as tt


def clamped(x):
    return torch.clamp(x + 1, min=0.0, max=5.0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, x):
        return self.fc(x.relu())


def logged(model, caplog):
    program = tt.load(model, torch.ones(3), backend="fx")
    with caplog.at_level(logging.DEBUG, "tensortap.steps"):
        program.run()
    return [r.getMessage() for r in caplog.records if r.name == "tensortap.steps"]


@pytest.mark.parametrize("capture", [lambda f: f, torch.fx.symbolic_trace])
def test_the_log_reads_like_the_python_it_came_from(capture, caplog):
    lines = [line.split("  # ") for line in logged(capture(clamped), caplog)]
    assert [code for code, _ in lines] == [
        "run_node x = x()",
        "run_node add = _operator.add(x, 1)",
        "run_node clamp = torch.clamp(add, min=0.0, max=5.0)",
        "run_node output = output(clamp)",
    ]
    assert all(remark.startswith("float32[3]") for _, remark in lines)


@pytest.mark.parametrize("capture", [lambda f: f, torch.fx.symbolic_trace])
def test_methods_and_modules_read_as_calls(capture, caplog):
    lines = logged(capture(Layer()), caplog)
    assert lines[1].startswith("run_node relu = x.relu()  #")
    assert " = self.fc(relu)  #" in lines[2]


def test_with_the_logger_off_nothing_is_formatted_or_printed(capfd):
    formatted = []

    class Two(int):
        def __repr__(self):
            formatted.append(self)
            return "2"

    graph = torch.fx.Graph()
    graph.output(graph.call_function(torch.mul, (graph.placeholder("x"), Two(2))))
    model = torch.fx.GraphModule(nn.Module(), graph)
    formatted.clear()
    program = tt.load(model, torch.ones(3), backend="fx")
    program.run(callback=lambda name, value: None)
    assert not formatted
    assert capfd.readouterr() == ("", "")
    assert str(program.steps[1]) == "mul = torch.mul(x, 2)"
