"""What the spellings print, and the lists that they enter themselves in."""

import collections
import dataclasses
import enum
import functools
import logging
import math

import torch
from printing.effect_programs import vector

ONE_GRAPH, MAY_BREAK = [], []
log = logging.getLogger("effects")
adapter = logging.LoggerAdapter(log, {"job": 7})
say = log.info
shout = functools.partial(print, "!", file=None, flush=True)
Point = collections.namedtuple("Point", "x y")
linear = torch.nn.Linear(4, 2)
torch.nn.init.constant_(linear.weight, 0.5)
torch.nn.init.zeros_(linear.bias)


def one_graph(make_inputs=vector, into=ONE_GRAPH, since="2.11"):
    """`since` is the first release of torch whose tracer can follow the function."""

    def register(function):
        (into if torch.__version__ >= since else MAY_BREAK).append(
            (function, make_inputs, function)
        )
        return function

    return register


may_break = functools.partial(one_graph, into=MAY_BREAK)


def sometimes_nan(call):
    return (torch.tensor([1.0, math.nan if call == 1 else 2.0 + call]),)


def with_extras(*makers):
    return lambda call: (*vector(call), *(make(call) for make in makers))


class Mode(enum.Enum):
    FAST = 1


class Box:
    def __init__(self, value, name="box"):
        self.value, self.name = value, name

    def __repr__(self):
        return f"Box({self.name}, {self.value}, total={self.value.sum():.1f})"


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __str__(self):
        return "slotted " + repr(self.value)

    def __format__(self, spec):
        return f"<{self.value.max():{spec}}>"


class Broken:
    def __repr__(self):
        raise KeyError("no text")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: torch.Tensor
    mode: Mode = Mode.FAST


class Prefixed(logging.LoggerAdapter):
    def process(self, message, kwargs):
        return f"[{self.extra['job']}] {message}", kwargs


prefixed = Prefixed(log, {"job": 8})


class Notebook:
    def __init__(self):
        self.pages = []

    def write(self, text):
        self.pages.append(text)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        print("forward", x * 2)
        context.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(context, gradient):
        print(f"backward {gradient} {context.saved_tensors[0]}")
        return gradient * 2
