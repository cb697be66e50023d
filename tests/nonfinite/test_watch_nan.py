"""Where a NaN is born, and which NaNs and infinities are nobody's business."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from watch.support import SIZE, alarm_of, line_of, marked, ramp

import tensortap as tt

NAN, INF = float("nan"), float("inf")
slow = pytest.mark.slow


class Root(nn.Module):
    def forward(self, x):
        shifted = x - 1
        root = torch.sqrt(shifted)  # born
        return root * 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(SIZE))
        self.inner = Root()

    def forward(self, x):
        scaled = x * self.gain  # read
        return self.inner(scaled) + 1


@pytest.fixture
def net():
    return torch.compile(Net())


def test_a_nan_is_traced_to_its_line_inside_a_fused_kernel(net):
    report = alarm_of(lambda: [net(ramp(start)) for start in (2.0, 2.0, -1.0)])
    culprit, text = report.culprit, str(report)
    assert (line_of(report), culprit.module, culprit.phase) == (marked(Root), "inner", "forward")
    assert (culprit.ops, culprit.stage) == (("sqrt",), None)
    assert "iteration 2 of Net" in text and "2 of 8 elements" in text and "shifted is -2" in text
    assert "Eager PyTorch does the same" in text


def test_the_error_is_ours_and_reads_like_its_report(net):
    with pytest.raises(tt.Error) as caught, tt.watch(nan=True):
        net(ramp(-1.0))
    assert str(caught.value) == str(caught.value.report)
    assert caught.value.report.to_dict()["culprit"]["lines"][0]["file"] == __file__


@pytest.mark.parametrize("how", ["backward", "grad", "grad of an intermediate"])
def test_one_born_only_in_backward(net, how):
    def work():
        x = ramp(requires_grad=False)
        loss = net(x).sum()
        assert loss.isfinite()
        if how == "backward":
            loss.backward()
        elif how == "grad":
            torch.autograd.grad(loss, net.gain)
        else:
            gain = net.gain * 1
            loss = torch.func.functional_call(net, {"_orig_mod.gain": gain}, x).sum()
            torch.autograd.grad(loss, gain)

    report = alarm_of(work)
    assert (line_of(report), report.culprit.phase) == (marked(Root), "backward")
    assert "the gradient" in str(report) and "Eager PyTorch does the same" in str(report)
    assert not net.gain._backward_hooks


def test_a_backward_pass_belongs_to_its_own_call(net):
    def work():
        first, _ = net(ramp()), net(ramp(2.0))
        first.sum().backward()

    assert "iteration 0 of Net" in str(alarm_of(work))


def test_one_that_came_in_with_an_input_or_a_weight(net):
    x = ramp(2.0).index_fill(0, torch.tensor(3), NAN)
    report = alarm_of(lambda: net(x))
    assert "came in with the inputs: x is" in str(report)
    assert line_of(report) == marked(Net, "read")
    net.gain.data[0] = INF
    assert "came in with the inputs: gain is" in str(alarm_of(lambda: net(ramp(2.0))))


def test_one_from_a_loss_that_is_not_compiled(net):
    report = alarm_of(lambda: (net(ramp(2.0)) * NAN).sum().backward())
    assert report.culprit.ops == ("mul",) and "It reaches the loss" in str(report)


def test_a_gradient_that_is_cleaned_before_it_reaches_a_leaf(net):
    net.gain.requires_grad_(True).register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    with tt.watch(nan=True):
        net(ramp()).sum().backward()
    assert net.gain.grad[0] == 0


def scaled_steps(net, scaler, start, steps):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(net(ramp(start)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()


def test_a_gradient_scaler_may_overflow(net):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    with tt.watch(nan=True, check_every=1) as watcher:
        scaled_steps(net, scaler, 2.0, 6)
    assert scaler.get_scale() < 2.0**127
    assert [watcher.reports[at].verdict for at in (0, -1)] == ["inconclusive", "match"]


def test_a_gradient_scaler_does_not_hide_a_forward_pass_while_gradients_accumulate(net):
    def work():
        scaler = torch.amp.GradScaler("cpu")
        for start in (2.0, -1.0):
            scaler.scale(net(ramp(start)).sum()).backward()

    report = alarm_of(work)
    assert (line_of(report), report.culprit.phase, report.warnings) == (marked(Root), "forward", ())


def test_a_gradient_scaler_does_not_hide_a_real_one_for_ever(net):
    report = alarm_of(lambda: scaled_steps(net, torch.amp.GradScaler("cpu"), 1.0, 40))
    assert line_of(report) == marked(Root) and "backed off" in str(report)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_does_not_count_as_an_iteration(net, reentrant):
    def work():
        for start in (2.0, 2.0, 1.0):
            x = ramp(start, requires_grad=True)
            checkpoint(net, x, use_reentrant=reentrant).sum().backward()

    report = alarm_of(work)
    assert "backward pass of iteration 2" in str(report) and line_of(report) == marked(Root)


def attend(scores, keep):
    masked = scores.masked_fill(~keep, -INF)  # mask
    torch._dynamo.graph_break()
    weights = masked.softmax(-1)  # born
    return weights, masked


def test_a_mask_that_crosses_a_graph_break_and_is_returned():
    compiled, keep = torch.compile(attend), ramp() > 3
    with tt.watch(nan=True):
        for _ in range(2):
            weights, masked = compiled(ramp(), keep)
    assert weights.isfinite().all() and masked.isinf().any()

    report = alarm_of(lambda: compiled(ramp(), keep & False))
    assert line_of(report) == marked(attend)
    assert f"from test_watch_nan.py:{marked(attend, 'mask')}" in str(report)


@slow
def test_a_mask_that_is_an_input_and_is_saved_for_backward():
    compiled = torch.compile(lambda scores, mask: (scores + mask).logsumexp(-1))
    scores, mask = ramp(requires_grad=True), torch.where(ramp() > 3, 0, -INF)
    with tt.watch(nan=True):
        compiled(scores, mask).backward()
    assert scores.grad.isfinite().all()


def across_a_break(x, clean):
    logs = torch.log(x)  # born
    torch._dynamo.graph_break()
    return torch.where(clean & (x <= 0), 0, logs)


def test_a_nan_is_followed_across_a_graph_break_unless_it_is_cleaned_there():
    compiled = torch.compile(across_a_break)
    with tt.watch(nan=True):
        assert compiled(ramp(-2.0), torch.tensor(True)).isfinite().all()
    report = alarm_of(lambda: compiled(ramp(-2.0), torch.tensor(False)))
    assert line_of(report) == marked(across_a_break)


def hidden_by_where(x):
    root = torch.sqrt(x)  # born
    return torch.where(x > 0, root, 0)


@slow
def test_one_that_where_hides_from_the_forward_pass_only():
    compiled = torch.compile(hidden_by_where)
    report = alarm_of(lambda: compiled(ramp(-2.5, requires_grad=True)).sum().backward())
    assert (line_of(report), report.culprit.phase) == (marked(hidden_by_where), "backward")


def overflowing(x):
    grown = torch.exp(x)  # born
    total = grown.sum()
    return grown / total  # turns


@slow
def test_an_overflow_is_blamed_and_not_the_division_that_makes_it_a_nan():
    report = alarm_of(lambda: torch.compile(overflowing)(ramp(85.0)))
    assert line_of(report) == marked(overflowing)
    assert f"becomes NaN in div, at test_watch_nan.py:{marked(overflowing, 'turns')}" in str(report)


@slow
def test_an_infinity_that_nobody_wrote_is_no_mask():
    report = alarm_of(lambda: torch.compile(lambda x: x.log())(ramp(0.0)))
    assert str(report).startswith("INFINITY") and report.culprit.ops == ("log",)


def two_candidates(x):
    harmless = torch.sqrt(-x)
    torch._dynamo.graph_break()
    harmful = torch.log(x - 2)  # born
    return torch.where(x < 0, harmless, harmful)


@slow
def test_a_nan_that_is_not_selected_is_not_blamed():
    report = alarm_of(lambda: torch.compile(two_candidates)(ramp()))
    assert line_of(report) == marked(two_candidates)


def noisy(x):
    dropped = nn.functional.dropout(x, 0.5)
    return torch.log(dropped - 0.5)  # born


@slow
def test_one_that_depends_on_random_numbers_leaves_the_generator_where_it_was():
    compiled, x = torch.compile(noisy), ramp()
    torch.manual_seed(0)
    assert compiled(x).isnan().any()
    expected = torch.get_rng_state()
    torch.manual_seed(0)
    assert line_of(alarm_of(lambda: compiled(x))) == marked(noisy)
    assert torch.equal(torch.get_rng_state(), expected)


def write_to_cache(cache, x):
    cache[:2] = torch.sqrt(x[:2])  # born
    return x + 1


@slow
def test_a_buffer_that_is_not_filled_yet_and_a_nan_that_is_written_to_one():
    compiled = torch.compile(write_to_cache)
    with tt.watch(nan=True):
        compiled(torch.full((SIZE,), NAN), ramp())
    for filling in (0.0, NAN):
        cache = torch.full((SIZE,), filling)
        report = alarm_of(lambda cache=cache: compiled(cache, ramp(-1.0)))
        assert line_of(report) == marked(write_to_cache) and "reaches cache" in str(report)


def half_filled(x, use):
    buffer = torch.empty(2 * SIZE)  # born
    buffer[:SIZE] = x
    return buffer.sum() if use else buffer


@slow
def test_fresh_memory_matters_only_if_it_is_computed_with():
    compiled, was = torch.compile(half_filled), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)  # fills fresh memory with NaN
    try:
        with tt.watch(nan=True):
            assert compiled(ramp(), False)[SIZE:].isnan().all()
        report = alarm_of(lambda: compiled(ramp(), True))
    finally:
        torch.use_deterministic_algorithms(was)
    assert line_of(report) == marked(half_filled) and "before it is written" in str(report)


def whole_step(model, x):
    model(x).sum().backward()


@slow
def test_a_backward_pass_inside_the_compiled_function():
    report = alarm_of(lambda: torch.compile(whole_step)(Net(), ramp()))
    assert (line_of(report), report.culprit.phase) == (marked(Root), "backward")


def printing(x):
    print("in the graph")
    return torch.sqrt(x)  # born


def test_a_graph_with_effects_is_traced_without_running_it_again(capsys):
    report = alarm_of(lambda: tt.compile(printing, fullgraph=True)(ramp(-1.0)))
    assert line_of(report) == marked(printing)
    assert capsys.readouterr().out == "in the graph\n"


def test_the_result_of_a_function_that_cannot_be_observed_is_still_looked_at():
    compiled = torch.compile(lambda x: x.sqrt(), backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="'aot_eager' is not Inductor"):
        report = alarm_of(lambda: compiled(ramp(-1.0)))
    assert report.culprit.ops == ("sqrt",)
