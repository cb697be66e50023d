"""Ordinary side effects inside a forward pass.

Values are exact in float32, so rounding cannot change the text.
"""

# Each spelling is a case of its own.
# ruff: noqa: B028, UP032

import dataclasses
import logging
import sys
import warnings

import torch
from torch.utils.checkpoint import checkpoint

log = logging.getLogger("effects")
PROGRAMS = []


def vector(call):
    return (torch.arange(4.0) + call,)


def trainable(call):
    return ((torch.arange(4.0) + call).requires_grad_(),)


def growing(call):
    x = torch.ones(3 + call, 2)
    torch._dynamo.mark_dynamic(x, 0)
    return (x,)


def program(make_inputs=vector, reference=None):
    """Register a program. `reference` gives the right text where eager cannot run it."""

    def register(function):
        PROGRAMS.append((function, make_inputs, reference or function))
        return function

    return register


@dataclasses.dataclass
class Stats:
    hidden: torch.Tensor
    step: int


class Block(torch.nn.Module):
    def forward(self, x):
        y = x * 2
        print(type(self).__name__, y)
        return y


library = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Sequential(Block(), Block()))


@program()
def print_tensor(x):
    y = x * 2
    print(y)
    return y / 2


@program()
def print_keywords(x):
    print("a", x * 2, sep="|", end="!\n", file=sys.stderr)
    return x + 1


@program()
def fstring_spec(x):
    print(f"mean {x.mean():.3f}")
    return x + 1


@program()
def fstring_item(x):
    print(f"mean {x.mean().item():.3f}")
    return x + 1


@program()
def fstring_equals(x):
    y = x * 2
    print(f"{y=}")
    return y + 1


@program(growing)
def dynamic_shape(x):
    print(f"{x.shape} {x.dtype}")
    return x + 1


@program()
def percent(x):
    print("y %s" % (x * 2))
    return x + 1


@program()
def str_format(x):
    print("x {} max {:.1f}".format(x, x.max()))
    return x + 1


@program()
def str_concat(x):
    print("y " + str(x * 2))
    return x + 1


@program()
def tolist(x):
    print((x * 2).tolist())
    return x + 1


@program()
def containers(x):
    y = x * 2
    print({"y": y, "all": [x, (y, 3)]})
    return y + 1


@program()
def dataclass(x):
    print(Stats(x * 2, 3))
    return x + 1


@program()
def logging_info(x):
    logging.info("y %s", x * 2)
    return x + 1


@program()
def logger_debug(x):
    log.debug("x %s max %.2f", x, x.max())
    return x + 1


@program()
def warn(x):
    warnings.warn(f"max {x.max()}", RuntimeWarning)
    return x + 1


@program()
def in_place(x):
    y = x * 2
    print("before", y)
    y.add_(1)
    print("after", y)
    return y + 1


@program()
def in_place_input(x):
    message = f"was {x}"
    x.mul_(2)
    print(message, "now", x)
    return x + 1


@program()
def loop(x):
    for i in range(3):
        x = x * 2
        print(i, x)
    return x + 1


@program()
def nested_module(x):
    return library(x) + 1


@program(trainable)
def requires_grad(x):
    y = x * 2
    print(y)
    return y + 1


@program(trainable)
def gradient_hook(x):
    y = x * 2
    y.register_hook(lambda g: print("grad", g))
    return y * y


@program(trainable)
def checkpointed(x):
    def body(x):
        y = x * 2
        print("in", y.detach())
        return y * y

    return checkpoint(body, x, use_reentrant=False) + 1


def positive(x):
    print("positive", x)
    return x * 2


def negative(x):
    print("negative", x)
    return x * 3


@program(
    lambda call: ((torch.arange(4.0) + 1) * (-1) ** call,),
    reference=lambda x: (positive(x) if x.sum() > 0 else negative(x)) + 1,
)
def cond(x):
    return torch.cond(x.sum() > 0, positive, negative, (x,)) + 1


@program(lambda call: (torch.arange(4.0).view(2, 2) + call,))
def vmap(x):
    def row(r):
        print("row", r * 2)
        return r + 1

    return torch.vmap(row)(x)


@program(lambda call: (torch.tensor([1.0, float("nan") if call == 1 else 2.0]),))
def only_if_nan(x):
    y = x * 2
    if y.isnan().any():
        print("nan in", y)
    return y + 1


@program(lambda call: (torch.arange(4.0) + call, torch.tensor([9 if call == 1 else 1])))
def then_runtime_error(x, i):
    print("index", i)
    return torch.linalg.svdvals((5.0 - i).sqrt().view(1, 1)) + x


@program()
def then_raise(x):
    print("bad", x * 2)
    raise ValueError("stop")


@program()
def then_shape_error(x):
    print("shape", x.shape)
    return x @ torch.ones(3, 3)
