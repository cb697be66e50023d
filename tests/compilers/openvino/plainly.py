"""OpenVINO in float32. Its default depends on the processor, which the tests must not."""

import contextlib

HINT = "INFERENCE_PRECISION_HINT"
IN_FLOAT32 = {HINT: "f32"}


@contextlib.contextmanager
def in_float32():
    from tensortap._compilers.openvino.runtime import core

    before = core().get_property("CPU", HINT)
    core().set_property("CPU", IN_FLOAT32)
    yield
    core().set_property("CPU", {HINT: before})


def run_in_openvino(model, feed):
    """Without tensortap."""
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", IN_FLOAT32)
    given = {port: feed[name] for port in compiled.inputs for name in port.names & feed.keys()}
    return compiled(given).to_tuple()
