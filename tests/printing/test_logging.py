"""Loggers decide at run time, and cost nothing while they are disabled."""

import functools
import logging
import warnings

import pytest
import torch
from printing.observe import Counting

import tensortap as tt

log = logging.getLogger("printing.test")


def records(caplog):
    return [record for record in caplog.records if not record.name.startswith("torch")]


def messages(caplog):
    return [record.getMessage() for record in records(caplog)]


class Counted:
    texts_made = 0

    def __repr__(self):
        Counted.texts_made += 1
        return "counted"


def test_a_disabled_logger_formats_nothing_and_follows_its_level(caplog):
    def program(x, counted):
        log.debug("%s %s", counted, x * 2)
        return x + 1

    backend = Counting()
    compiled = tt.compile(program, backend=backend, fullgraph=True)
    Counted.texts_made = 0
    with caplog.at_level(logging.INFO, log.name):
        compiled(torch.ones(1), Counted())
    assert Counted.texts_made == 0
    assert "tensortap" not in backend.graphs[0].code

    for level in (logging.DEBUG, logging.INFO, logging.DEBUG):
        with caplog.at_level(level, log.name):
            compiled(torch.ones(1), Counted())
    assert messages(caplog) == ["counted tensor([2.])"] * 2
    assert len(backend.graphs) == 2


def test_a_repr_runs_once_per_print_and_never_while_compiling(capsys):
    def program(x, counted):
        print(f"{counted}".upper(), counted)
        return x + 1

    Counted.texts_made = 0
    tt.compile(program, backend="eager", fullgraph=True)(torch.ones(1), Counted())
    assert (Counted.texts_made, capsys.readouterr().out) == (2, "COUNTED counted\n")


def test_a_record_keeps_its_arguments(caplog):
    def program(x):
        log.warning("%s", x, extra={"step": 3})
        return x.add_(1)

    tt.compile(program, backend="aot_eager", fullgraph=True)(torch.ones(1))
    (record,) = records(caplog)
    assert (record.msg, record.args[0].tolist(), record.step) == ("%s", [1], 3)


def test_a_method_that_a_library_adds_to_its_logger(caplog):
    class Library(logging.Logger):
        @functools.cache  # noqa: B019 - as libraries do it
        def warning_once(self, message):
            self.warning(message)

    logger = Library("library")
    logger.parent = log

    def program(x):
        logger.warning_once(f"slow path for {x.dtype}")
        return x + 1

    compiled = tt.compile(program, backend="eager", fullgraph=True)
    compiled(torch.ones(1))
    compiled(torch.ones(1))
    assert messages(caplog) == ["slow path for torch.float32"]


def test_functions_that_dynamo_is_told_to_ignore_stay_ignored(capsys):
    def program(x):
        print(x)
        return x + 1

    with torch._dynamo.config.patch(ignore_logging_functions={print}):
        tt.compile(program, backend="eager", fullgraph=True)(torch.ones(1))
    assert capsys.readouterr().out == ""


def test_warning_filters_apply_at_run_time():
    def program(x):
        warnings.warn("careful", RuntimeWarning, stacklevel=1)
        return x + 1

    compiled = tt.compile(program, backend="eager", fullgraph=True)
    with pytest.warns(RuntimeWarning, match="careful"):
        compiled(torch.ones(1))
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(3):
            compiled(torch.ones(1))
    assert len(shown) == 1
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        compiled(torch.ones(1))
