"""Judging values where they are. Without a GPU, the CPU is taken for one."""

import ast
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from compilers.dynamo.judging import assert_cleared
from gpu.device import DEVICE
from gpu.support import normal
from torch.utils._python_dispatch import TorchDispatchMode

import tensortap as tt
from tensortap._core import arrays
from tensortap._models.pytorch.state import SavedTensor
from tensortap._numerics import results
from tensortap._numerics.allowance import deviation
from tensortap._numerics.difference import difference
from tensortap._numerics.picture import picture
from tensortap._observe.statistics import statistics
from tensortap._torch import device_arrays, tensors

SHAPE = (264, 512)  # so that a twelfth, as in a band of a picture, stays on the device too
CHANGES = {
    "none": lambda x: x,
    "rounding": lambda x: x * (1 + 2e-7),
    "bias": lambda x: x * 1.1,
    "one element": lambda x: x.index_put((torch.tensor(5), torch.tensor(7)), x[5, 7] + 3),
    "NaN": lambda x: x.where(x < 3, torch.nan),
    "flushed": lambda x: x.where(x.abs() > 1e-3, 0),
}
FORMS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "masked": lambda x: x.where(x > -1, -torch.inf),
    "two scales": lambda x: x * torch.tensor([1e-4, 1e3]).to(x).repeat(SHAPE[1] // 2),
}


@pytest.fixture(autouse=True)
def fetched(monkeypatch):
    """The sizes of the tensors that come to the host."""
    sizes, to_numpy = [], tensors.TENSORS.to_numpy
    monkeypatch.setattr(tensors, "GPUS", {DEVICE})
    monkeypatch.setattr(
        tensors.TENSORS, "to_numpy", lambda x: sizes.append(x.numel()) or to_numpy(x)
    )
    # As on a GPU, NumPy cannot read a tensor by itself.
    monkeypatch.delattr(torch.Tensor, "__array__")
    return sizes


def judged(actual, native, exact):
    found, whole = deviation(actual, native, exact), difference("y", actual, native, exact, 0, True)
    drawn, summary = picture(actual, native), statistics(actual)
    words = found.mismatch and (found.mismatch.text, found.mismatch.severity)
    counts = found.wrong_elements, summary.nans, summary.infinities, drawn.histogram
    numbers = [found.error, found.allowance, whole.error, whole.excess, summary.low, summary.high]
    answers = arrays.same_bits(actual, native), results.agree(actual, native), whole.is_nearer
    return (words, counts, answers), [*numbers, *np.ravel(drawn.error_map)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_the_device_judges_as_the_host_does(form, dtype, fetched):
    exact = FORMS[form](normal(*SHAPE).double())
    for name, change in CHANGES.items():
        values = change(exact).to(dtype), exact.to(dtype), exact
        fetched.clear()
        exactly, nearly = judged(*values)
        assert max(fetched) <= device_arrays.MOST_ON_HOST, name
        on_host = judged(*map(arrays.to_numpy, values))
        assert exactly == on_host[0], name
        np.testing.assert_allclose(nearly, on_host[1], 1e-4, err_msg=name)


def test_integers_are_compared_exactly():
    large = torch.full(SHAPE, 2**60, device=DEVICE)
    assert "should be 1152921504606846976" in deviation(large + 1, large).mismatch.text


def test_a_value_whose_pieces_stay_on_the_device_too_is_judged():
    exact = normal(256, 4096).double()
    assert picture(exact.float() * (1 + 2e-7), exact.float()).error_map
    ids = torch.arange(9000, device=DEVICE)
    assert difference("ids", ids.flip(0), ids, ids, 0.0, True).excess > 0


def test_the_protocol_has_every_attribute_of_an_array_that_judging_uses():
    """mypy holds the wrapper to the protocol, but takes what NumPy returns for NumPy's own."""
    package = Path(tt.__file__).parent
    others = ("_core/arrays.py", "_observe/statistics.py", "_nonfinite/kinds.py")
    files = [*package.glob("_numerics/*.py"), *(package / name for name in others)]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    used = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("np", "math", "self")
    }
    of_arrays = {name for name in dir(np.ndarray) if name[0] != "_" and not hasattr(str, name)}
    on_host_only = {"data", "flags", "strides", "transpose"}  # each behind a test for an ndarray
    assert used & of_arrays - on_host_only <= arrays.Judgeable.__annotations__.keys()


def test_what_the_device_cannot_do_is_done_on_the_host():
    class Full(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.abs.default:
                raise torch.OutOfMemoryError
            return op(*args, **(kwargs or {}))

    x = normal(*SHAPE)
    with Full():
        assert deviation(x * 1.1, x).is_wrong and not deviation(x * (1 + 2e-7), x).is_wrong
    eighth = x.to(torch.float8_e4m3fn)
    assert arrays.on_device(eighth).dtype == ml_dtypes.float8_e4m3fn
    assert deviation((x * 2).to(eighth.dtype), eighth).is_wrong


def test_a_check_fetches_no_large_value(fetched):
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU()).to(DEVICE)
    report = tt.check(model, normal(1024, 128), backward=True)
    assert_cleared(report)
    assert max(fetched) <= device_arrays.MOST_ON_HOST


def test_a_saved_weight_waits_on_the_host_and_is_put_back():
    weight = torch.nn.Parameter(normal(*SHAPE))
    before, saved = weight.detach().clone(), SavedTensor(weight, copied=True)
    assert saved._copy.is_cpu and not saved.has_changed()
    weight.data[[0, 1]] = weight.data[[1, 0]]
    assert saved.has_changed()
    saved.restore()
    assert weight.equal(before)


def test_running_out_of_memory_for_float64_is_told():
    @torch.library.custom_op("tensortap_tests::hungry", mutates_args=())
    def hungry(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x.clone()

    hungry.register_fake(torch.empty_like)

    def model(x):
        return hungry(x) + 1e-3 * torch.compiler.is_compiling()

    report = tt.check(model, normal(8), backend="fx", budget=0)
    assert any("no float64 run" in x and "out of memory" in x for x in report.warnings), report
