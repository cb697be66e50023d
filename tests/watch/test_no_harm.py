"""A checked program does all that its plain run does, and nothing twice."""

import argparse
import collections
import contextlib
import io
import itertools
import logging
import queue
import random
import re
import signal
import sqlite3
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from watch.support import checking

import tensortap as tt
from tensortap._watch.torch_compile import capture, captured_graph

pytestmark = pytest.mark.usefixtures("without_compiled_code")
TALLY = collections.Counter()


@torch.library.custom_op("tensortap_tests::tallied", mutates_args=())
def tallied(x: torch.Tensor) -> torch.Tensor:
    TALLY["operator"] += 1
    return x.clone()


tallied.register_fake(torch.empty_like)
tallied.register_autograd(lambda _, gradient: gradient)

# Statements of a step, which has the hidden state `h` and the world `w`.
EFFECTS = [
    "h = h + next(w.batches)",
    "h = h + next(w.numbers)",
    "h = h + w.queue.get()",
    "w.arguments.steps += 1",
    "World.steps += 1",
    "w.module.steps += 1",
    "steps += 1",
    "w.seen.append(len(w.seen))",
    "w.table[len(w.table)] = h.detach()",
    "w.last = h",
    "w.array[0] += 1",
    "w.total += h.detach().sum()",
    "w.cache[w.arguments.steps % 2] = h.detach()",
    "h = w.norm(h)",
    "h = nn.functional.dropout(h)",
    "h = h * w.dice.random()",
    "h = h * random.random()",
    "h = h + torch.randn(4, generator=w.generator)",
    "h = tallied(h)",
    "h = h if h.sum() > 0 else -h",
    "h.register_hook(w.note)",
    "w.layer.bias.register_hook(w.note)",
    "print('step', w.arguments.steps)",
    "w.log.warning('step')",
    "warnings.warn('step')",
    "w.file.write('step')",
    "w.path.write_text(w.path.read_text() + 'step')",
    "w.base.execute('insert into steps values (1)')",
    "w.seen += [0] * (not torch.compiler.is_compiling())",
    "h.sum().backward(retain_graph=True)",
]


class World:
    """All that a step can act on."""

    def __init__(self, folder):
        World.steps = 0
        TALLY.clear()
        torch.manual_seed(0), random.seed(0)
        self.layer, self.norm, self.gradients = nn.Linear(4, 4), nn.BatchNorm1d(4), []
        self.layer.weight.register_hook(self.note)
        self.batches, self.numbers = (torch.rand(4) for _ in range(99)), itertools.count()
        self.arguments, self.module = argparse.Namespace(steps=0), types.ModuleType("meters")
        self.module.steps, self.seen, self.table, self.last = 0, [], {}, None
        self.array, self.total, self.cache = np.zeros(2), torch.zeros(()), torch.zeros(2, 3, 4)
        self.dice, self.generator = random.Random(0), torch.Generator().manual_seed(0)
        self.queue, self.file, self.path = queue.Queue(), io.StringIO(), folder / "steps.txt"
        self.log, self.base = logging.Logger("steps"), sqlite3.connect(":memory:")
        self.log.addHandler(logging.StreamHandler(self.file))
        self.base.execute("create table steps (x)")
        self.path.write_text("")
        for number in range(99):
            self.queue.put(number)

    def note(self, gradient):
        self.gradients.append(gradient)

    def state(self):
        tensors = [self.last, self.total, self.cache, *self.table.values(), *self.gradients]
        tensors += [*self.norm.state_dict().values(), self.layer.weight, next(self.batches)]
        tensors += [torch.rand(1), torch.rand(1, generator=self.generator), self.array]
        counts = [World.steps, self.arguments.steps, self.module.steps, self.base.total_changes]
        drawn = [next(self.numbers), self.queue.get(), self.dice.random(), random.random()]
        written = [self.file.getvalue(), self.path.read_text(), self.seen, dict(TALLY)]
        self.base.close()
        return [x is None or x.tolist() for x in tensors], counts, drawn, written


def outcome(statements, backend, folder):
    source = "\n    ".join(["def step(w, x):", "global steps", "h = w.layer(x)", *statements])
    exec(f"{source}\n    return h.sin()", scope := {**globals(), "steps": 0})
    torch._dynamo.reset()
    world, step = World(folder), torch.compile(scope["step"], backend=backend)
    optimizer, losses = torch.optim.SGD(world.layer.parameters(), 0.1), []
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        warnings.catch_warnings(record=True, action="always") as warned,
    ):
        for _ in range(3):
            losses.append(step(world, torch.randn(3, 4)).sum())
            losses[-1].backward()
            optimizer.step()
    told = printed.getvalue(), [str(x.message) for x in warned].count("step")
    # As text, in which a NaN equals itself.
    return repr(([loss.item() for loss in losses], scope["steps"], told, world.state()))


def programs(count):
    """Between them, they have every effect."""
    dice = random.Random(0)
    shuffled = dice.sample(EFFECTS, len(EFFECTS))
    return [[*shuffled[at::count], dice.choice(EFFECTS)] for at in range(count)]


@pytest.mark.parametrize(
    ("statements", "backend"),
    [
        *((statements, "aot_eager") for statements in programs(15)),
        *(pytest.param(x, "inductor", marks=pytest.mark.slow) for x in programs(4)),
    ],
    ids=lambda x: x if isinstance(x, str) else "; ".join(x),
)
def test_a_random_program_ends_as_its_plain_run_does(statements, backend, tmp_path):
    counters.clear()
    plain = outcome(statements, backend, tmp_path)
    cleared = ("match", "benign") if counters["stats"]["unique_graphs"] else ("inconclusive",)
    with checking() as checker:
        assert outcome(statements, backend, tmp_path) == plain
    report = checker.report()
    # Inductor 2.13 gives wild gradients for a batch norm times a number from Python's generator.
    is_wild = re.search(r"\b(nan|inf)\b|\de\+\d\d", plain)
    assert report.verdict in (("fault",) if is_wild else cleared), str(report)
    assert report.calls == 3


def test_a_capture_that_cannot_be_checked_is_listed_with_its_line():
    batches = iter(torch.ones(2, 3))
    with checking() as checker:
        torch.compile(lambda: next(batches).sin(), backend="eager")()
    ((step, reason),) = [(x.step, x.reason) for x in checker.report().unchecked]
    assert "capture" in step and "draws from" in reason and "test_no_harm.py:" in reason


class Server(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.inbox, self.is_stopping = nn.Linear(4, 4), [], False

    def forward(self, x):
        return nn.functional.dropout(self.layer(x), 0.5, self.training)


@contextlib.contextmanager
def serving(server, draw):
    finished = threading.Event()

    def receive():
        while not finished.wait(0.0005):
            server.inbox.append(draws.append(draw()))

    draws, thread = [], threading.Thread(target=receive)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
    assert len(server.inbox) == len(draws) == len(set(draws)) > 0


@pytest.mark.parametrize("training", [False, True])
def test_another_thread_keeps_what_it_stores_and_draws(training):
    server = Server().train(training)
    compiled = torch.compile(server, backend="aot_eager")
    with checking() as checker:
        compiled(torch.ones(4))  # Dynamo itself rewinds the generator when it compiles
        with serving(server, lambda: torch.rand(1, dtype=torch.float64).item()):
            for _ in range(10):
                compiled(torch.ones(4)).sum().backward()
    assert checker.report().culprit is None


def test_checking_a_model_keeps_what_another_thread_stores_and_draws():
    with serving(server := Server().eval(), np.random.rand):
        assert tt.check(server, torch.ones(4), backend="fx").verdict == "match"


def test_checking_a_model_keeps_the_flag_of_a_signal_handler():
    server = Server().eval()

    @torch.compiler.disable
    def send(*_):
        signal.raise_signal(signal.SIGUSR1)

    server.register_forward_hook(send)
    before = signal.signal(signal.SIGUSR1, lambda *_: setattr(server, "is_stopping", True))
    try:
        tt.check(server, torch.ones(4), backend="fx")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert server.is_stopping


@pytest.mark.parametrize("statement", EFFECTS)
def test_checking_a_model_leaves_no_effect(statement, tmp_path):
    if statement.startswith(("w.log", "w.seen +=", "h.sum")):  # output, and Python of its own
        statement = "pass"
    source = f"def step(x):\n    global steps\n    h = w.layer(x)\n    {statement}\n    return h"
    before, x = World(tmp_path).state(), torch.ones(3, 4)
    exec(source, scope := {**globals(), "steps": 0, "w": World(tmp_path)})
    with warnings.catch_warnings(action="ignore"):
        report = tt.check(scope["step"], x, backend="fx", backward=True)
    assert (scope["w"].state(), scope["steps"]) == (before, 0)
    assert report.verdict in ("match", "benign") or "was not run, since it" in str(report)


def test_ctrl_c_waits_until_the_model_is_put_back():
    class Table(dict):
        def clear(self):
            super().clear()
            signal.raise_signal(signal.SIGINT)

    def counted(x):
        table["calls"] = table["calls"] + torch.compiler.is_compiling()
        return x + 1

    table, before = Table(calls=0), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            tt.check(counted, torch.ones(2), backend="fx")
    finally:
        signal.signal(signal.SIGINT, before)
    assert table == {"calls": 0}


@pytest.mark.parametrize(
    ("module", "name"),
    [(capture, "Comparison"), (capture, "PythonCall"), (captured_graph, "Usual")],
)
def test_a_bug_of_ours_is_reported_and_the_program_goes_on(
    module, name, monkeypatch, internal_errors
):
    monkeypatch.setattr(module, name, None)
    with checking() as checker:
        assert torch.compile(lambda x: x * 2, backend="eager")(torch.ones(1)).item() == 2
    report = checker.report()
    assert report.verdict == "inconclusive" and "internal error" in str(report), str(report)
    assert "Traceback" in str(report) and "TypeError" in str(report)
    internal_errors.clear()
