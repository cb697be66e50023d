"""How a back end streams a run to whoever watches it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from tensortap._core.graph import Graph, Kernel
from tensortap._core.records import Value


class Stop(BaseException):
    """Raised by a tap to end the run early. Not an Exception, so that no model can catch it."""


class Tap:
    """The follower of one execution of one graph. This base class ignores everything.

    Values are lent: they may be live buffers, good only until the method returns. Whatever a
    method raises must reach the caller of the run as it is, and the program must stay usable.
    """

    # Hints for a back end that runs several kernels before it reports them.
    timed = False  # `seconds` is wanted
    final: Kernel | None = None  # the run will be stopped at this kernel

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        """A kernel has run. `seconds` is its time, if not simply the time since the last call."""

    def refresh(self, values: Mapping[str, Value]) -> None:
        """Values that were reported earlier have been changed in place, as the model intends."""

    def leave(self, outputs: Mapping[str, Value]) -> None:
        """The graph has finished."""


class Observer:
    """The follower of one call of a model. This base class ignores everything."""

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        """A graph is about to run on `inputs`: all that its kernels read from outside."""
        return Tap()


class Together(Observer):
    """Several observers of one run."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        return _Taps([observer.enter(graph, inputs) for observer in self._observers])


class _Taps(Tap):
    def __init__(self, taps: Sequence[Tap]) -> None:
        self._taps = taps
        self.timed = any(tap.timed for tap in taps)

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        for tap in self._taps:
            tap.step(kernel, values, seconds)

    def refresh(self, values: Mapping[str, Value]) -> None:
        for tap in self._taps:
            tap.refresh(values)

    def leave(self, outputs: Mapping[str, Value]) -> None:
        for tap in self._taps:
            tap.leave(outputs)


class LazyValues(Mapping[str, Value]):
    """Values that cost something to present, made only for a tap that asks for them."""

    def __init__(self, names: Sequence[str], make: Callable[[str], Value]) -> None:
        self._names = names
        self._make = make
        self._made: dict[str, Value] = {}

    def __getitem__(self, name: str) -> Value:
        if name not in self._made:
            if name not in self._names:
                raise KeyError(name)
            self._made[name] = self._make(name)
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
