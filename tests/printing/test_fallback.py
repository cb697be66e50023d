"""`fallback=True` gives eager's behaviour and one warning."""

import warnings

import pytest
import torch
from printing.observe import Counting
from torch._dynamo.backends.common import aot_autograd

import tensortap as tt


class Failing:
    """A backend that raises, once it has compiled `succeeds` graphs."""

    def __init__(self, succeeds=0):
        self.calls, self.succeeds = 0, succeeds

    def __call__(self, graph, inputs):
        self.calls += 1
        if self.calls > self.succeeds:
            raise RuntimeError("no kernel for this")
        return graph


@pytest.fixture
def our_warnings():
    with warnings.catch_warnings(record=True, action="always") as shown:
        yield lambda: [each for each in shown if "tensortap" in str(each.message)]


def counts_up(x):
    print("before", x.tolist())
    x.add_(1)
    torch._dynamo.graph_break()
    print("after", x.tolist())
    return x * 2


def check_three_calls(compiled, capsys):
    x = torch.zeros(1)
    assert [compiled(x).item() for _ in range(3)] == [2, 4, 6]
    expected = "".join(f"before [{n}.0]\nafter [{n + 1}.0]\n" for n in range(3))
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("succeeds", [0, 1])
def test_a_backend_that_raises(succeeds, our_warnings, capsys):
    backend = Failing(succeeds)
    check_three_calls(tt.compile(counts_up, backend=backend, fallback=True), capsys)
    (warning,) = our_warnings()
    assert "RuntimeError: no kernel for this" in str(warning.message)
    assert warning.filename == __file__
    assert backend.calls == succeeds + 1


def test_a_function_that_cannot_be_traced(our_warnings, capsys):
    compiled = tt.compile(counts_up, backend="eager", fullgraph=True, fallback=True)
    check_three_calls(compiled, capsys)
    (warning,) = our_warnings()
    assert "graph_break" in str(warning.message)
    assert f"{__file__}:{counts_up.__code__.co_firstlineno + 3}" in str(warning.message)


def test_a_backward_graph_that_cannot_be_compiled(our_warnings):
    backend = aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=Failing())
    x = torch.ones(1, requires_grad=True)
    tt.compile(lambda x: x * x, backend=backend, fallback=True)(x).backward()
    assert (x.grad.item(), len(our_warnings())) == (2, 1)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_users_exception_reaches_the_caller(fullgraph, our_warnings, capsys):
    def picky(x):
        print("got", len(x))
        if len(x) > 1:
            raise KeyError("too long")
        return x + 1

    backend = Counting()
    compiled = tt.compile(picky, backend=backend, fullgraph=fullgraph, fallback=True)
    with pytest.raises(KeyError, match="too long"):
        compiled(torch.ones(2))
    assert compiled(torch.ones(1)).item() == 2
    assert capsys.readouterr().out == "got 2\ngot 1\n"
    assert not our_warnings()
    assert "+ 1" in backend.graphs[-1].code


def test_an_error_at_run_time_is_not_a_reason_to_run_again(our_warnings, capsys):
    def program(x, index):
        print("once")
        return x[index]

    with pytest.raises(IndexError):
        tt.compile(program, backend="eager", fallback=True)(torch.ones(1), torch.tensor([5]))
    assert (capsys.readouterr().out, our_warnings()) == ("once\n", [])


def test_giving_up_affects_no_other_compile(our_warnings):
    def program(x):
        return x + 1

    tt.compile(program, backend=Failing(), fallback=True)(torch.ones(1))
    backend = Counting()
    torch.compile(program, backend=backend, fullgraph=True)(torch.ones(1))
    assert (len(backend.graphs), len(our_warnings())) == (1, 1)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        tt.compile(program, backend=Failing())(torch.ones(1))
