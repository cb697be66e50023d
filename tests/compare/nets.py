"""Small models to compare, and their exports."""

import math
import warnings

import onnxruntime
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(16, 32), nn.Linear(32, 16), nn.LayerNorm(16)
        self.bend, self.change = nn.ReLU(), None

    def forward(self, x):
        h = self.bend(self.up(x))
        if self.change == "scale":
            h = h * 1.3
        if self.change == "baked length":
            h = h / math.sqrt(int(x.shape[1]))
        if self.change == "baked branch" and x.shape[1] > 8:
            h = h.clamp(max=0.5)
        if self.change == "baked shape":
            h = h.reshape(int(x.shape[1]), 32)
        if self.change == "order":
            h = h.transpose(1, 2).reshape(h.shape)
        return self.norm(x + self.down(h))


class Net(nn.Module):
    def __init__(self, change=None, seed=0, blocks=(1,)):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        for index in blocks:
            self.blocks[index].change = change
        self.eval()

    def forward(self, x):
        return self.blocks(x)


def tokens(length=9):
    return torch.randn(1, length, 16, generator=torch.Generator().manual_seed(length))


def convolutions():
    torch.manual_seed(0)
    layers = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        for _ in range(3)
    ]
    for _, norm, _ in layers:
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data.uniform_(0.2, 1)
    return nn.Sequential(*layers).eval(), torch.randn(2, 4, 8, 8)


def traced(model, path, example=None):
    """With the TorchScript exporter. By default from 4 tokens, for any number of them."""
    axes = {"x": {1: "n"}} if example is None else None
    example = tokens(4) if example is None else example
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (example,), path, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
    return path


def optimized(path):
    """As ONNX Runtime saves it after its fusions."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_stem("optimized"))
    onnxruntime.InferenceSession(path, options)
    return path.with_stem("optimized")


def assert_cleared(report):
    assert report.verdict in ("match", "benign"), report
    assert not [x for x in report.warnings if "a part differs" in x], report


def assert_only(report, module, *words):
    assert report.verdict == "diverged" and report.culprit.module == module, report
    assert "Also differs" not in str(report), report
    assert [word for word in words if word not in str(report)] == [], report
