"""Small models, and helpers that work on the values of any back end."""

import dataclasses
import inspect

import numpy as np
import torch
from gpu.device import DEVICE
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        projected = self.fc(x)
        wave = torch.sin(projected)
        scaled = wave * 2.0
        return scaled + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(4, 8)
        self.block = Block()
        self.head = nn.Linear(8, 3)
        self.eval().to(DEVICE)

    def forward(self, x):
        hidden = torch.relu(self.embed(x))
        mixed = self.block(hidden)
        return torch.tanh(self.head(mixed))


@dataclasses.dataclass
class Pair:
    low: torch.Tensor
    high: torch.Tensor


class Structured(nn.Module):
    def forward(self, x, *, shift):
        moved = x + shift
        return {"sum": moved.sum(-1), "parts": (moved * 2, [moved.abs()])}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4, device=DEVICE))

    def forward(self, x):
        self.total.add_(x.sum(0))
        return x * self.total


def out_of_sines(*args, **kwargs):
    raise RuntimeError("out of sines")


def net_inputs(seed=1, rows=5):
    return (torch.randn(rows, 4, generator=torch.Generator().manual_seed(seed)).to(DEVICE),)


def line_of(owner, text):
    """The number of the line of a class or function that holds `text`."""
    lines, first = inspect.getsourcelines(owner)
    return first + next(offset for offset, line in enumerate(lines) if text in line)


def numbers(value):
    if isinstance(value, torch.Tensor):
        return value.detach().double().cpu().numpy()
    return np.asarray(value, np.float64)


def same(first, second):
    return np.array_equal(numbers(first), numbers(second), equal_nan=True)


def events_of(program, *args, **keywords):
    events = []
    program.run(*args, on_event=events.append, **keywords)
    return events
