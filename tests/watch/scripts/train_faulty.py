"""Trains a model that the compiler gets wrong: the labelled case in a file, or a planted fault."""

import runpy
import sys

import torch
from torch._inductor.codegen import cpp


class Wave(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(8, 8)

    def forward(self, x):
        wave = torch.sin(self.mix(x))  # culprit
        return wave * 2


def plant_fault(name="sin"):
    torch._inductor.config.fx_graph_cache = False  # no later compile must be served this one
    scalar, vector = "(std::{1}({0}) * 1.01f)", "({0}.{1}() * decltype({0})(1.01f))"
    setattr(cpp.CppOverrides, name, staticmethod(lambda x: scalar.format(x, name)))
    setattr(cpp.CppVecOverrides, name, staticmethod(lambda x: vector.format(x, name)))


def train(compiled, inputs, steps):
    optimizer = torch.optim.SGD(compiled.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        compiled(*inputs).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    if sys.argv[1:]:
        model, inputs = runpy.run_path(sys.argv[1])["build"]()
    else:
        plant_fault()
        model, inputs = Wave(), (torch.randn(4, 8),)
    train(torch.compile(model), inputs, 5)
    print("trained")
