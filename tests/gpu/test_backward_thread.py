"""Backward passes on a device, for which autograd has a thread of its own."""

import _thread
import concurrent.futures
import types

import pytest
import torch
from compilers.dynamo.faults import planted
from gpu.device import KIND
from gpu.support import normal
from torch.utils.checkpoint import checkpoint
from watch.support import alarm_of, checking, line_of, marked

import tensortap as tt


@pytest.fixture(autouse=True)
def device_thread(monkeypatch):
    """On a CPU, passes go to a thread that `threading` has not started, unless that is off."""
    engine = torch.autograd.Variable._execution_engine

    def run_backward(*args, **kwargs):
        if not torch.autograd.is_multithreading_enabled():
            return engine.run_backward(*args, **kwargs)
        outcome = concurrent.futures.Future()

        def work():
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    outcome.set_result(engine.run_backward(*args, **kwargs))
            except Exception as error:
                outcome.set_exception(error)

        _thread.start_new_thread(work, ())
        return outcome.result()

    if KIND != "cuda":
        imitation = types.SimpleNamespace(
            run_backward=run_backward,
            queue_callback=engine.queue_callback,
            is_checkpoint_valid=engine.is_checkpoint_valid,
        )
        monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", imitation)


def test_a_wrong_gradient_of_a_script_with_dropout_is_located():
    def model(x):
        wave = torch.sin(x)  # culprit
        return torch.nn.functional.dropout(wave, 0.25)

    uncached = torch._functorch.config.patch(enable_autograd_cache=False)
    with uncached, planted("autograd", "cos", phase="backward"), checking(budget=0) as checker:
        torch.compile(model)(normal(6, 8).requires_grad_()).sum().backward()
    report = checker.report()
    assert (report.verdict, line_of(report)) == ("fault", marked(model, "culprit")), report


def test_what_a_checkpoint_computes_again_is_watched():
    def model(x):
        return x.sqrt() * 3  # born

    x = (normal(8) * 0).requires_grad_()
    report = alarm_of(
        lambda: checkpoint(torch.compile(model), x, use_reentrant=True).sum().backward()
    )
    assert (line_of(report), report.culprit.phase) == (marked(model), "backward"), report


def test_autograd_has_its_thread_again_after_a_watch():
    x, threads = normal(8).requires_grad_(), []
    x.register_hook(lambda _: threads.append(_thread.get_ident()))
    with tt.watch(nan=True):
        x.sin().sum().backward()
    x.sin().sum().backward()
    assert [each == _thread.get_ident() for each in threads] == [True, False]
