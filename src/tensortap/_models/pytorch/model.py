"""A PyTorch model with its example inputs, run without leaving a trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import operator
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch._dynamo import eval_frame
from torch.utils import _pytree as pytree

from tensortap._core import arrays
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import execute
from tensortap._core.subject import Call
from tensortap._models.pytorch import control_flow, files, gradients, objects, origins
from tensortap._models.pytorch.draws import Drawn, Draws
from tensortap._models.pytorch.failures import copying, explained
from tensortap._models.pytorch.object_snapshot import ObjectSnapshot
from tensortap._models.pytorch.precise import model_in_float64
from tensortap._models.pytorch.reference import Around, EagerReference, sharing_draws
from tensortap._models.pytorch.run import Run, collect, named_outputs
from tensortap._models.pytorch.state import Copier, Snapshot
from tensortap._models.pytorch.survey import Survey, Surveyed
from tensortap._models.pytorch.writes import Writes
from tensortap._torch import compat

# The random state, the stance and all tracing belong to the process, so their users take turns.
one_at_a_time = threading.RLock()

_NO_BACKWARD = (
    "No output depends on a tensor that requires gradients, so there is no backward pass to "
    "check. Leave out backward, or call requires_grad_() on an input."
)


class _EagerInThisThread:
    """A stance. `set_stance` would take the compiled code away from all other threads too."""

    def __init__(self, others: Any) -> None:
        self._others = others
        self._own = eval_frame.DynamoStance("force_eager")
        self._thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own if threading.get_ident() == self._thread else self._others, name)


class TorchModel:
    """A module or a function in eager form, never a compiled one, with its example inputs.

    `with_facts` adds to each run's results those that are not arrays, which an export has not.
    `origin` says where the call is from. Only an example must have the gradients it is asked for.
    """

    def __init__(
        self,
        model: Any,
        call: Call,
        backward: bool = False,
        with_facts: bool = False,
        origin: Literal["example", "fragment", "script"] = "example",
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = files.load_exported(Path(model))
        self.exported = model if isinstance(model, torch.export.ExportedProgram) else None
        self.function: Any = self.exported.module() if self.exported else uncompiled(model)
        self.backward = backward
        # Python that defines `use(function, *inputs)`, which then makes each run.
        self.use: str | None = None
        self._origin = origin
        self._with_facts = with_facts
        self._elsewhere: list[objects.Child] = []  # state that only a run brings to light
        self.constant: dict[int, torch.Tensor] = {}  # by id, the weights that no run changes
        self._objects: ObjectSnapshot | None = None
        self._writes: Writes | None = None  # from the survey on
        self._spent: set[int] = set()  # the outputs that the model itself has differentiated
        _refuse_lazy_modules(self.function)
        # Each run makes its own copies, and a script's batch may be a slice of all its data.
        self.call = _detached(call) if origin == "script" else self.copied(self.fitted(call))
        needs_leaves = backward and origin != "script"
        if needs_leaves and not any(x.requires_grad for x in self.tensors()):
            gradients.require_for_inputs(self.call)

    def fitted(self, call: Call) -> Call:
        """A call as this model takes it."""
        _check_nesting(call)
        if self.exported is not None:
            call = _as_exported(call, self.exported, self.function)
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
        except (TypeError, ValueError):  # a builtin
            return call
        try:
            signature.bind(*call.args, **call.kwargs)
        except TypeError as error:
            if getattr(self.function, "_forward_pre_hooks", None):  # they may reshape the call
                return call
            takes = ", ".join(signature.parameters) or "nothing"
            raise Error(f"The inputs do not fit the model: {error}. It takes: {takes}.") from error
        return call

    @copying()
    def copied(self, call: Call) -> Call:
        """A call with its own tensors, which share memory and layout as the originals do."""
        leaf = Copier().leaf

        @functools.cache
        def duplicate(tensor: torch.Tensor) -> torch.Tensor:
            if isinstance(tensor, torch.nn.Parameter):
                return tensor
            with torch.enable_grad():
                return leaf(tensor) if tensor.is_leaf else gradients.WithHistory.apply(leaf(tensor))

        return Call(*pytree.tree_map_only(torch.Tensor, duplicate, (call.args, dict(call.kwargs))))

    def invoke(self, function: Callable[..., Any], call: Call | None) -> Any:
        """Call `function`, which stands in for the model, with real effects."""
        call = self.copied(self.call) if call is None else self.fitted(call)
        with torch.set_grad_enabled(self.backward):
            return function(*call.args, **call.kwargs)

    @copying()
    def save(self, call: Call, with_weights: bool, undo: contextlib.ExitStack) -> None:
        """Have `undo` put back what a real run on the caller's own arguments may change."""
        roots = [*self._inputs(call), *self._elsewhere, *[("", self.function)] * with_weights]
        undo.callback(Snapshot([ObjectSnapshot(roots)], (), self._writes).restore)
        if self._writes and self._writes.before:  # it has seen only copies of these containers
            nodes: list[Any] = []
            pytree.tree_leaves((call.args, call.kwargs), is_leaf=nodes.append)
            containers = [("", x) for x in nodes if not pytree.tree_is_leaf(x)]
            undo.callback(ObjectSnapshot(containers, containers).restore)

    def object_snapshot(
        self, names: Container[str] | None, others: Sequence[objects.Child]
    ) -> ObjectSnapshot:
        """The Python objects of the model and of its example, as they are now."""
        roots = [*self._inputs(self.call), ("", self.function), *others]
        return ObjectSnapshot(roots, list(objects.reachable(roots, names)))

    @contextlib.contextmanager
    def preserving(self, call: Call | None) -> Iterator[Call]:
        """Give a copy of the call, and afterwards undo whatever a run on it changed."""
        with self._snapshot(call) as (scratch, _):
            yield scratch

    @contextlib.contextmanager
    def _snapshot(self, call: Call | None) -> Iterator[tuple[Call, Snapshot]]:
        with one_at_a_time:
            scratch = self.copied(self.call if call is None else self.fitted(call))
            if self._objects is None or not self._objects.intact():
                self._objects = ObjectSnapshot([("", self.function), *self._elsewhere])
            parts = [ObjectSnapshot(self._inputs(scratch)), self._objects]
            with copying():
                snapshot = Snapshot(parts, self.constant, self._writes)
            try:
                yield scratch, snapshot
                # Weights that a whole run left alone need not be copied again.
                if not self.constant:
                    self.constant = {id(p): p for p in snapshot.unchanged_parameters()}
            finally:
                snapshot.restore()

    def results(
        self, function: Callable[..., Any], doing: str, around: Sequence[Around] = ()
    ) -> Run:
        """The results of `function` in the model's place, run inside `around`, outermost first.

        `doing` words a failure, as in "fails at run time".
        """
        if self.use:
            function = functools.partial(execute(self.use, torch=torch)["use"], function)
        with self._snapshot(None) as (call, snapshot), explained(doing):
            record, leaves = Draws(), gradients.leaves_among(snapshot.tensors)
            with contextlib.ExitStack() as stack:
                # Autocast would hand one run the weights that it cast in another.
                torch.clear_autocast_cache()
                stack.callback(torch.clear_autocast_cache)
                end_forward = stack.enter_context(record.recorded())
                stack.enter_context(origins.model_called_from(sys._getframe()))
                stack.enter_context(gradients.without_hooks(leaves.values()))
                run: Callable[..., Any] = operator.call
                for context in (*around, torch.set_grad_enabled(self.backward)):
                    if isinstance(context, Survey) and self._writes:
                        context.leave_alone(snapshot.tensors.values())
                        stack.callback(self._note_draws, context)
                        run = self._writes.following
                    stack.enter_context(context)
                returned = run(function, *call.args, **call.kwargs)
                end_forward()
                for survey in (x for x in around if isinstance(x, Survey) and x.freed):
                    self._spent |= gradients.leading_to(survey.freed, named_outputs(returned))
                found = run(self._gradients, returned, leaves, doing) if self.backward else {}
            return collect(returned, found, snapshot, record, self._with_facts)

    def _note_draws(self, survey: Survey) -> None:
        assert self._writes is not None
        self._writes.draws |= survey.may_draw

    def _gradients(
        self, returned: Any, leaves: Mapping[str, torch.Tensor], doing: str
    ) -> dict[str, Any]:
        roots = gradients.differentiable_among(named_outputs(returned))
        if not roots and self._origin == "example":
            raise Error(_NO_BACKWARD)
        roots = {at: root for at, root in roots.items() if at not in self._spent}
        if not (roots and (leaves or self._origin == "example")):
            return {}
        run = gradients.beside_a_script if self._origin == "script" else gradients.of
        try:
            with explained(doing):
                return run(roots, leaves)
        except Crash as crash:
            crash.phase = "backward"
            raise

    def reference(self, precise: bool = False, around: Sequence[Around] = ()) -> Run:
        """The results of eager PyTorch."""
        self.surveyed  # noqa: B018 (it finds all the state that a run must put back)
        return self.in_eager(self.function, precise, around)

    def in_eager(
        self, function: Callable[..., Any], precise: bool = False, around: Sequence[Around] = ()
    ) -> Run:
        doing = "does not run in float64" if precise else "fails in eager PyTorch"
        modes = [control_flow.as_plain_python(), *around, *[model_in_float64()] * precise]
        with compiled_functions_in_eager():
            return self.results(function, doing, modes)

    def reference_for(self, record: Draws, own: Drawn) -> EagerReference:
        """What to hold a run to that drew `record`. `own` is a result of `reference`."""
        return dataclasses.replace(
            sharing_draws(self.reference, record, own),
            unwritten=self.surveyed.unwritten,
            coarsest=self.surveyed.coarsest,
            reduced=self.surveyed.reduced,
            warnings=list(self.surveyed.warnings),
        )

    @functools.cached_property
    def surveyed(self) -> Surveyed:
        def run(survey: Survey) -> Run:
            try:
                return self.in_eager(self.function, around=[survey])
            finally:
                self._elsewhere += survey.written
                self._objects = None if survey.written else self._objects

        self._writes = Writes()
        return Surveyed.by(run)

    def _inputs(self, call: Call) -> list[objects.Child]:
        return [
            *zip(input_names(self.function, call), call.args, strict=True),
            *call.kwargs.items(),
        ]

    def tensors(self) -> Iterator[torch.Tensor]:
        """Those that the model and its example can reach."""
        found = objects.reachable([*self._inputs(self.call), ("", self.function)])
        return (value for _, value in found if isinstance(value, torch.Tensor))


def input_names(function: Any, call: Call) -> list[str]:
    """A name for each positional argument."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except (TypeError, ValueError):
        signature = inspect.Signature()
    named = [p.name for p in signature.parameters.values() if p.kind < p.VAR_POSITIONAL]
    return [named[i] if i < len(named) else f"inputs[{i}]" for i in range(len(call.args))]


@contextlib.contextmanager
def compiled_functions_in_eager() -> Iterator[None]:
    with one_at_a_time, compat.patched(eval_frame, "_stance", _EagerInThisThread):
        yield


def uncompiled(model: Any) -> Any:
    while True:
        if inspect.isfunction(model) and getattr(model, "_torchdynamo_disable", False):
            return model
        children = getattr(model, "__dict__", {}).get("_modules")
        inner = children.get("_orig_mod") if isinstance(children, dict) else None
        if inner is None and getattr(model, "_torchdynamo_wrapper_id", None) == id(model):
            inner = model._torchdynamo_orig_callable
        if inner is None:
            return model
        model = inner


def _detached(call: Call) -> Call:
    """A call whose tensors keep no graph alive, and still need gradients as they did."""

    @functools.cache
    def detached(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_leaf:
            return tensor
        with torch.enable_grad():
            return gradients.WithHistory.apply(tensor.detach().requires_grad_())

    return Call(*pytree.tree_map_only(torch.Tensor, detached, (call.args, dict(call.kwargs))))


def _refuse_lazy_modules(model: Any) -> None:
    parameters = model.parameters() if isinstance(model, torch.nn.Module) else ()
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        raise Error("The model has lazy modules without weights yet. Call it once first.")


def _check_nesting(call: Call) -> None:
    level: list[Any] = [call.args, dict(call.kwargs)]
    for _ in range(objects.MOST_NESTING):
        nested = (item.values() if isinstance(item, dict) else item for item in level)
        containers = (x for items in nested for x in items if isinstance(x, list | tuple | dict))
        level = list({id(container): container for container in containers}.values())
        if not level:
            return
    raise Error(f"The inputs are nested more than {objects.MOST_NESTING} deep. Flatten them.")


def _as_exported(call: Call, program: Any, module: Any) -> Call:
    """An exported program wants tensors, passed in just the way that it was exported with."""
    template = torch.empty(0, device=files.device_of(program))
    args, kwargs = pytree.tree_map_only(
        np.ndarray, lambda x: arrays.like(x, template), (call.args, dict(call.kwargs))
    )
    spec = program.call_spec.in_spec
    exported_args, exported_kwargs = spec.unflatten([None] * spec.num_leaves)
    names = list(inspect.signature(module.forward).parameters)
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(given) != len(args) + len(kwargs) or given.keys() != set(names):
        return Call(args, kwargs)
    positional = tuple(given[name] for name in names[: len(exported_args)])
    return Call(positional, {name: given[name] for name in exported_kwargs})
