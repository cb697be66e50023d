"""Trains on two gloo ranks, and knows nothing of tensortap. One rank can be given a bad batch."""

import argparse
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

WIDTH, HIDDEN, BAD_STEP = 8, 2**15, 3


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x, floor):
        hidden = self.up(x).relu()
        hidden = torch.sqrt(hidden + floor)  # born
        return self.down(hidden * 0.5)


def ddp(model, mesh):
    # Each weight fills a bucket, so Dynamo splits the graph between them.
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)


def fsdp(model, mesh):
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def dtensor(model, mesh):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


def train(style, bad_floor):
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = globals()[style](Block(), init_device_mesh("cpu", (dist.get_world_size(),)))
    compiled = torch.compile(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    torch.manual_seed(0 if style == "dtensor" else rank)
    for step in range(BAD_STEP + 3):
        is_bad = bad_floor is not None and (step, rank) == (BAD_STEP, 1)
        floor = torch.tensor(bad_floor if is_bad else 1.0, requires_grad=True)
        loss = compiled(torch.randn(4, WIDTH), floor).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        sys.stdout.write(f"{style} rank {rank} step {step} {loss.item().hex()}\n")
        sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("styles", nargs="+", choices=["ddp", "fsdp", "dtensor"])
    parser.add_argument("--bad-floor", type=float)
    options = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        for style in options.styles:
            train(style, options.bad_floor)
        dist.barrier()
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
