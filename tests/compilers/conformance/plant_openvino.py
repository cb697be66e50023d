import contextlib

import numpy as np
import openvino
import pytest
from compilers.conformance.models import out_of_sines
from compilers.openvino.plainly import IN_FLOAT32
from openvino import opset13


@contextlib.contextmanager
def before_compiling(tamper):
    """`tamper` gets a copy of each model."""
    compile_model = openvino.Core.compile_model

    def tampered(core, model, *args):
        tamper(model := model.clone())
        return compile_model(core, model, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openvino.Core, "compile_model", tampered)
        yield {"config": IN_FLOAT32}


def of_type(model, name):
    return [op for op in model.get_ordered_ops() if op.get_type_name() == name]


def follow_with(port, make):
    """Put `make(port)` between a value and its readers, under its names."""
    readers, names = port.get_target_inputs(), port.get_names()
    new = make(port).output(0)
    port.set_names(set())
    new.set_names(names)
    new.get_node().set_friendly_name(port.get_node().get_friendly_name())
    for reader in readers:
        reader.replace_source_output(new)


def wrong_sine():
    def tamper(model):
        for op in of_type(model, "Sin"):
            follow_with(op.output(0), lambda x: opset13.multiply(x, np.float32(1.01)))

    return before_compiling(tamper)


def crashing_sine():
    return before_compiling(lambda model: of_type(model, "Sin") and out_of_sines())
