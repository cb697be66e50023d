"""A script that Inductor gets wrong: tensortap check examples/events.py"""

import torch
from torch import nn


class Clock(nn.Module):
    """Embeds time stamps in bins of a tenth of a second."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(64, 32)

    def forward(self, seconds):
        bins = seconds // 0.1
        return self.table(bins.long())


class Events(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32))
        self.clock = Clock()
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 8)

    def forward(self, features, seconds):
        hidden = self.encoder(features) + self.clock(seconds)
        return self.head(self.norm(hidden)).softmax(dim=-1)


def build():
    torch.manual_seed(0)
    return Events().eval(), (torch.randn(4, 12, 16), torch.arange(48).reshape(4, 12) / 8)


if __name__ == "__main__":
    model, inputs = build()
    compiled = torch.compile(model)
    with torch.no_grad():
        print(compiled(*inputs).argmax(dim=-1))
