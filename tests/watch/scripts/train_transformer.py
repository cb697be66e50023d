"""Trains a small transformer, and knows nothing of tensortap. It can be told to go wrong."""

import argparse

import torch
from torch import nn

TOKENS, WIDTH, LENGTH = 32, 16, 8


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, mask, floor):
        q, k, v = self.qkv(self.norm(x)).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / WIDTH**0.5 + mask
        x = x + self.dropout(scores.softmax(-1) @ v)
        hidden = self.up(x).relu()
        hidden = torch.sqrt(hidden + floor)  # born
        return x + self.down(hidden * 0.5)


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.block = Block(dropout)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens, floor):
        mask = torch.full((LENGTH, LENGTH), float("-inf")).triu(1)
        return self.head(self.block(self.embed(tokens), mask, floor))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=11)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--bad-floor", type=float, help="used in iteration 3")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the gradient of an embedding is summed in any order by several
    model = Transformer(options.dropout)
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(options.steps):
        is_bad = step == 3 and options.bad_floor is not None
        floor = torch.full((2 * WIDTH,), options.bad_floor if is_bad else 1.0, requires_grad=True)
        tokens = torch.randint(TOKENS, (4, LENGTH + 1))
        logits = compiled(tokens[:, :-1], floor)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(step, loss.item().hex())


if __name__ == "__main__":
    main()
