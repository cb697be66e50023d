"""Recording eager operations, compiled kernels, and the state of a training run by name."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tensortap._models.pytorch.originals import is_dense
from tensortap._models.pytorch.origins import CallSite
from tensortap._numerics.joining import Shard
from tensortap._recording import operations
from tensortap._recording.operations import GRADIENT, LEFT, LOSS, OUTPUT, STATE, STEP, VIEW
from tensortap._watch.eager import collectives
from tensortap._watch.eager.follower import Follower, Named, parameters_of
from tensortap._watch.eager.kernels import KernelRecorder
from tensortap._watch.eager.log import Log, followed_by
from tensortap._watch.eager.memory import Held
from tensortap._watch.eager.operators import Dispatched, as_plain
from tensortap._watch.eager.surroundings import surroundings
from tensortap._watch.torch_compile.memory import local_parts
from tensortap._watch.watch import rank_and_ranks

if TYPE_CHECKING:
    from tensortap._watch.eager.program import EagerProgram
    from tensortap._watch.recorder import Recorder

# These choose among an optimizer's implementations, and say nothing of what it computes.
_IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}


class OperationRecorder(Follower):
    """The follower that fills the log. PyTorch's optimizers are one operation for each weight."""

    def __init__(self, program: EagerProgram, recorder: Recorder) -> None:
        self._program, self.wants_outputs = program, True
        self._log = Log(lambda *given: recorder.writer(*rank_and_ranks()).add_operations(*given))
        self.kernels = KernelRecorder(self._log, program)
        self._collectives: Counter[str] = Counter()
        self._before_step: dict[int, list[Held]] = {}
        self._is_described = False

    def before(self, call: Dispatched, is_optimizers: bool) -> object:
        if is_optimizers and not call.operator.is_collective:
            return None
        read = [self._log.read(x, call.place) for x in call.reads]
        return read, call.generator_state()

    def after(self, call: Dispatched, noted: Any) -> None:
        log, operator, place = self._log, call.operator, call.place
        if noted is None:  # only a closure that runs again reads these before the step is logged
            for tensor in call.outputs:
                log.written(tensor, place, (log.site(VIEW, place), (), {}))
            return
        read, state = noted
        inputs, numbers = [held for held, _ in read], call.numbers()
        if any(arrangement for _, arrangement in read):
            numbers[operations.ARRANGEMENT] = [arrangement for _, arrangement in read]
        site = log.site(operator.kind.removeprefix("foreach_"), place, (), operator.is_builtin)
        if operator.is_collective:
            ranks, size, more = collectives.described(call)
            number = self._collectives[ranks]
            self._collectives[ranks] += operator.kind not in collectives.BETWEEN_TWO
            for part, tensor in enumerate(call.outputs):
                collective = {"ranks": ranks, "size": size, "number": number, "part": part}
                details = {"numbers": numbers | more, "collective": collective}
                log.written(tensor, place, (site, inputs, details))
        elif call.outputs or operator.kind == "local_scalar_dense":
            draw = state if state and state != call.generator_state() else None
            outputs = [log.written(x, place) for x in call.outputs]
            log.add(site, inputs, outputs or None, numbers=numbers, draw=draw)

    def viewed(self, call: Dispatched) -> None:
        operator, given = call.operator, call.arguments.get("self")
        for tensor in call.outputs[:1]:
            if operator.is_allocating or operator.kind in ("lift_fresh", "set"):
                memory = self._log.memory(tensor)[0]
                memory.place, memory.is_computed = call.place, operator.is_allocating
            elif given is not None and is_dense(given) and tensor.numel() < given.numel():
                memory = self._log.memory(tensor)[0]
                before = memory.place if given.nbytes < given.untyped_storage().nbytes() else None
                memory.place = followed_by(before, call.place) if before else call.place

    def learned(self, state: Named, place: CallSite) -> None:
        for name, tensor in state.items():
            self._as_state(tensor, place, name)

    def _as_state(
        self, tensor: torch.Tensor, place: CallSite, name: str, field: str | None = None
    ) -> list[Held]:
        log, found = self._log, []
        for own, part, shard in _parts(name, tensor):
            found.append(held := log.read(part, place, as_it_is=True)[0])
            if (held.name, held.field) != (own, field):
                site = log.site(STATE, held.place)
                held.number = log.add(site, [held], None, name=own, field=field, shard=shard)
                held.name, held.field, held.shard = own, field, shard
            log.number(held)
        return found

    def _as_result(self, kind: str, name: str, tensor: torch.Tensor, place: CallSite) -> list[Held]:
        log, found = self._log, []
        is_partial = any(x.is_partial() for x in getattr(tensor, "placements", ()))
        for own, part, shard in _parts(name, tensor):
            held = log.read(part, place, as_it_is=True)[0]
            details = {
                "name": own,
                "shard": shard,
                "numbers": {"partial": True} if is_partial else {},
            }
            number = log.add(log.site(kind, place), [held], None, **details)
            found.append(dataclasses.replace(held, number=number))
            if kind == LEFT:
                held.name, held.field, held.shard = own, None, shard
        return found

    def returned(self, outputs: Named, place: CallSite) -> None:
        for name, tensor in outputs.items() if self.wants_outputs else ():
            self._as_result(OUTPUT, name, tensor, place)

    def differentiated(self, loss: torch.Tensor, place: CallSite) -> None:
        self._as_result(LOSS, "loss", loss, place)

    def accumulated(self, leaves: Sequence[torch.Tensor], place: CallSite) -> None:
        """These are results only in a run without an optimizer."""
        if self.wants_outputs:
            names = {id(x): name for name, x in self._program.names.state().items()}
            for at, leaf in enumerate(leaves):
                if leaf.grad is not None:
                    name = names.get(id(leaf), f"leaf {at}")
                    self._as_result(operations.ACCUMULATED, name, leaf.grad, place)

    def stepping(self, optimizer: torch.optim.Optimizer, place: CallSite) -> None:
        weights = parameters_of(optimizer)
        names = self._program.names.learn_tensors(weights)
        for weight in (x for x in weights if x.grad is not None and id(x) not in self._before_step):
            name = names[id(weight)]
            inputs = self._as_state(weight, place, name)
            inputs += self._as_result(GRADIENT, name, weight.grad, place)
            for field, tensor in _state_of(optimizer, weight).items():
                inputs += self._as_state(tensor, place, name, field)
            self._before_step[id(weight)] = inputs

    def stepped(self, optimizer: torch.optim.Optimizer, place: CallSite) -> None:
        log, self.wants_outputs = self._log, False
        names = self._program.names.learn_tensors(parameters_of(optimizer))
        for group in optimizer.param_groups:
            settings = _settings(optimizer, group)
            for weight in (x for x in group["params"] if id(x) in self._before_step):
                name, inputs, outputs = names[id(weight)], self._before_step[id(weight)], []
                for field, tensor in [(None, weight), *_state_of(optimizer, weight).items()]:
                    for own, part, shard in _parts(name, tensor):
                        # What an optimizer of the program's own has computed is behind it too.
                        memory, window = log.memory(part)
                        if (seen := memory.known.get(window)) and not (seen.pending or seen.name):
                            inputs.append(seen)
                        outputs.append(held := log.written(part, place))
                        held.name, held.field, held.shard = own, field, shard
                log.add(log.site(STEP, place), inputs, outputs, numbers=settings, name=name)
        self._before_step.clear()
        self._leave(place)

    def _leave(self, place: CallSite) -> None:
        for name, tensor in self._program.names.state().items():
            self._as_result(LEFT, name, tensor, place)

    def closing(self) -> None:
        self._leave(_THE_END)

    def ended(self, has_step: bool) -> None:
        if not self._is_described:
            self._is_described = True
            self._log.note("surroundings", surroundings())
        self._log.end(has_step)


_THE_END = CallSite()


def _parts(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor, Shard | None]]:
    """The plain tensors that this rank holds of one."""
    parts = [x for x in local_parts(tensor) if isinstance(x, torch.Tensor)]
    shard = _shard(tensor._spec) if hasattr(tensor, "placements") else None
    for at, part in enumerate(parts):
        yield f"{name}, part {at}" if at else name, part, shard


@functools.lru_cache(maxsize=1024)
def _shard(spec: Any) -> Shard | None:
    """That of a DTensor, if it is one block of the whole."""
    from torch.distributed import tensor as distributed
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(type(x) not in (distributed.Shard, distributed.Replicate) for x in spec.placements):
        return None
    offsets = compute_local_shape_and_global_offset(spec.shape, spec.mesh, spec.placements)[1]
    return Shard(tuple(offsets), tuple(spec.shape)) if spec.shape else None


def _state_of(optimizer: torch.optim.Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    state = optimizer.state.get(weight)
    items = state.items() if isinstance(state, Mapping) else ()
    return {str(key): x for key, x in sorted(items, key=lambda x: str(x[0])) if torch.is_tensor(x)}


def _settings(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Any]:
    found = {"the optimizer": type(optimizer).__name__}
    for key in sorted(optimizer.defaults.keys() - _IMPLEMENTATION):
        value: Any = group.get(key)
        found[key] = as_plain(value.tolist() if torch.is_tensor(value) else value)
    return found
