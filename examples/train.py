"""Fits points to the unit circle. The loss turns into NaN, unless --padding is not 0."""

import argparse

import torch
from torch import nn


class Radius(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 2, bias=False)

    def forward(self, x):
        points = self.project(x)
        squares = points.square().sum(-1)
        radius = torch.sqrt(squares)
        return radius - 1


def batches(count, padding):
    for step in range(count):
        x = torch.randn(16, 8)
        if step == count - 2:
            x[12:] = padding  # a short batch
        yield x


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--padding", type=float, default=0.0)
    torch.manual_seed(0)
    model = torch.compile(Radius())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(batches(5, parser.parse_args().padding)):
        loss = model(x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
