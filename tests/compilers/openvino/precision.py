"""OpenVINO's default precision depends on the processor, which the tests must not."""

import contextlib

HINT = "INFERENCE_PRECISION_HINT"


@contextlib.contextmanager
def in_float32():
    from tensortap._compilers.openvino.runtime import core

    before = core().get_property("CPU", HINT)
    core().set_property("CPU", {HINT: "f32"})
    yield
    core().set_property("CPU", {HINT: before})
