"""What a watch sees, and that it leaves the program and the process as they were."""

import contextlib
import gc
import logging
import sys
import threading
import weakref

import pytest
import torch
from torch._dynamo import eval_frame
from watch.support import SIZE, marked, python, ramp

import tensortap as tt
from tensortap._recording.reader import findings_in


class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.eye(SIZE) / 2)

    def forward(self, x):
        mixed = x[None] @ self.weight
        shifted = mixed + 1  # fused
        return torch.tanh(shifted)


@pytest.fixture
def gate():
    return torch.compile(Gate())


def step(model):
    model.zero_grad()
    output = model(ramp())
    output.sum().backward()
    return output.detach(), model.weight.grad


def test_a_function_that_was_compiled_earlier_is_seen_forward_and_backward(gate):
    before, events = step(gate), []
    with tt.watch(on_event=events.append, nan=True):
        during = [step(gate), step(gate)]
    seen = len(events)
    assert all(map(torch.equal, before * 3, (*during[0], *during[1], *step(gate))))
    assert len(events) == seen
    order = list(dict.fromkeys((event.call, event.step.phase) for event in events))
    assert order == [(0, "forward"), (0, "backward"), (1, "forward"), (1, "backward")]
    names = [[event.name for event in events if event.call == call] for call in (0, 1)]
    assert names[0] == names[1] and len(set(names[0])) == len(names[0])
    assert torch.equal(events[-1].value.reshape(SIZE, SIZE), before[1])


def test_select_recomputes_a_fused_value(gate):
    seen = {}
    with tt.watch(callback=seen.__setitem__, select="shifted"):
        gate(ramp())
    assert list(seen) == ["shifted"] and torch.equal(seen["shifted"][0], ramp() / 2 + 1)


def test_select_finds_a_result_that_autograd_saves(gate):
    seen = {}
    with tt.watch(callback=seen.__setitem__, select="tanh"):
        output = gate(ramp())
    assert torch.equal(seen["tanh"], output)


def test_a_selection_that_matches_nothing_is_said(gate):
    match = "'shfted' matches no value.\n  Values: shifted"
    with pytest.warns(RuntimeWarning, match=match), tt.watch(callback=print, select="shfted"):
        gate(ramp())


def test_the_step_log(gate, caplog):
    with caplog.at_level(logging.DEBUG, "tensortap.steps"), tt.watch():
        gate(ramp())
    assert any(message.startswith("run_node ") for message in caplog.messages)


def test_a_recording_has_statistics_selected_values_and_findings(gate, tmp_path):
    select = f"test_watch_calls.py:{marked(Gate, 'fused')}"
    with tt.watch(record=tmp_path / "run", select=select, check_every=2):
        step(gate), step(gate)
    recording = tt.open_recording(tmp_path / "run")
    assert {(event.call, event.step.phase) for event in recording} == {
        (call, phase) for call in (0, 1) for phase in ("forward", "backward")
    }
    assert recording.value("shifted", call=1).tolist() == [(ramp() / 2 + 1).tolist()]
    assert [(x.call, x.report.verdict) for x in findings_in(recording)] == [(0, "match")]
    with pytest.raises(tt.Error, match="nothing is overwritten"):
        tt.watch(record=tmp_path / "run")


def test_one_report_for_each_judged_call(gate):
    with tt.watch(check_every=3) as watcher:
        for _ in range(7):
            step(gate)
    assert [report.verdict for report in watcher.reports] == ["match"] * 3
    last = watcher.reports[-1]
    assert "iteration 6 of Gate, forward and backward" in str(last)
    assert last.coverage.checked == last.coverage.steps > 2 and last.undisturbed is None


def test_each_function_has_its_own_iterations_even_if_it_is_compiled_anew():
    models = Gate(), Gate()
    with tt.watch(check_every=2) as watcher:
        torch.compile(models[0])(ramp())
        frames = torch._dynamo.utils.counters["frames"]["total"]
        for index in (1, 0, 1, 0, 1):
            torch.compile(models[index])(ramp())
    assert torch._dynamo.utils.counters["frames"]["total"] == frames
    assert len(watcher.reports) == 4
    assert "iteration 2 of Gate (call 5)" in str(watcher.reports[-1])


def test_seeing_no_compiled_step_is_said(gate):
    with pytest.warns(RuntimeWarning, match="NO COMPILED STEP") as caught, tt.watch(check_every=1):
        Gate()(ramp())
    assert caught[0].filename == __file__
    eager = torch.compiler.set_stance("force_eager")
    only_nans = pytest.warns(RuntimeWarning, match="only NaNs were looked for")
    with only_nans, tt.watch(nan=True, check_every=1), eager:
        gate(ramp())


def test_what_cannot_be_observed_runs_as_it_is_and_is_no_match(gate):
    other = torch.compile(lambda x: x + 1, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="not observed"), tt.watch(check_every=1) as watcher:
        gate(other(ramp()))
    assert [report.verdict for report in watcher.reports] == ["inconclusive", "match"]


@pytest.mark.slow
def test_a_setting_that_hides_the_steps_does_not_stop_the_program():
    compiled = torch.compile(lambda x: x * 3, options={"cpp_wrapper": True})
    with pytest.warns(RuntimeWarning) as caught, tt.watch(nan=True):
        assert torch.equal(compiled(ramp()), ramp() * 3)
    assert "cpp_wrapper" in str(caught[0].message)


def test_a_program_that_forbids_recompiles(gate):
    step(gate)
    with torch.compiler.set_stance("fail_on_recompile"), tt.watch(check_every=1) as watcher:
        step(gate)
    assert [report.verdict for report in watcher.reports] == ["match"]


def patched_attributes():
    scaler = torch.amp.GradScaler
    return eval_frame._callback_from_stance, threading.Thread.start, scaler.scale, scaler.update


@pytest.mark.parametrize("fails", [False, True])
def test_afterwards_everything_is_as_before(gate, fails):
    def callback(name, value):
        if fails:
            raise KeyError("mine")

    expected, before = step(gate), patched_attributes()
    with (
        pytest.raises(KeyError) if fails else contextlib.nullcontext(),
        tt.watch(callback=callback),
    ):
        step(gate)
    assert patched_attributes() == before
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(map(torch.equal, step(gate), expected))


def test_a_backward_pass_after_the_block_is_not_watched(gate):
    names = []
    with tt.watch(callback=lambda name, value: names.append(name), nan=True):
        output = gate(ramp())
    seen = len(names)
    (output * float("nan")).sum().backward()
    assert len(names) == seen


def test_a_thread_that_the_block_starts_is_seen(gate):
    with tt.watch(check_every=1) as watcher:
        worker = threading.Thread(target=step, args=(gate,))
        worker.start()
        worker.join()
    assert [report.verdict for report in watcher.reports] == ["match"]


def test_threads_that_watch_and_check_at_once():
    together, outcomes = threading.Barrier(3, timeout=250), {}

    def watching(start):
        gate, values = torch.compile(Gate()), []
        with tt.watch(on_event=values.append, select="mixed", nan=True, check_every=1) as watcher:
            together.wait()
            for _ in range(20):
                gate(ramp(start)).sum().backward()
        firsts = [event.value[0, 0].item() for event in values]
        outcomes[start] = firsts, {report.verdict for report in watcher.reports}

    def checking():
        together.wait()
        outcomes["check"] = tt.check(Gate(), ramp(), backward=True).verdict

    threads = [threading.Thread(target=watching, args=(start,)) for start in (2.0, 4.0)]
    threads.append(threading.Thread(target=checking))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == {2: ([1] * 20, {"match"}), 4: ([2] * 20, {"match"}), "check": "match"}


def test_a_watch_inside_another_takes_over_and_says_so(gate):
    with pytest.warns(RuntimeWarning, match="took over"), tt.watch(check_every=1) as outer:
        with tt.watch(check_every=1) as inner:
            gate(ramp())
        gate(ramp()), gate(ramp())
    assert (len(inner.reports), len(outer.reports)) == (1, 2)


def test_no_value_is_kept_alive(gate):
    with tt.watch(nan=True, check_every=1):
        gate(ramp()).sum().backward()  # compiling leaves cycles behind
        gc.disable()
        try:
            x = ramp()
            output = gate(x)
            loss = output.sum()
            references = [weakref.ref(x.untyped_storage()), weakref.ref(output.untyped_storage())]
            loss.backward()
            del x, output
            assert [reference() for reference in references] == [None, None]
        finally:
            gc.enable()


def test_memory_stays_flat_over_ten_times_the_iterations(gate, tmp_path):
    def blocks_after(steps):
        for _ in range(steps):
            step(gate)
        gc.collect()
        sys._clear_type_cache()  # it holds on to the names that C code looks up
        return sys.getallocatedblocks()

    with tt.watch(nan=True, record=tmp_path / "run"):
        short, long = map(blocks_after, (50, 450))  # each place in the code takes some room
    assert long - short < 100


@pytest.mark.parametrize(
    "keywords",
    [{"check_every": 0}, {"check_every": 1.5}, {"callback": 3}, {"select": []}, {"record": 3}],
)
def test_bad_arguments(keywords):
    with pytest.raises(tt.Error, match=next(iter(keywords))):
        tt.watch(**keywords)


def test_importing_it_loads_no_framework():
    code = "import sys, tensortap as tt; tt.watch, tt.NonFiniteError; print('torch' in sys.modules)"
    assert python("-c", code).stdout == "False\n"
