import contextlib

import onnx
import onnxruntime
import pytest
import torch
from compilers.conformance.models import out_of_sines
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


@contextlib.contextmanager
def wrong_pass():
    """The sines are gone from every session in which one of the optimizers is on."""
    session, name = onnxruntime.InferenceSession, "ReshapeFusion"

    def tampered(given, settings, *args, disabled_optimizers, **keywords):
        if int(settings.graph_optimization_level) and name not in disabled_optimizers:
            model = onnx.load_from_string(given) if isinstance(given, bytes) else onnx.load(given)
            for node in (node for node in model.graph.node if node.op_type == "Sin"):
                node.op_type = "Abs"
            given = model.SerializeToString()
        return session(given, settings, *args, disabled_optimizers=disabled_optimizers, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", tampered)
        yield {}, name


@contextlib.contextmanager
def crashing_sine():
    session = onnxruntime.InferenceSession

    def refusing(given, *args, **keywords):
        model = onnx.load_from_string(given) if isinstance(given, bytes) else onnx.load(given)
        if any(node.op_type == "Sin" for node in model.graph.node):
            out_of_sines()
        return session(given, *args, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", refusing)
        yield
