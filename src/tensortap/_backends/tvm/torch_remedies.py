"""Other ways to import one PyTorch operator, as code that makes `mod` out of `program`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch._decomp
from torch.fx import Node

_MOST_SUSPECTS = 3

_FRAME = """\
import torch{imports}
from tvm.relax.frontend.torch import from_exported_program

op = torch.ops.{op}
table = torch.export.default_decompositions()
{change}
program = program.run_decompositions(table)
mod = from_exported_program(program, run_ep_decomposition=False{converters})"""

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
table.pop(op, None)
def in_eager(node, importer):
    # The VM calls back into PyTorch, in this process, for this operator.
    sources, leaves = node.all_input_nodes, torch.utils._pytree.tree_leaves
    @tvm.register_global_func(f"eager.{node.name}", override=True)
    def run(*tensors):
        tensors = [torch.from_dlpack(x) for x in tensors]
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), dict(zip(sources, tensors)).get)
        for tensor, result in zip(tensors[len(sources):], leaves(op(*args, **kwargs))):
            tensor.copy_(result)
    operands, examples = [importer.env[x] for x in sources], leaves(node.meta["val"])
    types = [tvm.relax.TensorType(list(x.shape), str(x.dtype)[6:]) for x in examples]
    call = tvm.relax.call_dps_packed(f"eager.{node.name}", operands, types)
    return importer.block_builder.emit(call)"""


def texts(suspects: Sequence[Node]) -> Iterator[str]:
    """First those that leave a module which runs without PyTorch."""
    nodes = [node for node in suspects if _is_operator(node.target)][:_MOST_SUSPECTS]
    found = [_text(node, change) for node in nodes for change in _rewrites(node)]
    for node in nodes:
        converters = f", custom_convert_map={{{node.target.__name__!r}: in_eager}}"
        found.append(_text(node, _LEFT_TO_EAGER, "\nimport tvm", converters))
    return iter(dict.fromkeys(found))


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


def _text(node: Node, change: str, imports: str = "", converters: str = "") -> str:
    return _FRAME.format(op=node.target, change=change, imports=imports, converters=converters)


def _is_operator(target: object) -> bool:
    is_overload = isinstance(target, torch._ops.OpOverload)
    return is_overload and all(part.isidentifier() for part in str(target).split("."))
