"""An exported program's operations, inputs and outputs, with NumPy arrays for its tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensortap._core import arrays
from tensortap._core.arrays import Array
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.graph import Operation, Source
from tensortap._core.records import Value
from tensortap._core.replay import Replay, replay
from tensortap._core.subject import Call
from tensortap._models.exported.export import export
from tensortap._models.pytorch import objects
from tensortap._models.pytorch.evaluation import example_of
from tensortap._models.pytorch.model import TorchModel, input_names
from tensortap._models.pytorch.run import named_outputs
from tensortap._models.pytorch.translation import Translation


class Exported:
    """An `ExportedProgram` of `model`, as operations. Values go by the names of its FX nodes.

    The operations of `source` read the `weights` and the `inputs` of a call. `captured` is the
    program that it was made from, where that is at hand.
    """

    def __init__(self, model: TorchModel, program: Any, captured: Any = None) -> None:
        self.model = model
        self.program = program
        self._captured = captured
        translation = Translation(program.graph)
        self._devices = dict(_devices(translation))
        self.nodes: dict[Operation, torch.fx.Node] = {
            self._on_arrays(op, node): node for op, node in translation.nodes.items()
        }
        self.source = Source(self.nodes)
        specs = program.graph_signature.input_specs
        state = {**program.state_dict, **program.constants}
        self.weights: dict[str, Value] = {
            spec.arg.name: as_array(state[spec.target]) for spec in specs if spec.target in state
        }
        self.attributes = {x.arg.name for x in specs if x.kind is InputKind.CONSTANT_TENSOR}
        self._arguments = [spec.arg for spec in specs if spec.kind is InputKind.USER_INPUT]
        outputs = list(zip(program.graph_signature.output_specs, translation.outputs, strict=True))
        self._returned = [(s.arg, name) for s, name in outputs if s.kind is OutputKind.USER_OUTPUT]
        # What the model returns, flattened. None stands for a constant, such as a plain number.
        self.output_names: list[str | None] = [name for _, name in self._returned]
        # The buffers and inputs that the model writes to, each with the name of its new value.
        placeholders = {spec.target or spec.arg.name: spec.arg.name for spec in specs}
        self.mutations: dict[str, str] = {
            placeholders[spec.target]: name
            for spec, name in outputs
            if spec.kind.name.endswith("_MUTATION") and name
        }
        for bases in translation.written.values():  # before it is made functional
            self.mutations.update(
                (x.name, new) for x, new in bases.items() if x.op == "placeholder"
            )
        self._paths = {spec.arg.name: spec.target for spec in specs if spec.target}

    @property
    def used_outside(self) -> list[str]:
        """The values that it returns or leaves behind."""
        return [*filter(None, self.output_names), *self.mutations.values()]

    def as_tensor(self, name: str, value: Value) -> Any:
        """One of its values as PyTorch has it, on the device that it was traced on."""
        if not isinstance(value, np.ndarray | np.generic):
            return value
        array: Array = np.asarray(value)
        template = torch.empty(0, device=self._devices.get(name, "cpu"))
        if array.flags.writeable and array.flags.c_contiguous and array.dtype.isbuiltin == 1:
            return torch.from_numpy(array).to(template.device)  # spares a copy of each weight
        return arrays.like(array, template)

    def _on_arrays(self, op: Operation, node: torch.fx.Node) -> Operation:
        def evaluate(inputs: Sequence[Value], precise: bool) -> Sequence[Value]:
            tensors = list(map(self.as_tensor, op.inputs, inputs))
            return [as_array(x) for x in op.evaluate(tensors, precise)]

        # The items of a tuple are shown under the names of the nodes that take them out.
        is_tuple = node.name not in op.outputs
        return dataclasses.replace(op, evaluate=evaluate, internal=op.internal or is_tuple)

    def inputs(self, call: Call | None = None) -> dict[str, Value]:
        """The arguments of a call, by default the example, flattened and without the constants."""
        return {name: as_array(leaf) for name, leaf in self.tensors(call).items()}

    def tensors(self, call: Call | None = None) -> dict[str, Any]:
        """Like `inputs`, but as they were given."""
        leaves = self._flattened(call)
        if leaves is None:
            raise Error(
                "The inputs do not match those that the model was exported with. Pass the same "
                "arguments, nested alike, and the same values for those that are not tensors."
            )
        return leaves

    def accepts(self, call: Call) -> bool:
        """Whether this program is good for a call, or the model must be exported again."""
        leaves = self._flattened(call)
        examples = self.examples
        if leaves is None or not all(_fits(x, examples[name]) for name, x in leaves.items()):
            return False
        sizes = [
            (size.node.expr, given)
            for name, leaf in leaves.items()
            if arrays.is_array(leaf)
            for size, given in zip(examples[name].shape, leaf.shape, strict=True)
            if isinstance(size, torch.SymInt)
        ]
        bound = {size: given for size, given in sizes if size.is_Symbol}
        ranges = self.program.range_constraints
        # The exporter reasons as if sizes were at least 2, and promises smaller ones too.
        return all(
            size.subs(bound) == given and (size not in ranges or max(given, 2) in ranges[size])
            for size, given in sizes
        )

    @property
    def examples(self) -> dict[str, Any]:
        """The fake value of each input, whose sizes may be symbols."""
        return {n.name: n.meta.get("val") for n in self.program.graph.find_nodes(op="placeholder")}

    def turn_to(self, model: TorchModel) -> None:
        """Make another call, which it accepts, the example."""
        self.model = model
        vars(self).pop("replayed", None)
        if (captured := vars(self).get("captured", self)) is not self:
            captured.turn_to(model)

    def _flattened(self, call: Call | None) -> dict[str, Any] | None:
        call = self.model.call if call is None else self.model.fitted(call)
        structure = self.program.call_spec.in_spec
        order = structure.unflatten([None] * structure.num_leaves)[1]
        kwargs = {name: call.kwargs[name] for name in order if name in call.kwargs}
        leaves, given = pytree.tree_flatten((call.args, {**kwargs, **call.kwargs}))
        if given != structure:
            return None
        found = {}
        for argument, leaf in zip(self._arguments, leaves, strict=True):
            if not isinstance(argument, ConstantArgument):
                found[argument.name] = leaf
            elif arrays.is_array(leaf) or leaf != argument.value:
                return None
        return found

    def outputs(self, values: Mapping[str, Value]) -> Any:
        """What the model returns, in its own structure, given the values of `output_names`."""
        leaves = [values[name] if name else argument.value for argument, name in self._returned]
        return self.program.call_spec.out_spec.unflatten(leaves)

    def results(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """The results of the example call, named as `TorchModel` names them.

        `values` has the outputs, and those new values of `mutations` that the compiler gives back.
        """
        results = named_outputs(self.outputs(values))
        before = {**self.weights, **self.inputs()}
        for old, new in self.mutations.items():
            if new in values and not arrays.same_bits(values[new], before[old]):
                results[self.result_name(old)] = values[new]
        return results

    def values_in(self, results: Mapping[str, Value]) -> dict[str, Value]:
        """The reverse of `results`, for the outputs and for the inputs that it writes to."""
        marked = self.outputs({name: np.asarray(name) for name in self.output_names if name})
        names = {path: str(name) for path, name in named_outputs(marked).items()}
        inputs = self.tensors()
        names |= {
            self.result_name(old): new for old, new in self.mutations.items() if old in inputs
        }
        known = (path for path in names if path in results and names[path] in self.source.producers)
        return {names[path]: as_array(results[path]) for path in known}

    def writers_of_state(self) -> tuple[Operation, ...]:
        written = (new for old, new in self.mutations.items() if old in self.weights)
        return tuple(dict.fromkeys(self.source.producers[name] for name in written))

    def result_name(self, name: str) -> str:
        """What the results call an input or a buffer of the program."""
        if name in self._paths:
            return str(self._paths[name])
        call, tensor = self.model.call, (self._flattened(None) or {})[name]
        roots = [
            *zip(input_names(self.model.function, call), call.args, strict=True),
            *call.kwargs.items(),
        ]
        return next(path for path, value in objects.reachable(roots) if value is tensor)

    @functools.cached_property
    def captured(self) -> Exported:
        """The program as `torch.export` first captures it, before an operator is taken apart."""
        program = self._captured or export(self.model)
        return self if program is self.program else Exported(self.model, program, program)

    def origins(self, operations: Iterable[Operation]) -> list[Operation]:
        """The captured operations from the same lines, last first."""
        places = {op.lines for op in operations}
        return [op for op in reversed(self.captured.source.operations) if op.lines in places]

    def nodes_of(self, operations: Iterable[Operation]) -> list[torch.fx.Node]:
        """The nodes of those operations that belong to this program or to the captured one."""
        nodes = {**self.nodes, **self.captured.nodes}
        return [nodes[op] for op in operations if op in nodes]

    @functools.cached_property
    def replayed(self) -> Replay:
        """Every value of the program in eager PyTorch, on the example call. It is large."""
        return replay(self.source.operations, {**self.weights, **self.inputs()}, {})


def captured_or_none(model: TorchModel, dynamic_shapes: Any = None) -> Exported | None:
    """The program as `torch.export` captures it, unless that crashes."""
    try:
        program = export(model, dynamic_shapes)
    except Crash:
        return None
    return Exported(model, program, program)


def as_array(value: Any) -> Value:
    return arrays.to_numpy(value) if arrays.is_tensor(value) else value


def _devices(translation: Translation) -> Iterator[tuple[str, torch.device]]:
    names: dict[torch.fx.Node, tuple[str, ...]]
    names = {node: (name,) for node, name in translation.name_of_input.items()}
    for node, own in (names | {x: op.outputs for x, op in translation.operations.items()}).items():
        examples = [example_of(base) for base in translation.written.get(node, ())]
        pairs = zip(own, [*examples, *pytree.tree_leaves(example_of(node))], strict=False)
        yield from ((name, x.device) for name, x in pairs if isinstance(x, torch.Tensor))


def _fits(value: Any, example: Any) -> bool:
    if not isinstance(example, torch.Tensor):
        return not arrays.is_array(value)
    return (
        arrays.is_array(value)
        and arrays.dtype_name(value) == arrays.dtype_name(example)
        and len(value.shape) == example.ndim
        and all(
            not isinstance(size, int) or size == given
            for size, given in zip(example.shape, value.shape, strict=True)
        )
    )
