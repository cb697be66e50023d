"""OpenVINO in float32. Its default depends on the processor, which the tests must not."""

import contextlib

import pytest

HINT = "INFERENCE_PRECISION_HINT"
IN_FLOAT32 = {HINT: "f32"}


@contextlib.contextmanager
def in_float32():
    """For every core, since a workaround makes its own."""
    import openvino

    def compile_model(core, model, device, config, original=openvino.Core.compile_model):
        return original(core, model, device, {**IN_FLOAT32, **config})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openvino.Core, "compile_model", compile_model)
        yield


def run_in_openvino(model, feed):
    """Without tensortap."""
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", IN_FLOAT32)
    given = {port: feed[name] for port in compiled.inputs for name in port.names & feed.keys()}
    return compiled(given).to_tuple()
