"""What a collective is: its group, and how it reduces."""

from __future__ import annotations

from typing import Any

import torch.distributed

from tensortap._watch.eager.operators import Dispatched

BETWEEN_TWO = {"send", "recv", "recv_any_source", "isend", "irecv", "batch_p2p_ops"}


def described(call: Dispatched) -> tuple[str, int, dict[str, Any]]:
    """The ranks of its group, how many they are, and the numbers that its arguments hide."""
    distributed, arguments = torch.distributed, call.arguments
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        group = distributed.distributed_c10d._resolve_process_group(group)
    elif isinstance(group, torch.ScriptObject):
        group = distributed.ProcessGroup.unbox(group)
    ranks = distributed.get_process_group_ranks(group)
    step = ranks[1] - ranks[0] if ranks[1:] else 1
    is_regular = step > 0 and ranks == list(range(ranks[0], ranks[-1] + 1, step))
    listed = f"{ranks[0]}:{ranks[-1] + 1}:{step}" if is_regular else ",".join(map(str, ranks))
    how = arguments.get("reduce_op")
    if isinstance(how, torch.ScriptObject):
        how = distributed.ReduceOp.RedOpType(how.op()).name.lower()
    return listed, len(ranks), {"reduce_op": how} if how else {}
