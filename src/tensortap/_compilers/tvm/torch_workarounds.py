"""Other ways to import some PyTorch operators, as code that makes `mod` out of `program`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch._decomp
from torch.fx import Node

_FRAME = """\
import torch{imports}
from tvm.relax.frontend.torch import from_exported_program

table = torch.export.default_decompositions()
{change}
program = program.run_decompositions(table)
mod = from_exported_program(program, run_ep_decomposition=False{converters})"""

# PyTorch promotes the operands of any operator to one dtype, and no Relax operator does.
_PROMOTED = """\
def promoted(*args, **kwargs):
    # Cast the operands to the dtype of the result, which the importer does not do.
    if [x.dtype for x in args if torch.is_tensor(x)] != [{given}]:
        return NotImplemented
    return op(*[x.to({result}) if torch.is_tensor(x) else x for x in args], **kwargs)
table[op] = promoted"""

_DECOMPOSED = "table[op] = torch._decomp.decomposition_table[op]"
_KEPT_WHOLE = "del table[op]"

_LEFT_TO_EAGER = """\
def in_eager(node, importer):
    # The VM calls back into PyTorch, in this process, for this operator.
    sources, leaves = node.all_input_nodes, torch.utils._pytree.tree_leaves
    @tvm.register_global_func(f"eager.{{node.name}}", override=True)
    def run(*tensors):
        tensors = [torch.from_dlpack(x) for x in tensors]
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), dict(zip(sources, tensors)).get)
        for tensor, result in zip(tensors[len(sources):], leaves(node.target(*args, **kwargs))):
            tensor.copy_(result)
    operands, examples = [importer.env[x] for x in sources], leaves(node.meta["val"])
    shapes = [zip(x.meta["val"].shape, importer.shape_of(importer.env[x])) for x in sources]
    sizes = {{str(ours): theirs for shape in shapes for ours, theirs in shape}}  # for open ones
    shapes = [[sizes.get(str(size), size) for size in x.shape] for x in examples]
    types = [tvm.relax.TensorType(s, str(x.dtype)[6:]) for s, x in zip(shapes, examples)]
    call = tvm.relax.call_dps_packed(f"eager.{{node.name}}", operands, types)
    return importer.block_builder.emit(call)
converters = {{}}
for op in [{operators}]:
    table.pop(op, None)
    converters[op.__name__] = in_eager"""


def texts(faulty: Sequence[Node]) -> Iterator[str]:
    """First those that leave a module which runs without PyTorch."""
    nodes = {f"torch.ops.{node.target}": node for node in faulty if _is_operator(node.target)}
    if len(nodes) == 1:
        ((operator, node),) = nodes.items()
        yield from (_text(f"op = {operator}\n{change}") for change in _rewrites(node))
    if nodes:
        change = _LEFT_TO_EAGER.format(operators=", ".join(nodes))
        yield _text(change, "\nimport tvm", ", custom_convert_map=converters")


def _rewrites(node: Node) -> Iterator[str]:
    examples = (arg.meta.get("val") for arg in node.args if isinstance(arg, Node))
    given = [example.dtype for example in examples if torch.is_tensor(example)]
    result = getattr(node.meta.get("val"), "dtype", None)
    if result not in (None, torch.bool) and any(dtype != result for dtype in given):
        yield _PROMOTED.format(given=", ".join(map(str, given)), result=result)
    if node.target in torch.export.default_decompositions():
        yield _KEPT_WHOLE
    elif node.target in torch._decomp.decomposition_table:
        yield _DECOMPOSED


def _text(change: str, imports: str = "", converters: str = "") -> str:
    return _FRAME.format(change=change, imports=imports, converters=converters)


def _is_operator(target: object) -> bool:
    is_overload = isinstance(target, torch._ops.OpOverload)
    return is_overload and all(part.isidentifier() for part in str(target).split("."))
