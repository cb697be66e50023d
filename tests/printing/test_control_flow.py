"""Output inside the operators that Dynamo traces as subgraphs."""

import pytest
import torch
from printing.effect_programs import checkpointed, trainable
from printing.observe import captured

import tensortap as tt

BACKENDS = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)


def text_of(function, *inputs):
    with captured() as events:
        result = function(*inputs)
        if result.requires_grad:
            result.backward()
    return "".join(text for _, text in events)


def saying(word, scale):
    def branch(x):
        print(word, f"{x * scale:.0f}")
        print(word, "done")
        return x * scale

    return branch


@BACKENDS
def test_nested_cond_prints_in_order_and_not_again_in_backward(backend):
    def large_or_small(x):
        print("positive")
        result = torch.cond(x > 5, saying("large", 2), saying("small", 3), (x,))
        print("chosen")
        return result

    def program(x):
        print("before")
        y = torch.cond(x > 0, large_or_small, saying("negative", 4), (x,))
        print("after")
        torch.cond(x > 0, saying("unused", 5), saying("never", 6), (x.abs(),))
        return y

    compiled = tt.compile(program, backend=backend, fullgraph=True)
    assert text_of(compiled, torch.tensor(1.0, requires_grad=True)) == (
        "before\npositive\nsmall 3\nsmall done\nchosen\nafter\nunused 5\nunused done\n"
    )
    assert text_of(compiled, torch.tensor(-1.0, requires_grad=True)) == (
        "before\nnegative -4\nnegative done\nafter\nnever 6\nnever done\n"
    )


@BACKENDS
def test_while_loop_prints_every_turn(backend):
    def keep_going(x):
        print("test", x.item())
        return x < 4

    def step(x):
        print("step")
        return (x * 2,)

    def program(x):
        return torch.while_loop(keep_going, step, (x,))[0]

    compiled = tt.compile(program, backend=backend, fullgraph=True)
    assert text_of(compiled, torch.tensor(1)) == "test 1\nstep\ntest 2\nstep\ntest 4\n"


def test_checkpointing_under_fullgraph_explains_itself():
    with pytest.raises(Exception, match="Eager repeats part of a checkpointed") as raised:
        tt.compile(checkpointed, backend="eager", fullgraph=True)(*trainable(0))
    assert 'print("in", y.detach())' in str(raised.value)
