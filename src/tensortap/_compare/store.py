"""All values of the reference's run, kept on disk and found again by their numbers."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict, deque
from collections.abc import Container, Iterator, Mapping

import numpy as np

from tensortap._compare.layouts import Fingerprint, is_numbers
from tensortap._compare.precision import Precisions
from tensortap._core.dataflow import Dataflow, is_stored, stream
from tensortap._core.graph import Operation
from tensortap._core.records import Value
from tensortap._core.spill import Spilled, SpillFile

_SMALL = 4096  # bytes
_MOST_ALIKE, _MOST_AHEAD = 6, 8


class Store(Mapping[str, Value]):
    """The values that depend on an input. A value's *twins* are those that only rearrange it."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.origins: dict[str, str] = {}  # the first of each value's twins
        self.twins: defaultdict[str, list[str]] = defaultdict(list)  # by their origin
        self.fingerprints: dict[str, Fingerprint] = {}
        self.run = Precisions(flow.precision)
        self._file = SpillFile()
        self.close = self._file.close
        self._values: dict[str, Value] = {}
        self._by_size: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
        names = [*flow.inputs, *(name for op in flow.steps for name in op.outputs)]
        for name, value in stream(flow.source, names, flow.inputs, self.run):
            self._add(name, value)
        self._in_order = {size: deque(x for _, x in both) for size, both in self._by_size.items()}
        for entries in self._by_size.values():
            entries.sort()

    def _add(self, name: str, value: Value) -> None:
        self.origins[name], self._values[name] = name, value
        if not is_numbers(value):
            return
        self.fingerprints[name] = found = Fingerprint.of(value)
        op = self.flow.source.producers.get(name)
        reads = (x for x in (op.inputs if op else ()) if x in self.fingerprints)
        twin = next((x for x in reads if self.fingerprints[x].is_twin(found)), None)
        if twin is None:
            self._by_size[value.size].append((found.rms, name))
        self.origins[name] = origin = self.origins[twin or name]
        is_reshaped = twin is not None and np.array_equal(self[twin].ravel(), value.ravel())
        if not (is_reshaped and self[twin or ""].squeeze().shape == value.squeeze().shape):
            self.twins[origin].append(name)
        if is_reshaped and isinstance(kept := self._values[twin or ""], Spilled):
            self._values[name] = kept._replace(shape=value.shape)
        else:
            self._values[name] = self.put_away(value)

    def put_away(self, value: Value) -> Value:
        """What `fetch` gets an array back by."""
        return self._file.write(value) if value.nbytes > _SMALL else value

    def fetch(self, kept: Value) -> Value:
        return self._file.read(kept) if isinstance(kept, Spilled) else kept

    def __getitem__(self, name: str) -> Value:
        return self.fetch(self._values[name])

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def computes(self, op: Operation) -> bool:
        """Whether an operation reads a weight, or makes new numbers from the inputs."""
        read = filter(None, map(self.flow.source.producers.get, op.inputs))
        return any(map(is_stored, read)) or any(self.origins.get(x) == x for x in op.outputs)

    def ahead(self, size: int, passed: Container[Operation]) -> list[str]:
        """The next origins of that size that are not `passed`."""
        names, producers = self._in_order.get(size, deque()), self.flow.source.producers
        while names and (names[0] not in producers or producers[names[0]] in passed):
            names.popleft()
        return list(itertools.islice((x for x in names if producers[x] not in passed), _MOST_AHEAD))

    def alike(
        self, found: Fingerprint, tolerance: float, passed: Container[Operation] = ()
    ) -> list[str]:
        """The origins that may hold these numbers: the likeliest, then the next not `passed`."""
        entries = self._by_size.get(found.size, [])
        middle = bisect.bisect(entries, (found.rms, ""))
        near = entries[max(middle - 8 * _MOST_ALIKE, 0) : middle + 8 * _MOST_ALIKE]
        distances = {name: self.fingerprints[name].distance(found) for _, name in near}
        alike = sorted(
            (x for x in distances if distances[x] <= tolerance), key=distances.__getitem__
        )
        others = {self.flow.source.producers.get(name): name for name in alike[_MOST_ALIKE:]}
        ahead = self.flow.source.ordered(op for op in others if op and op not in passed)
        return [*alike[:_MOST_ALIKE], *(others[op] for op in ahead[:_MOST_ALIKE])]
