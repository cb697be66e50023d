"""Triton kernels that the user wrote."""

import pytest
import torch
from compilers.conformance.models import line_of
from compilers.dynamo.judging import assert_cleared, assert_located, both
from gpu.device import needs_triton
from gpu.support import normal, wrong_in_triton
from watch.support import alarm_of

import tensortap as tt

pytestmark = needs_triton

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@triton.jit
def log_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.log(tl.load(x + i, mask=i < n)), mask=i < n)


@triton.jit
def add_rows(x, out, x_stride, out_stride, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    place = out + row * out_stride + columns
    tl.store(place, tl.load(place) + tl.load(x + row * x_stride + columns))


def launched(x):
    h = x.sin()
    out = torch.empty_like(h)
    log_kernel[(triton.cdiv(h.numel(), 64),)](h, out, h.numel(), BLOCK=64)  # launch
    z = out.cos()
    return z * 2


@torch.library.triton_op("tensortap_tests::log", mutates_args={})
def log_operator(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(log_kernel)[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
    return out


def as_operator(x):
    h = x.sin()
    out = log_operator(h)  # launch
    z = out.cos()
    return z * 2


def on_slices(x):
    h, total = x.sin(), x.exp()
    source, target = h[:, 8:16], total[:, :8]
    add_rows[(len(x),)](source, target, source.stride(0), target.stride(0), WIDTH=8)
    z = total.cos()
    return z * 2


def positive():
    return normal(8, 32).sigmoid()


@pytest.mark.parametrize("model", [launched, as_operator, on_slices])
def test_it_is_judged_and_cleared(model):
    reports = [*both(model, positive()), tt.check(model, positive(), backend="fx")]
    assert_cleared(*reports)
    for unchecked in (each for report in reports[:2] for each in report.unchecked):
        assert "its work is judged in the steps that use it" in unchecked.reason


def test_with_dynamic_shapes_its_strides_follow_each_call():
    compiled = torch.compile(on_slices, dynamic=True)
    with tt.watch(check_every=1) as watcher:
        for width in (32, 48):
            compiled(normal(6, width))
    assert_cleared(*watcher.reports)


@pytest.mark.parametrize("model", [launched, as_operator])
def test_the_values_after_it_come_from_what_it_wrote(model):
    x = positive()
    program = tt.load(model, x)
    torch.testing.assert_close(program.get_output("z"), x.sin().log().cos())
    assert [step.ops[-1] for step in program.steps] == ["sin", "log_kernel", "mul"]


@pytest.mark.parametrize("model", [launched, as_operator])
def test_a_nan_born_in_it_names_the_line_that_launches_it(model):
    report = alarm_of(lambda: torch.compile(model)(normal(8, 32)))
    assert report.culprit.lines[0].line == line_of(model, "# launch"), report
    assert report.culprit.ops == ("log_kernel",)


def test_a_fault_after_it_is_located_and_worked_around():
    with wrong_in_triton("cos"):
        report = tt.check(launched, positive())
    assert_located(line_of(launched, "out.cos"), report)
    assert report.workaround.scope == "operation"
