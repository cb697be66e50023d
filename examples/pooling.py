"""A model that the ONNX exporter gets wrong.

tensortap check examples/pooling.py:build --backend onnxruntime
"""

import torch
from torch import nn


class Counter(nn.Module):
    """Adds up a density map over blocks of 2 by 2 pixels."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.density = nn.Conv2d(8, 1, 1)

    def forward(self, image):
        density = self.density(self.features(image)).exp()
        counts = nn.functional.avg_pool2d(density, 2, divisor_override=1)
        return counts.log1p()


def build():
    torch.manual_seed(0)
    return Counter().eval(), (torch.randn(1, 3, 8, 8),)
