"""What ONNX Runtime drew in an exported model, as draws that eager PyTorch can take over."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tensortap._core import arrays, lines
from tensortap._core.arrays import Array
from tensortap._models.onnx.draws import Draws
from tensortap._models.pytorch.draws import Draw, RandomCall

_IN_TORCH = {"Dropout": "dropout", "RandomNormal": "randn", "RandomUniform": "rand"}


@dataclass(eq=False)
class _Exported(Draw):
    kind: str  # as in `_IN_TORCH`
    numbers: Array

    def serve(self, call: RandomCall) -> bool:
        is_dropout = call.dropout_rate is not None
        if self.kind != ("dropout" if is_dropout else call.kind.removesuffix("_like")):
            return False
        numbers = arrays.like(self.numbers, call.outputs[0]).view(call.outputs[0].shape)
        (call.drop if is_dropout else call.adopt)(numbers)
        return True


def for_eager(draws: Draws) -> Iterator[Draw]:
    for op in draws.operations:
        kind, numbers = _IN_TORCH.get(op.kind.removesuffix("Like")), draws.drawn_by(op)
        if kind and numbers is not None:
            own = frozenset(line for line in op.lines if not lines.is_plumbing(line.file))
            yield _Exported(own, numbers.size, kind, numbers)
