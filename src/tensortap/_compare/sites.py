"""The reference's operations that the same code has made as one of the other model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from tensortap._core.dataflow import Dataflow
from tensortap._core.graph import Operation

_MOST_IN_A_MODULE, _MOST_ELSEWHERE = 32, 4  # a loop over experts makes many in one module


class Sites:
    """An index of the reference's operations, those on constants too."""

    def __init__(self, flow: Dataflow) -> None:
        operations = flow.source.behind(flow.results.values())
        self.positions = {name: at for at, op in enumerate(operations) for name in op.outputs}
        self._by_key: defaultdict[Hashable, list[Operation]] = defaultdict(list)
        for op in operations:
            for key in {(op.site, op.module), (op.site, ...), (..., op.module)}:
                self._by_key[op.kind, *key].append(op)

    def partners(self, op: Operation, after: str | None, loosely: bool) -> list[Operation]:
        """Those from the value `after` on come first. `loosely` allows other code of its module."""
        found = self._by_key.get((op.kind, op.site, op.module)) if op.site else None
        most = _MOST_IN_A_MODULE if found else _MOST_ELSEWHERE
        if not found and op.site:
            found = self._by_key.get((op.kind, op.site, ...), [])
            # One of the two may be called through a wrapper.
            paths = ((x, sorted((f".{x.module}", f".{op.module}"), key=len)) for x in found)
            found = [x for x, (short, long) in paths if long.endswith(short)] or found
        if not found and op.module and loosely:
            found = self._by_key.get((op.kind, ..., op.module))
        start, count = self.positions.get(after or "", 0), len(self.positions)
        return sorted(found or (), key=lambda x: (self.positions[x.outputs[0]] - start) % count)[
            :most
        ]
