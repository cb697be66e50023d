"""A tagger whose tags change with the padding: its convolution looks past the last token."""

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.context = nn.Conv1d(16, 16, 3, padding=1)
        self.tags = nn.Linear(16, 5)

    def forward(self, input_ids, attention_mask):
        tokens = self.embed(input_ids)
        mixed = self.context(tokens.mT).mT
        return self.tags(mixed.relu() * attention_mask[..., None])


def build():
    torch.manual_seed(0)
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
    inputs = {"input_ids": torch.randint(1, 100, (2, 5)) * mask, "attention_mask": mask}
    return Tagger().eval(), inputs
