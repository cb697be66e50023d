"""A guarded run leaves nothing behind: its writes are undone, and other effects never happen."""

import argparse
import asyncio
import collections
import concurrent.futures
import contextlib
import contextvars
import copy
import dataclasses
import dis
import functools
import heapq
import inspect
import io
import itertools
import logging
import operator
import os
import queue
import random
import signal
import sqlite3
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest

from tensortap._effects import instructions, places, process
from tensortap._effects.guard import Effect, Guard


class Slotted:
    __slots__ = ("count", "unset")


class World:
    """One of everything that holds state, under short names."""

    def __init__(self):
        self.a, self.o = argparse.Namespace(count=0), collections.OrderedDict(a=1, b=2)
        self.d, self.x, self.s = {"k": [0]}, [3, 1], {1}
        self.q, self.g = collections.deque([1], 2), collections.defaultdict(list)
        self.c, self.r, self.n = collections.Counter(), random.Random(0), np.zeros(4)
        self.m, self.k, self.t = types.ModuleType("m"), type("K", (), {"count": 0}), Slotted()
        self.m.count = self.t.count = count = 0
        self.queue = queue.Queue()
        exec("def tick():\n global count\n count += 1", vars(self.m))

        def tick():
            nonlocal count
            count += 1

        self.tick, self.ticks = tick, lambda: count

    def state(self):
        counts = [x.count for x in (self.a, self.m, self.k, self.t)]
        held = [list(self.o.items()), self.d, self.x, self.s, self.q, self.g, self.c]
        others = [self.r.getstate(), self.n.tolist(), self.ticks(), hasattr(self.t, "unset")]
        return copy.deepcopy([counts, held, others, list(vars(self)), list(vars(self.a))])


WRITES = [
    *(f"w.{owner}.count += 1" for owner in "amkt"),
    "w.t.unset = w.new = 1",
    "del w.a.count",
    "setattr(w.a, 'count', 5)",
    "object.__setattr__(w.a, 'count', 5)",
    "vars(w.a).update(count=5)",
    "w.m.tick()",
    "w.tick()",
    "w.o.move_to_end('a')",
    "w.d['k'][0] += 1",
    "w.d['k'] += [1]",
    "del w.d['k']",
    "dict.__setitem__(w.d, 1, 2)",
    "operator.setitem(*[w.d, 1, 2])",
    "w.x[:] = []",
    "w.x.sort(key=abs)",
    "add = w.x.append; add(1)",
    "functools.partial(w.x.append, 1)()",
    "heapq.heappush(w.x, 0)",
    "w.s |= {2}",
    "w.q.extend([2, 3])",
    "w.g['new']",
    "w.c.update('ab')",
    "w.r.randint(0, 9)",
    "w.r.gauss(0, 1)",
    "w.n[1:][0] = 1",
    "w.n += 1",
    "np.add(w.n, 1, out=w.n)",
    "w.n.fill(2)",
]


def function_of(statement):
    exec(
        f"def run(w):\n    {statement}",
        scope := {**globals(), "heapq": heapq, "operator": operator},
    )
    return scope["run"]


@pytest.mark.parametrize("statement", WRITES)
def test_a_write_is_undone_or_refused(statement):
    world, run = World(), function_of(statement)
    before = world.state()
    with pytest.raises(Effect, match="other threads"):
        Guard(may_write=False).call(run, world)
    assert world.state() == before
    (guard := Guard(may_write=True)).call(run, world)
    assert guard.before
    places.restore(guard.before)
    assert world.state() == before


@dataclasses.dataclass
class Output:
    rows: list

    def __post_init__(self):
        self.count = len(self.rows)


def test_what_a_run_makes_is_its_own():
    @contextlib.contextmanager
    def noting(log):
        log.append("in")
        yield

    def compute(**keywords):
        total, log, table = 0, [], {}

        def add(x):
            nonlocal total
            total += x

        with noting(log), threading.Lock():
            for key, x in zip("ab", (x for x in range(2)), strict=True):
                table[key] = add(x + keywords.pop("shift", 0))
        array = np.zeros(2)
        array[0] = total
        output = copy.copy(Output([*map(str, table), *itertools.islice(log, 1)]))
        output.rows += array.tolist()
        return output

    guard = Guard(may_write=False)
    assert guard.call(compute, shift=2).rows == ["a", "b", "in", 3, 0] and not guard.before


class Loader:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize(
    "statement",
    [
        "next(w)",
        "w.__next__()",
        "a, *b = w",
        "[x for x in w]",
        "[*w]",
        "max(*w)",
        "1 in w",
        "list(zip(w))",
        "list(Loader(w))",
        "list(map(next, [w]))",
    ],
)
@pytest.mark.parametrize("make", [iter, lambda items: (x for x in items)])
def test_an_iterator_is_not_advanced(statement, make):
    batches = make([0, 1])
    with pytest.raises(Effect):
        Guard(may_write=True).call(function_of(statement), batches)
    assert list(batches) == [0, 1]


@pytest.mark.parametrize(
    "statement",
    [
        "open(w.path, 'a')",
        "w.path.write_text('')",
        "os.mkdir(w.path)",
        "w.file.write('a')",
        "list(map(w.file.write, 'a'))",
        "with w.file: pass",
        "w.base.execute('insert into t values (1)')",
        "w.simple.put(1)",
        "w.mapped[0] = 1",
        "threading.Thread(target=w.simple.put, args=[1]).start()",
        "np.random.rand()",
        "os.environ['TENSORTAP_TEST'] = '1'",
    ],
)
def test_an_effect_outside_python_never_happens(statement, tmp_path):
    world = argparse.Namespace(path=tmp_path / "new", file=io.StringIO())
    world.base, world.simple = sqlite3.connect(":memory:"), queue.SimpleQueue()
    world.mapped = np.memmap(tmp_path / "mapped", mode="w+", shape=2)
    world.base.execute("create table t (x)")
    drawn = np.random.get_state()[2]
    with pytest.raises(Effect):
        Guard(may_write=True).call(function_of(statement), world)
    assert not (world.path.exists() or world.file.getvalue() or world.base.total_changes)
    assert world.simple.empty() and not world.mapped.any() and np.random.get_state()[2] == drawn
    assert "TENSORTAP_TEST" not in os.environ
    world.base.close()


def test_code_that_catches_the_refusal_is_guarded_still(tmp_path):
    log = []

    def stubborn():
        while True:
            try:
                open(tmp_path / "first", "w").close()
            except BaseException:
                continue
            finally:
                log.append("left")
                (tmp_path / "second").touch()

    def quiet():
        with contextlib.suppress(BaseException):
            stubborn()

    tracer, guard = sys.gettrace(), Guard(may_write=True)
    with pytest.raises(Effect, match=r"calls io.open \(test_guard.py:"):
        guard.call(quiet)
    places.restore(guard.before)
    assert not (log or any(tmp_path.iterdir())) and sys.gettrace() is tracer


def test_output_is_dropped_and_still_comes_from_the_real_run(capsys, caplog):
    logger = logging.getLogger("model")
    warn_once = functools.cache(lambda text: logger.warning(text))

    def talk():
        print("printed", end="")
        logger.error("logged")
        logging.warning(*["logged"])
        warnings.warn("warned", stacklevel=1)

    with warnings.catch_warnings(action="error"):
        Guard(may_write=False).call(talk)
    for refused in (lambda: warn_once("once"), lambda: list(map(logger.error, "a"))):
        with pytest.raises(Effect):
            Guard(may_write=True).call(refused)
    warn_once("once")
    assert (capsys.readouterr().out, caplog.messages) == ("", ["once"])


def test_a_context_variable_keeps_its_value():
    variable = contextvars.ContextVar("variable", default=0)
    Guard(may_write=False).call(variable.set, 1)
    assert variable.get() == 0


def test_a_signal_handler_runs_afterwards_and_is_not_undone():
    received, send = [], functools.partial(signal.raise_signal, signal.SIGUSR1)
    before = signal.signal(signal.SIGUSR1, lambda *_: received.append(1))

    class Permissive(Guard):
        def allows(self, native):
            return True

    try:
        (guard := Permissive(may_write=True)).call(send)
    finally:
        signal.signal(signal.SIGUSR1, before)
    places.restore(guard.before)
    assert received == [1]


def test_a_thread_of_the_program_is_company():
    finished = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(finished.wait)
        assert not process.is_alone()
        finished.set()
        assert any(time.sleep(0.01) or process.is_alone() for _ in range(500))
        (thread := threading.Thread(target=lambda: time.sleep(0.2))).start()
        assert not process.is_alone()
        thread.join()


@pytest.mark.parametrize("module", [argparse, asyncio.tasks, contextlib, dataclasses, inspect])
def test_the_depth_of_the_stack_is_known_at_each_instruction(module):
    pending = [compile(inspect.getsource(module), "", "exec")]
    for code in pending:
        pending += filter(inspect.iscode, code.co_consts)
        depths = instructions.depths_in(code)
        assert min(depths.values()) >= 0 and max(depths.values()) <= code.co_stacksize
        returns = (x.offset for x in dis.get_instructions(code) if x.opname == "RETURN_VALUE")
        assert {depths.get(offset, 1) for offset in returns} <= {1}
