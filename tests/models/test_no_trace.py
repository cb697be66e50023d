import copy
import os
import random
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import tensortap as tt
from tensortap._core import progress


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.seen = []

    def forward(self, x, scratch):
        scratch.add_(1)
        self.seen.append(x.shape)
        self.last = self.norm(self.fc(x))
        return nn.functional.dropout(self.last) * scratch


def state_of(model, inputs):
    tensors = [*model.state_dict().values(), model.fc.weight.grad, *inputs, torch.get_rng_state()]
    other = (model.fc.bias.grad, model.seen, hasattr(model, "last"), random.getstate())
    return [tensor.tolist() for tensor in tensors], copy.deepcopy(other)


@pytest.fixture
def restless():
    model = Restless()
    model.fc.weight.grad = torch.ones(4, 4)
    return model, (torch.randn(6, 4), torch.ones(4))


def test_a_check_of_a_training_step_changes_nothing(restless):
    before = state_of(*restless)
    report = tt.check(*restless, backward=True)
    assert (report.verdict, report.cause) == ("benign", "randomness"), report
    assert state_of(*restless) == before


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, ValueError])
def test_an_interrupted_check_changes_nothing(restless, interruption):
    model, inputs = restless

    @torch.compiler.disable
    def interrupt(*_):
        if activities[-1] == "judging each step":
            raise interruption

    model.register_forward_hook(interrupt)
    before, hooks = state_of(model, inputs), torch._dynamo.eval_frame._callback_from_stance
    activities = []
    progress.listeners.append(activities.append)
    try:
        with pytest.raises(tt.Error if interruption is ValueError else interruption):
            tt.check(model, inputs, backend="fx")
    finally:
        progress.listeners.pop()
    assert state_of(model, inputs) == before
    assert torch._dynamo.eval_frame._callback_from_stance is hooks


def test_get_output_keeps_to_a_model_that_changed_after_it_was_loaded(restless):
    model, _ = restless
    program = tt.load(*restless, backend="fx")
    program.get_output(-2)
    model.norm, model.seen = nn.BatchNorm1d(4), ["earlier"]
    before = state_of(*restless)
    program.get_output(-2)
    assert state_of(*restless) == before


def test_fields_in_slots_are_put_back():
    class Tally:
        __slots__ = ("calls", "last")

    tally = Tally()
    tally.calls = 0

    def counted(x):
        tally.calls += 1
        tally.last = x * tally.calls
        return tally.last + 1

    assert tt.check(counted, torch.ones(3), backend="fx").verdict == "match"
    assert tally.calls == 0 and not hasattr(tally, "last")


def test_the_globals_that_a_wrapper_holds_are_left_alone():
    class Wrapper:
        def __init__(self, function):
            self.function, self.variables = function, function.__globals__

    wrapper = Wrapper(lambda x: x * 2)
    report = tt.check(lambda x: wrapper.function(x), torch.ones(3), backend="fx")
    assert (report.verdict, report.warnings) == ("match", ())


def test_a_pending_backward_pass_still_runs(restless):
    model, (x, scratch) = restless
    loss = model(x, scratch.clone()).sum()
    tt.check(model, (x, scratch), backend="fx")
    loss.backward()
    assert model.fc.bias.grad is not None


def test_the_models_tensors_can_still_be_resized():
    model = torch.nn.Linear(4, 4)
    assert tt.check(model, torch.randn(2, 4), backend="fx").verdict == "match"
    assert model.weight.untyped_storage().resizable()


def test_compiled_functions_are_neither_dropped_nor_made_dynamic():
    def double(x):
        return x * 2

    counter, shapes = CompileCounter(), []
    compiled = torch.compile(double, backend=counter)
    compiled(torch.ones(3))
    for size in range(4, 16):  # more than the recompile limit
        assert tt.check(double, torch.ones(size), backend="fx").coverage.steps == 3
    compiled(torch.ones(3))
    assert counter.frame_count == 1

    def note_inputs(module, examples):
        shapes.append(len(examples))  # a dynamic size is one more input
        return module.forward

    torch.compile(double, backend=note_inputs)(torch.ones(3))
    assert shapes == [1]


def test_checks_use_up_no_recompile_limit():
    def double(x):
        return x * 2

    counter = CompileCounter()
    compiled = torch.compile(double, backend=counter, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=3):
        for size in range(2, 5):
            compiled(torch.ones(size))
            for other in (7, 8):
                assert tt.check(double, torch.ones(other), backend="fx").coverage.steps == 3
    assert counter.frame_count == 3


def test_a_watch_has_a_recompile_limit_of_its_own():
    def square(x):
        return x @ x

    compiled, counter = torch.compile(square, dynamic=False), CompileCounter()
    with torch._dynamo.config.patch(recompile_limit=2):
        with tt.watch(check_every=1) as watcher:
            for size in range(2, 6):
                compiled(torch.ones(size, size))
        assert [report.coverage.steps for report in watcher.reports] == [1, 1, 0, 0]
        for size in (2, 3):
            torch.compile(square, backend=counter, dynamic=False)(torch.ones(size, size))
    assert counter.frame_count == 2


NEXT_PROCESS = """
import sys, torch
def model(x):
    return (x @ x).relu()
x = torch.ones(3, 3)
def plain():
    torch._dynamo.reset()
    with torch.no_grad():
        assert torch.compile(model)(x).sum() == 27
if sys.argv[1] == "check":
    import tensortap as tt
    cold = tt.check(model, x).coverage
    plain()
    assert tt.check(model, x).coverage == cold and cold.checked == 2
else:
    sys.modules["tensortap"] = None  # so instrumented code could not even be loaded
    plain()
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
"""


@pytest.mark.slow
@pytest.mark.long
def test_caches_neither_hide_steps_nor_serve_instrumented_code(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(NEXT_PROCESS)
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    for role in ("check", "plain"):
        done = subprocess.run([sys.executable, script, role], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("handler", [signal.SIG_DFL, print], ids=["alone", "beside a handler"])
def test_calls_carry_their_state_over_and_leave_none_behind(handler, request):
    before = signal.signal(signal.SIGUSR1, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))

    def decode(x, cache, expected):
        cache["keys"] = torch.cat([cache["keys"], x])
        lengths.append(len(cache["keys"]))
        return cache["keys"].view(expected, 1).softmax(0)  # raises unless the cache has grown

    cache, lengths = {"keys": (empty := torch.zeros(0))}, []
    calls = tt.Calls(
        *((torch.randn(size), cache, total) for size, total in [(5, 5), (1, 6), (1, 7)])
    )
    report = tt.check(decode, calls, backend="fx")
    assert (report.verdict, report.calls) == ("match", 3), report
    assert cache["keys"] is empty and lengths == []
