"""A live check judges the derivatives that the program really takes."""

import contextlib

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from watch.support import checking, line_of, marked

pytestmark = pytest.mark.usefixtures("without_compiled_code")


def wrong_backward(when=lambda gradient: True):
    """A back end whose backward graphs give twice the gradient."""

    def compile_backward(graph, _):
        def run(*inputs):
            return [x if x is None or not when(inputs[-1]) else 2 * x for x in graph(*inputs)]

        return make_boxed_func(run)

    return aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=compile_backward
    )


def leaf():
    return torch.linspace(-1, 1, 6, requires_grad=True)


def verdict_on(work):
    with checking(budget=0) as checker:
        work()
    return checker.report()


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 3), nn.Linear(3, 6)

    def forward(self, x):
        code = self.encode(x)
        return self.decode(code), code


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
@pytest.mark.parametrize("how", ["grad", "retain_grad", "other output"])
def test_the_gradient_at_an_output_that_feeds_another(how, backend):
    def work():
        rebuilt, code = torch.compile(Coder(), backend=backend)(leaf())
        loss = rebuilt.square().sum() + code.sum()
        if how == "retain_grad":
            code.retain_grad()
            loss.backward()
        else:
            torch.autograd.grad(loss, code if how == "grad" else rebuilt)  # culprit

    report = verdict_on(work)
    is_lost = backend == "aot_eager" and how != "other output"
    assert report.verdict == ("fault" if is_lost else "match"), str(report)
    if is_lost and how == "grad":
        assert line_of(report) == marked(work, "culprit") and "siblings" in str(report)


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_outputs_that_feed_each_other_and_have_hooks_are_cleared(backend):
    def work():
        model = Coder()
        rebuilt, code = torch.compile(model, backend=backend)(leaf())
        rebuilt.register_hook(lambda gradient: gradient * 3)
        torch.autograd.grad(rebuilt.sum() + code.square().sum(), model.encode.weight)

    assert (report := verdict_on(work)).verdict == "match", str(report)


@pytest.mark.slow
def test_a_lost_gradient_gets_a_workaround_and_a_reproducer(tmp_path):
    with checking() as checker:
        rebuilt, code = torch.compile(Coder())(leaf())
        torch.autograd.grad(rebuilt.square().sum() + code.sum(), code)
    report = checker.report()
    assert report.verdict == "fault" and "siblings" in str(report), str(report)
    assert "disable(lambda: self.encode(x))" in report.workaround.text
    report.save_repro(tmp_path / "repro.py")  # which runs it


@pytest.mark.slow
def test_a_batch_that_is_overwritten_before_the_backward_pass(tmp_path):
    def embed(layer, x):
        return layer(x).tanh()  # culprit

    layer, batch = nn.Linear(4, 4), torch.randn(2, 3, 4)
    with checking() as checker:
        loss = torch.compile(embed)(layer, batch).sum()
        batch.normal_()
        try:
            loss.backward()
        except RuntimeError:
            pytest.skip("this compiler raises, as eager does")
    report = checker.report()
    assert report.verdict == "fault" and line_of(report) == marked(embed, "culprit"), str(report)
    report.save_repro(tmp_path / "repro.py")
    names = {"torch": torch, "compiled": torch.compile(embed), "layer": layer, "x": batch.clone()}
    exec(f"{report.workaround.text}\n    loss = compiled(layer, x).sum()", names)
    names["x"].normal_()
    found, right = (
        torch.autograd.grad(x, layer.weight) for x in (names["loss"], embed(layer, batch).sum())
    )
    torch.testing.assert_close(found, right)


def test_an_overwritten_input_that_no_gradient_needs_is_harmless():
    def work():
        shift = torch.ones(6)
        loss = torch.compile(lambda x: (x + shift).sin(), backend="aot_eager")(leaf()).sum()
        shift.zero_()
        loss.backward()

    assert (report := verdict_on(work)).verdict == "match", str(report)


def test_a_fault_that_needs_the_programs_own_loss_scale():
    compiled = torch.compile(torch.sin, backend=wrong_backward(lambda x: x.max() > 1000))
    for scale, verdict in [(1, "match"), (65536, "fault")]:
        report = verdict_on(lambda: (compiled(leaf()).sum() * scale).backward())  # noqa: B023
        assert report.verdict == verdict, str(report)
    assert report.culprit.phase == "backward"


def test_a_fault_in_the_second_backward_pass():
    compiled = torch.compile(lambda x: x.sin(), backend=wrong_backward(lambda x: x.max() > 1))

    def work():
        output = compiled(leaf())
        output.sum().backward(retain_graph=True)
        (2 * output).sum().backward()

    assert (report := verdict_on(work)).verdict == "fault", str(report)


def test_a_backward_pass_that_raises_only_once_compiled_is_a_crash():
    def refuse(_):
        raise RuntimeError("no second pass")

    def work():
        output = torch.compile(lambda x: x.sin(), backend=wrong_backward(refuse))(leaf())
        with pytest.raises(RuntimeError, match="no second pass"):
            output.sum().backward()

    report = verdict_on(work)
    assert (report.verdict, report.culprit.phase) == ("crash", "backward"), str(report)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("verdict", ["match", "fault"])
def test_a_call_under_a_checkpoint(is_reentrant, verdict):
    backend = "aot_eager" if verdict == "match" else wrong_backward()
    compiled = torch.compile(lambda x: x.sin().cos(), backend=backend)
    report = verdict_on(
        lambda: checkpoint(compiled, leaf(), use_reentrant=is_reentrant).sum().backward()
    )
    assert (report.verdict, report.calls) == (verdict, 1), str(report)


def test_a_tangent_of_forward_mode_is_a_result():
    def dropping(graph, _):
        return lambda x: [forward_ad.unpack_dual(y).primal for y in graph(x)]

    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
        if forward_ad.unpack_dual(torch.compile(torch.sin, backend=dropping)(dual))[1] is not None:
            pytest.skip("this release does not compile a function of a dual tensor")
    for backend, verdict in [("eager", "match"), (dropping, "fault")]:
        with checking(budget=0) as checker, forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.ones(3), torch.ones(3))
            torch.compile(lambda x: x.sin(), backend=backend)(dual)
        assert checker.report().verdict == verdict, str(checker.report())
    assert "the tangent of" in str(checker.report())


def test_a_second_derivative_is_never_cleared_unseen():
    for backend in ("eager", "aot_eager"):
        has_run = False
        with checking(budget=0) as checker, contextlib.suppress(RuntimeError):
            x = leaf()
            output = torch.compile(lambda x: x.exp() * x.exp(), backend=backend)(x)
            (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
            (slope.square().sum() + output.sum()).backward()
            has_run = True
        # AOTAutograd refuses, and in torch 2.11 it drops the term instead.
        expected = "inconclusive" if backend == "eager" else "fault"
        assert checker.report().verdict == expected if has_run else backend != "eager"


def test_a_hook_that_the_capture_loses():
    def damped(x):
        hidden = x.sin()
        squashed = hidden.tanh()
        torch._dynamo.graph_break()
        hidden.register_hook(lambda gradient: None if gradient is None else gradient * 0.1)
        return squashed * 2

    gradients = []
    for function in (damped, torch.compile(damped, backend="aot_eager")):
        with checking(budget=0) as checker:
            gradients += torch.autograd.grad(function(x := leaf()).sum(), x)
    if torch.allclose(*gradients):
        pytest.skip("this compiler does not have the bug")
    assert checker.report().verdict == "fault", str(checker.report())
