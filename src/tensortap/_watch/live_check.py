"""`check` on a running program: a watch whose reports go to a `Checker`."""

from __future__ import annotations

import dataclasses
import os
import pickle
import tempfile
import threading
from collections.abc import Callable

from tensortap._core import progress
from tensortap._core.outline import Moment
from tensortap._diagnose.checker import Checker
from tensortap._report.content import evidence_of, with_evidence
from tensortap._report.report import Report
from tensortap._watch.first_fault import FirstFault
from tensortap._watch.watch import Listener

_LENGTH = 8  # bytes, before each report of a child process


class LiveCheck(Listener):
    """The listener of such a watch. It narrows a fault as soon as the program is between calls.

    `between_calls` runs there too, and may end the program by raising. It is told whether the
    calls so far are over, which they are not while a backward pass may follow.
    """

    def __init__(self, checker: Checker, between_calls: Callable[[bool], None]) -> None:
        self.checker = checker
        self.first_fault = FirstFault()
        self._between_calls = between_calls
        self._fault: tuple[Moment, Report] | None = None  # until it is narrowed
        self._process, self._lock = os.getpid(), threading.RLock()
        # Forked children, such as the workers of a data loader, add their reports to it.
        self._relay, self._relayed = tempfile.TemporaryFile("a+b", 0), 0  # noqa: SIM115

    def begun(self, moment: Moment) -> None:
        if moment.call.bit_count() <= 1 and os.getpid() == self._process:
            progress.announce(f"judging call {moment.call}, of {moment.function}")

    def judged(self, moment: Moment, report: Report, earlier: Report | None) -> None:
        if os.getpid() != self._process:
            scope = ("In a process that the script forked.", *evidence_of(report).scope)
            plain = with_evidence(report, scope=scope, rows=(), save_repro=None)
            entry = pickle.dumps((moment, plain, earlier is None))
            self._relay.write(len(entry).to_bytes(_LENGTH) + entry)
            return
        self.checker.take(report, moment.call, moment.function, is_new=earlier is None)
        if report.culprit and not self._fault and not (earlier and earlier.culprit):
            self._fault = moment, report

    def between_calls(self, is_over: bool) -> None:
        if os.getpid() == self._process:
            with self._lock:  # other threads wait here, and do not train on
                self.catch_up()
                self._between_calls(is_over)

    def catch_up(self) -> None:
        """Bring `checker` up to date."""
        if os.fstat(self._relay.fileno()).st_size > self._relayed:
            self._read_relay()
        if self._fault:
            (moment, report), self._fault = self._fault, None
            narrowed = self.first_fault.narrowed(self.checker, moment.call, moment.function)
            if narrowed is None:
                warning = f"The fault was not narrowed, since {self.first_fault.why_not}."
                narrowed = dataclasses.replace(report, warnings=(*report.warnings, warning))
                narrowed = with_evidence(narrowed, save_repro=None)
            self.checker.blame(narrowed, moment.call, moment.function)

    def _read_relay(self) -> None:
        file = self._relay.fileno()
        while length := int.from_bytes(os.pread(file, _LENGTH, self._relayed)):
            if len(entry := os.pread(file, length, self._relayed + _LENGTH)) < length:
                return
            self._relayed += _LENGTH + length
            moment, report, is_new = pickle.loads(entry)
            self.checker.take(report, moment.call, moment.function, is_new)

    def turn_to(self, checker: Checker) -> Checker:
        """Give the calls from now on to another checker, and return the one so far."""
        self.catch_up()
        self.first_fault.is_taken = False
        self.checker, done = checker, self.checker
        return done

    def close(self) -> None:
        self._relay.close()

    def warn(self, text: str) -> None:
        self.checker.warn(text)
