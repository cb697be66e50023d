"""How `diff` of eager runs grows with the iterations, and with the ranks."""

import tempfile
import time
from pathlib import Path

from benchmarks.measure import Row, in_new_process, peak_memory

ROWS = 128  # of a batch, which the ranks share


def iterations():
    """B adds in another order, so that every iteration has to be judged."""
    found = {}
    for steps in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            for side in "ab":
                _record(Path(folder, side), steps, is_reordered=side == "b")
            found[steps] = in_new_process(_diff, folder)
    return _rows("diff of 1,000 iterations against 100", found[1000], found[100], 12)


def ranks():
    """Against one rank. A fake group reduces nothing, so each rank is given the mean gradient."""
    found = {}
    for count in (8, 64):
        with tempfile.TemporaryDirectory() as folder:
            _record(Path(folder, "a"), 10)
            for rank in range(count):
                _record(Path(folder, "b"), 10, rank=rank, ranks=count)
            found[count] = in_new_process(_diff, folder)
    return _rows("diff of 64 ranks against 8", found[64], found[8], 10)


def _rows(title, large, small, limit):
    remark = f"{large[0]:.1f} s against {small[0]:.1f} s"
    megabytes = f"{large[1] / 1024:.0f} MB against {small[1] / 1024:.0f} MB"
    return [
        Row(title, "MLP", large[0] / small[0], limit, remark),
        Row(f"{title}: peak memory", "MLP", large[1] / small[1], 1.1, megabytes),
    ]


def _diff(folder):
    import tensortap as tt

    diff, start = tt.diff, time.process_time()
    report = diff(Path(folder, "a"), Path(folder, "b"))
    if report.verdict != "benign":
        raise RuntimeError(str(report))
    return time.process_time() - start, peak_memory()


def _record(folder, steps, is_reordered=False, rank=0, ranks=1):
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    import tensortap as tt

    def train(rank, ranks, given=None):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(4))
        optimizer, gradients = torch.optim.SGD(layers.parameters(), 0.01), []
        for step in range(steps):
            x = torch.randn(ROWS, 32).chunk(ranks)[rank]
            for layer in layers:
                h = layer(x).tanh()
                x = x + (h + 0.1) if is_reordered else x + h + 0.1
            optimizer.zero_grad()
            x.square().mean().backward()
            for at, weight in enumerate(layers.parameters() if given else ()):
                torch.distributed.all_reduce(weight.grad)
                weight.grad.copy_(given[step][at])
            gradients.append([weight.grad for weight in layers.parameters()] if ranks == 1 else [])
            optimizer.step()
        return gradients

    given = train(0, 1) if ranks > 1 else None
    torch.distributed.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    with tt.watch(eager=True, record=folder):
        train(rank, ranks, given)
    torch.distributed.destroy_process_group()
