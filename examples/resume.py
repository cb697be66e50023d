"""Trains for six steps and saves after three. With --resume it goes on from there, almost."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03)
warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 10)
batches, start = torch.randn(6, 32, 8), 0
if "--resume" in sys.argv:
    saved, start = torch.load("checkpoint.pt"), 3
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
for step in range(start, 6):
    x = batches[step]
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    warm_up.step()
    if step == 2:
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt"
        )
