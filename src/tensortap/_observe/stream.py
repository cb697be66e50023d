"""Turning a run into events, with the values that were fused away recomputed on request."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.graph import Graph, Kernel, Operation, Source
from tensortap._core.observer import Observer, Tap
from tensortap._core.records import Event, Value
from tensortap._core.replay import Replay, replay
from tensortap._core.text import printable
from tensortap._observe.live import LiveValues
from tensortap._observe.numbering import Labels, Numbering
from tensortap._observe.select import Candidate, Patterns, candidate


class Stream(Observer):
    """Hands the values of one call, in order, to `callback` and as events to `deliver`.

    `wanted` chooses among all values, fused ones too. Without it, every value in memory is
    delivered, and the fused ones with `include_fused`. `on_gap` is told of each wanted value that
    cannot be recomputed. With `stops`, `deliver` ends the run at the first value.
    """

    def __init__(
        self,
        deliver: Callable[[Event], object] | None,
        on_gap: Callable[[Error], object],
        *,
        callback: Callable[[str, Value], object] | None = None,
        wanted: Callable[[Candidate], bool] | None = None,
        include_fused: bool = False,
        copy: bool = True,
        stops: bool = False,
        call: int = 0,
        rank: int = 0,
    ) -> None:
        self.deliver = deliver
        self.on_gap = on_gap
        self.callback = callback
        self.copy = copy
        self.call = call
        self.rank = rank
        self._wanted = wanted
        self._include_fused = include_fused
        self._stops = stops
        self._numbering = Numbering()

    def enter(self, graph: Graph, inputs: Mapping[str, Value]) -> Tap:
        labels = self._numbering.enter(graph)
        chosen = {kernel: self._choose(graph, kernel, labels) for kernel in graph.kernels}
        replayed = [kernel for kernel, names in chosen.items() if _needs_replay(kernel, names)]
        tap = _StreamTap(self, labels, chosen, LiveValues(graph, inputs, replayed))
        if self._stops:
            tap.final = next((kernel for kernel, names in chosen.items() if names), None)
        return tap

    def _choose(self, graph: Graph, kernel: Kernel, labels: Labels) -> Sequence[str]:
        if self._wanted is None and not self._include_fused:
            return kernel.values
        names = [*graph.fused[kernel], *kernel.values]
        if self._wanted is not None:
            names = [name for name in names if self._wanted(candidate(kernel, name, labels))]
        position = {name: index for index, name in enumerate(kernel.producers)}
        return sorted(names, key=lambda name: position.get(name, len(position)))


def _needs_replay(kernel: Kernel, names: Sequence[str]) -> bool:
    return names is not kernel.values and any(name not in kernel.holds for name in names)


class _StreamTap(Tap):
    def __init__(
        self,
        stream: Stream,
        labels: Labels,
        chosen: Mapping[Kernel, Sequence[str]],
        live: LiveValues,
    ) -> None:
        self._stream = stream
        self._labels = labels
        self._chosen = chosen
        self._live = live

    def refresh(self, values: Mapping[str, Value]) -> None:
        self._live.keep(values)

    def step(self, kernel: Kernel, values: Mapping[str, Value], seconds: float | None) -> None:
        self._labels.index += 1  # most callbacks never see the step
        names = self._chosen[kernel]
        fused = self._recompute(kernel, names, values) if _needs_replay(kernel, names) else None
        self._live.advance(kernel, values)
        for name in names:
            if fused is None or name in kernel.holds:
                self._deliver(kernel, name, values[name])
            elif name in fused.values:
                self._deliver(kernel, name, fused.values[name])
            else:
                step = self._labels.step(kernel)
                self._stream.on_gap(
                    Error(
                        f"{printable(self._labels.name(name))} was fused away and cannot be "
                        f"recomputed: {fused.gaps[name]}. Ask for {printable(step.name)}, the "
                        "result of its kernel."
                    )
                )

    def _recompute(
        self, kernel: Kernel, names: Sequence[str], values: Mapping[str, Value]
    ) -> Replay:
        # Going on from the kernel's real results keeps a wrong one visible in what follows it.
        def run(op: Operation, inputs: Sequence[Value]) -> Sequence[Value]:
            outputs = zip(op.outputs, op.evaluate(inputs, False), strict=True)
            return [values.get(name, output) for name, output in outputs]

        lost = [name for name in names if name not in kernel.holds]
        operations = Source(kernel.operations).behind(lost, known=kernel.holds)
        read = {name: values[name] for op in operations for name in op.inputs if name in values}
        return replay(operations, {**self._live.inputs_of(kernel), **read}, values, run)

    def _deliver(self, kernel: Kernel, name: str, value: Value) -> None:
        stream = self._stream
        if stream.copy:
            value = arrays.copy(value)
        try:
            if stream.callback is not None:
                stream.callback(self._labels.name(name), value)
            if stream.deliver is not None:
                stream.deliver(self._event(kernel, name, value))
        except Exception as error:
            event = self._event(kernel, name, value)
            place = f", from {event.lines[0]}" if event.lines else ""
            note = f"In the callback for {event.name} (step {event.step.index}){place}"
            error.add_note(printable(note))
            raise

    def _event(self, kernel: Kernel, name: str, value: Value) -> Event:
        origin = kernel.producers.get(name, kernel)
        return Event(
            self._labels.name(name),
            value,
            self._labels.step(kernel),
            self._stream.call,
            self._stream.rank,
            name not in kernel.holds,
            origin.lines,
            origin.module,
        )


class Subscription:
    """A user's callbacks, and the values that they ask for."""

    def __init__(
        self,
        callback: Callable[[str, Value], object] | None,
        on_event: Callable[[Event], object] | None,
        select: str | Sequence[str] | None,
        include_fused: bool = False,
        copy: bool = True,
    ) -> None:
        for name, function in [("callback", callback), ("on_event", on_event)]:
            if function is not None and not callable(function):
                raise Error(f"{name} must be a function, not {type(function).__name__}.")
        self.selection = None if select is None else Patterns(select)
        self._callback = callback
        self._on_event = on_event
        self._include_fused = include_fused
        self._copy = copy

    def observer(self, call: int, rank: int = 0) -> Observer:
        if self._callback is None and self._on_event is None:
            return Observer()
        return Stream(
            self._on_event,
            lambda gap: warnings.warn(str(gap), stacklevel=2),
            callback=self._callback,
            wanted=self.selection.matches if self.selection else None,
            include_fused=self._include_fused,
            copy=self._copy,
            call=call,
            rank=rank,
        )
