import contextlib

import numpy as np
import pytest
from compilers.conformance.models import out_of_sines
from compilers.toy import toy_numpy


@contextlib.contextmanager
def wrong_sine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(toy_numpy.OPERATORS, "Sin", lambda x: np.sin(x) * 1.01)
        yield {}


@contextlib.contextmanager
def wrong_pass():
    def drop_sines(kernels, outputs):
        kernels.update((x, k._replace(operator="Abs")) for x, k in kernels.items() if k[0] == "Sin")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy_numpy, "PASSES", {"drop_sines": drop_sines, **toy_numpy.PASSES})
        yield {}, "drop_sines"


@contextlib.contextmanager
def crashing_sine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(toy_numpy.OPERATORS, "Sin", out_of_sines)
        yield
