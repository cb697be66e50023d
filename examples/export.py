"""An export that is right only for the length that it was traced with. Run it to write the file."""

import math

import torch
from torch import nn


class Pool(nn.Module):
    def forward(self, tokens):
        length = int(tokens.shape[1])
        return tokens.sum(1) / math.sqrt(length)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32))
        self.pool = Pool()
        self.head = nn.Linear(32, 4)

    def forward(self, tokens):
        return self.head(self.pool(self.encoder(tokens)))


def build():
    torch.manual_seed(0)
    return Classifier().eval(), (torch.randn(1, 9, 16),)


if __name__ == "__main__":
    torch.onnx.export(
        build()[0],
        (torch.randn(1, 4, 16),),
        "classifier.onnx",
        input_names=["tokens"],
        dynamic_axes={"tokens": {1: "length"}},
        dynamo=False,
    )
