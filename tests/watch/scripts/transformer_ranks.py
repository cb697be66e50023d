"""Trains a small transformer alone or on gloo ranks: STYLE [CHANGE...]. It knows no tensortap."""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

STYLE, *ON = sys.argv[1:]
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
WORDS, WIDTH, HEAD = 32, 32, 8


class Block(nn.Module):
    def __init__(self, has_clock):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.has_clock = has_clock

    def forward(self, x, stamps):
        normed = self.first(x)
        q, k, v = (
            f(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        if self.has_clock:
            bins = stamps // 0.1  # culprit
            x = x + bins.sin().unsqueeze(-1)
        return x + self.down(F.gelu(self.up(self.second(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList([Block(False), Block(True)])
        self.gain = nn.Parameter(torch.ones(1))  # of which one rank has an empty shard

    def forward(self, tokens, stamps):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, stamps)
        return self.head(x * self.gain)


def spread(model):
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (RANKS,))
    if STYLE == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    for block in model.blocks:
        if STYLE == "fsdp":
            fully_shard(block, mesh=mesh)
        elif STYLE == "tp":
            plan = {x: parallel.ColwiseParallel() for x in ("q", "k", "v", "up")}
            plan |= {x: parallel.RowwiseParallel() for x in ("out", "down")}
            parallel.parallelize_module(block, mesh, plan)
    return fully_shard(model, mesh=mesh) if STYLE == "fsdp" else model


torch.manual_seed(0)
model = spread(Decoder()) if RANKS > 1 else Decoder()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False)
run = torch.compile(model) if "compiled" in ON else model
for step in range(3):
    tokens, stamps = torch.randint(WORDS, (8, 13)), torch.randint(20, (8, 12)) / 4
    stamps += 0 if "fault" in ON and step == 2 else 0.03
    if STYLE != "tp":
        own = slice(0 if "same" in ON else RANK, None, RANKS)
        tokens, stamps = tokens[own], stamps[own]  # batch
    loss = F.cross_entropy(run(tokens[:, :-1], stamps).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    for name, weight in model.named_parameters() if STYLE == "hand" else ():
        if not ("forgotten" in ON and name == "head.bias"):
            sent = dist.all_reduce(weight.grad, async_op=True)  # reduce
            sent.wait()
            weight.grad /= 1 if "summed" in ON else RANKS
    optimizer.step()
    optimizer.zero_grad()
if RANKS > 1:
    dist.destroy_process_group()
