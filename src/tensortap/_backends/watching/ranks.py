"""Which rank of a job this process is. Imports no framework."""

from __future__ import annotations

import os
import sys


def current() -> tuple[int, int]:
    """The rank, and the number of ranks. A launcher knows them before torch does."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, ranks = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks):
        return int(rank), int(ranks)
    return 0, 1
