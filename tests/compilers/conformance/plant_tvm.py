import contextlib

import pytest
from compilers.conformance.models import out_of_sines
from compilers.tvm.modules import replacing, with_pass
from tvm import relax


@contextlib.contextmanager
def wrong_sine():
    """The importer translates the sine wrongly."""
    sine = relax.op.sin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(relax.op, "sin", lambda x: sine(x) * relax.const(1.01, "float32"))
        yield {}


@contextlib.contextmanager
def wrong_pass():
    yield with_pass(replacing(relax.op.abs, "relax.sin", "DropSines")), "DropSines"


@contextlib.contextmanager
def crashing_sine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(relax.op, "sin", out_of_sines)
        yield
