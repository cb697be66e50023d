"""What differs between devices, imitated on the CPU."""

import dataclasses
import sys
import types

import pytest
import torch
from gpu.device import KIND
from torch.utils._pytree import tree_leaves, tree_map_only

import tensortap as tt
from tensortap._core import arrays, devices
from tensortap._models.pytorch import flags
from tensortap._models.pytorch.generators import RandomState
from tensortap._models.pytorch.precise import model_in_float64

pytestmark = pytest.mark.skipif(KIND != "cpu", reason="it imitates devices of its own")


class OnMac(torch.Tensor):
    """A tensor on a device that has no float64, and that does not mix with the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        if inner.dtype == torch.float64:
            raise TypeError("This device does not support float64.")
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="meta")
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
        assert all(type(x) is cls for x in tensors), f"{op} has operands on two devices"
        kwargs = dict(kwargs or {})
        leaves = kwargs.pop("device", None) == torch.device("cpu")
        result = op(*tree_map_only(cls, lambda x: x.inner, args), **kwargs)
        return result if leaves else tree_map_only(torch.Tensor, cls, result)


def test_a_device_without_float64_gets_it_on_the_host(monkeypatch):
    monkeypatch.setitem(devices.TYPES, "meta", devices.TYPES["mps"])
    given = torch.randn(4, 64) + 300, torch.randn(64), torch.tensor([2, 0])

    def model(x, weight, rows):
        return torch.nn.functional.layer_norm(x, [64], weight).index_select(0, rows)

    with model_in_float64():
        found = model(*map(OnMac, given))
    assert found.equal(model(*map(arrays.widen, given)))
    assert arrays.widen(OnMac(given[0])).equal(given[0].double())


@pytest.fixture
def accelerator(monkeypatch):
    """In the place of `torch.xpu`, with a generator of its own."""
    generator = torch.Generator()
    module = types.ModuleType("accelerator")
    vars(module).update(
        generator=generator,
        device_count=lambda: 1,
        get_rng_state=lambda index: generator.get_state(),
        set_rng_state=lambda state, index: generator.set_state(state),
        synchronize=lambda: None,
    )
    monkeypatch.setitem(sys.modules, "torch.accelerator_of_a_test", module)
    kind = dataclasses.replace(devices.TYPES["xpu"], is_in_use=lambda _: True)
    monkeypatch.setitem(devices.TYPES, "accelerator_of_a_test", kind)
    return module


def test_the_generator_of_any_accelerator_is_put_back(accelerator):
    state, first = RandomState(), torch.rand(3, generator=accelerator.generator)
    assert state.has_moved()
    state.restore()
    assert torch.rand(3, generator=accelerator.generator).equal(first)


def test_nothing_is_probed_on_a_device_that_has_failed(accelerator):
    def synchronize():
        raise RuntimeError("device-side assert triggered")

    def model(x):
        return x.sin() + torch.compiler.is_compiling()

    accelerator.synchronize = synchronize
    report = tt.check(model, torch.ones(3), backend="fx")
    assert report.verdict == "fault" and report.workaround is None
    assert "ran nothing more" in " ".join(report.warnings), report


@pytest.mark.parametrize("has_instructions", [False, True])
def test_a_cpu_may_drop_bits_only_where_it_heeds_the_flag(has_instructions, monkeypatch, request):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_instructions)
    assert flags.allowed_for("mm", [torch.ones(2, 2)]) is None
    onednn = torch.backends.mkldnn.matmul
    request.addfinalizer(lambda: setattr(onednn, "fp32_precision", "none"))
    onednn.fp32_precision = "bf16"
    assert bool(flags.allowed_for("mm", [torch.ones(2, 2)])) == has_instructions
    assert bool(list(flags.statements(on_gpu=False))) == has_instructions
    assert flags.allowed_for("convolution", [torch.ones(2, 2)]) is None


def test_a_lack_of_memory_for_our_own_copies_is_not_the_models_failure(monkeypatch):
    def clone(self):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    model = torch.nn.Linear(2, 2)
    monkeypatch.setattr(torch.Tensor, "clone", clone)
    with pytest.raises(tt.Error, match="not enough memory for the copies"):
        tt.check(model, torch.ones(2), backend="fx")
