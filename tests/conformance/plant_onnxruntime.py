import contextlib

import pytest
import torch
from onnxscript import opset18 as op


def wrong_sin(x):
    return op.Mul(op.Sin(x), op.CastLike(1.01, x))


@contextlib.contextmanager
def wrong_sine():
    """The exporter translates the sine wrongly."""
    export = torch.onnx.export

    def tamper(*args, **kwargs):
        table = {torch.ops.aten.sin.default: wrong_sin}
        return export(*args, custom_translation_table=table, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.onnx, "export", tamper)
        yield {}
