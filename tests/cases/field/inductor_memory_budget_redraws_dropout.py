"""A residual MLP that is trained with dropout under a small activation memory budget."""

import torch
import torch.nn.functional as F
from torch import nn

CASE = {
    "report": "pytorch/pytorch#190758",
    "backend": "inductor",
    "expect": "fault",
    "stage": None,
    "backward": True,
    "options": {},
    "functorch": {"activation_memory_budget": 0.0},
    "why": "To save memory the partitioner draws the dropout mask again in the backward pass, so the gradient belongs to another mask than the output does.",
}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        hidden = F.dropout(hidden, 0.5, self.training)  # culprit
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(8, 16)
        self.block = Block(16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        h = torch.tanh(self.embed(x))
        h = self.block(h - h.mean(dim=1, keepdim=True))
        pooled = h.mean(dim=1) + 0.1 * h[:, -1]
        return self.head(pooled).log_softmax(-1)


def build():
    torch.manual_seed(0)
    return Model().train(), (torch.randn(4, 6, 8),)


def shows():
    """Whether a gradient of the plain compiled dropout has another mask than its output."""
    x = torch.ones(256, requires_grad=True)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        y = torch.compile(lambda x: F.dropout(x, 0.5))(x)
        y.sum().backward()
    return not torch.equal(y, x.grad)
