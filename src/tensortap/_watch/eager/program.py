"""The course of an eager program: its operators, calls, backward passes and optimizer steps."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from tensortap._core import errors
from tensortap._core.outline import Moment
from tensortap._models.pytorch import objects
from tensortap._models.pytorch.origins import CallSite
from tensortap._watch import returns
from tensortap._watch.alarm import NonFiniteError
from tensortap._watch.eager.follower import CallbackFailed, Follower
from tensortap._watch.eager.names import Names
from tensortap._watch.eager.operators import Dispatched, Operator, tensors_in
from tensortap._watch.eager.places import CallPlaces, is_inside, outermost_call
from tensortap._watch.watch import rank_and_ranks

if TYPE_CHECKING:
    from tensortap._watch.watch import Watch

# A stretch ends once this many outermost calls have had no backward pass. One without gradients
# counts for several, since a cell that is called in a loop must stay with its backward pass.
_MOST_CALLS, _INFERENCE_COUNTS = 256, 16
_SEEDS_BACKWARD = torch.autograd._make_grads.__code__
# With a mode on, the derivatives of these take another way, which rounds differently.
_SHY_OF_MODES = {"prod", "cumprod", "linalg_det", "linalg_slogdet"}


class EagerProgram:
    """The one that a watch covers, in all of its threads. It tells `followers` what happens."""

    def __init__(self, watch: Watch) -> None:
        self.watch, self.names = watch, Names()
        self.followers: list[Follower] = []
        self.cuts = 0  # the stretches of this iteration that are over
        self.places = CallPlaces(self.names, self._called)
        self.lock = threading.RLock()
        self.is_following, self._process = True, os.getpid()
        self._calls, self._root = 0, "the script"
        self._steps: list[FrameType] = []  # of the optimizers that are running, outermost first
        self._task, self._leaves = -1, dict[int, torch.Tensor]()
        self._shy: list[tuple[weakref.ref[torch.Tensor], Operator, CallSite]] = []

    @property
    def iteration(self) -> int:
        return self.watch.optimizer_steps

    @property
    def moment(self) -> Moment:
        return Moment(self.iteration, self.iteration, self._root, *rank_and_ranks())

    @property
    def is_on(self) -> bool:
        """A forked child, like a data loader's worker, must not write to its parent's recording."""
        is_live = self.is_following and self.watch.is_open and os.getpid() == self._process
        return is_live and not self.watch.is_own_code()

    def run(self, operator: Operator, args: Any, kwargs: Any) -> Any:
        """Call an operator, between the followers' looks at it."""
        node, noted = torch._C._current_autograd_node(), None
        with self.lock:
            try:
                self._unwatch_shy_nodes()
                arguments = dict(zip(operator.names, args, strict=False), **kwargs)
                call = Dispatched(operator, arguments, self.places.here(node))
                self._notice(call, node)
                noted = self._before(call)
            except Exception as error:
                self._give_up(error)
        result = operator.op(*args, **kwargs)
        if noted is not None:
            with self.lock:
                try:
                    call.returned(result)
                    self._after(call, noted)
                except Exception as error:
                    self._give_up(error)
        return result

    def _before(self, call: Dispatched) -> list[tuple[Dispatched, list[object]]]:
        if call.operator.is_view or call.operator.is_allocating:
            return []
        # In a closure or a subclass, the program's own code runs.
        is_optimizers = bool(self._steps) and is_inside(self._steps[-1], is_straight=True)
        return [(x, [f.before(x, is_optimizers) for f in self.followers]) for x in call.each()]

    def _after(self, call: Dispatched, noted: list[tuple[Dispatched, list[object]]]) -> None:
        for follower in () if noted else self.followers:
            follower.viewed(call)
        for at, (each, notes) in enumerate(noted):
            if each is not call:
                each.outputs = each.written or call.outputs[at : at + 1]
            for follower, note in zip(self.followers, notes, strict=True):
                follower.after(each, note)
        if call.operator.kind in _SHY_OF_MODES and call.outputs:
            self._shy += ((weakref.ref(x), call.operator, call.place) for x in call.outputs)

    def _give_up(self, error: Exception) -> None:
        """Whatever fails here, as for lack of memory, the program goes on."""
        if isinstance(error, NonFiniteError):
            raise error
        if isinstance(error, CallbackFailed) and error.__cause__:
            raise error.__cause__ from None
        self.is_following = False
        where = f"Eager code was followed only up to {self.moment}"
        self.watch.fail(f"{where}, where that failed with {errors.described(error)}")

    @contextlib.contextmanager
    def unseen(self) -> Iterator[None]:
        """For a look at tensors from outside an operator."""
        with self.lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            try:
                with torch.no_grad():
                    yield
            except Exception as error:
                self._give_up(error)

    def _notice(self, call: Dispatched, node: Any) -> None:
        if node is None:
            if call.operator.kind == "ones_like" and _is_seeding_backward():
                for follower in self.followers:
                    follower.differentiated(call.arguments["self"], call.place)
        elif (leaf := getattr(node, "variable", None)) is not None:
            if (task := torch._C._current_graph_task_id()) != self._task:
                self._task, self._calls = task, 0
                finish = functools.partial(self._accumulated, call.place)
                torch.autograd.Variable._execution_engine.queue_callback(finish)
            self._leaves[id(leaf)] = leaf

    def _accumulated(self, place: CallSite) -> None:
        leaves, self._leaves = list(self._leaves.values()), {}
        self.places.forget()
        with self.unseen():
            for follower in self.followers if self.is_on else ():
                follower.accumulated(leaves, place)

    def _called(self, module: torch.nn.Module, frame: FrameType) -> None:
        if self._calls >= _MOST_CALLS:
            self._end(has_step=False)
        self._calls += 1 if torch.is_grad_enabled() else _INFERENCE_COUNTS
        self._root = type(getattr(module, "_orig_mod", module)).__name__
        if self.names.learn_module(module):
            with self.unseen():
                for follower in self.followers:
                    follower.learned(self.names.state(), self.places.here())
        if any(follower.wants_outputs for follower in self.followers):
            self.await_outputs()

    def await_outputs(self) -> None:
        """Have the followers told what the outermost module returns, if one is being called."""
        frame = outermost_call()
        if frame and not returns.is_awaited(frame):
            path = self.names.path_of(frame.f_locals["self"])
            returns.pass_on(frame, functools.partial(self._returned, path))

    def _returned(self, path: str | None, result: object) -> None:
        with self.unseen():
            leaves = objects.named_leaves(result, f"{path or ''} output".lstrip())
            outputs = {name: x for name, x in leaves if isinstance(x, torch.Tensor)}
            for follower in self.followers if self.is_on else ():
                follower.returned(outputs, self.places.here())

    def stepping(self, optimizer: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> Any:
        """The arguments for an optimizer's step, with a closure that tells us of its end."""
        self._steps = [x for x in self._steps if is_inside(x)]  # unless it raised
        self._steps.append(frame)
        if len(self._steps) > 1:
            return None

        def tell() -> None:
            with self.unseen():
                for follower in self.followers:
                    follower.stepping(optimizer, self.places.here())

        def telling(closure: Callable[[], Any]) -> Callable[[], Any]:
            def run() -> Any:
                loss = closure()
                tell()
                return loss

            return run

        if kwargs.get("closure"):
            return args, {**kwargs, "closure": telling(kwargs["closure"])}
        if args[1:] and callable(args[1]):
            return (args[0], telling(args[1]), *args[2:]), kwargs
        return tell()

    def stepped(self, optimizer: Any, frame: FrameType) -> None:
        is_outermost = bool(self._steps) and self._steps[0] is frame
        self._steps = [x for x in self._steps if x is not frame and not is_outermost]
        if is_outermost:
            with self.unseen():
                for follower in self.followers:
                    follower.stepped(optimizer, self.places.here())
                self._end(has_step=True)

    def _end(self, has_step: bool) -> None:
        for follower in self.followers:
            follower.ended(has_step)
        self.watch.optimizer_steps += has_step
        self.cuts, self._calls = 0 if has_step else self.cuts + 1, 0

    def close(self) -> None:
        if self.is_following and self.watch.is_open and os.getpid() == self._process:
            self.is_following = False
            with self.unseen():
                for follower in self.followers:
                    follower.closing()
                self._end(has_step=False)

    def _unwatch_shy_nodes(self) -> None:
        """Their nodes exist only by the next operator. Each then counts as one operator."""
        while self._shy:
            output, operator, place = self._shy.pop()
            if node := getattr(output(), "grad_fn", None):
                _without_mode(self, node, operator, place)


def _without_mode(program: EagerProgram, node: Any, forward: Operator, place: CallSite) -> None:
    modes: list[object] = []
    operator = Operator(None, f"{forward.kind}_backward", ("gradients",))

    def before(_: object) -> None:
        while torch._C._len_torch_dispatch_stack():
            modes.append(torch._C._pop_torch_dispatch_stack(None))

    def after(results: object, gradients: object) -> None:
        with program.unseen():
            backward = CallSite(place.lines, place.module, "backward")
            call = Dispatched(operator, {"gradients": tensors_in(gradients)}, backward)
            call.returned(results)
            for follower in program.followers if program.is_on else ():
                follower.after(call, follower.before(call, False))
        while modes:
            torch._C._push_on_torch_dispatch_stack(modes.pop())

    node.register_prehook(before)
    node.register_hook(after)


def _is_seeding_backward() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _SEEDS_BACKWARD:
        frame = frame.f_back
    return frame is not None
