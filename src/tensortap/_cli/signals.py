"""Passing signals on to the worker, so that each reaches it once.

A signal to the process group, such as Ctrl-C, reaches the worker by itself. One to the supervisor's
pid does not. Nothing in a signal tells the two apart, so a third process stays in the group as a
witness: what it got too was sent to all.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import warnings
from collections.abc import Iterator, Mapping, Sequence

_PR_SET_PDEATHSIG = 1
_SPREAD_SECONDS = 0.05  # a scheduler signals the processes of a job one after the other
_POLL_SECONDS = 1.0


def _taken() -> set[signal.Signals]:
    """All but those with which the terminal stops a job in the background."""
    return {*signal.valid_signals()} - {signal.SIGTTIN, signal.SIGTTOU}


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Signals wait in this block. A worker leaves it with the handlers of a plain `python`."""
    supervisor, before = os.getpid(), signal.pthread_sigmask(signal.SIG_BLOCK, _taken())
    try:
        yield
    finally:
        while os.getpid() == supervisor and signal.sigtimedwait(_taken(), 0):
            pass  # they were meant for a worker that has ended
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def fork() -> int:
    """The child does not outlive this process."""
    with warnings.catch_warnings():
        # The only other threads are those of NumPy's BLAS, which stops them before a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if not child:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return child


def relay_until_exit(worker: int) -> int:
    """The worker's exit code, which is negative for a signal. Signals must be `held`."""
    with contextlib.closing(_Witness()) as witness:
        while True:
            changed, status = os.waitpid(worker, os.WNOHANG | os.WUNTRACED)
            if changed and not os.WIFSTOPPED(status):
                return os.waitstatus_to_exitcode(status)
            if changed and os.WSTOPSIG(status) == signal.SIGTSTP:  # the shell waits for us to stop
                signal.raise_signal(signal.SIGTSTP)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
            got = signal.sigtimedwait(_taken(), _POLL_SECONDS)
            if got and got.si_signo != signal.SIGCHLD:
                _relay(got.si_signo, got.si_pid, worker, witness)


def run_and_relay(command: Sequence[str], variables: Mapping[str, str]) -> int:
    """The exit code of a new process, where there is no fork. Ctrl-C reaches it by itself."""
    with subprocess.Popen(command, env={**os.environ, **variables}, close_fds=False) as worker:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (x for x in signal.Signals if x.name[3:] in ("HUP", "TERM", "USR1", "USR2")):
            signal.signal(number, lambda number, _: worker.send_signal(number))
        return worker.wait()


def _relay(number: int, sender: int, worker: int, witness: _Witness) -> None:
    if witness.sender_of(number) == sender and os.getpgid(worker) == os.getpgrp():
        # One that followed closely may have merged with this one in the witness.
        while signal.sigtimedwait([number], 0):
            witness.sender_of(number)
    else:
        os.kill(os.getppid() if sender == worker else worker, number)


class _Witness:
    """A process that leaves its signals waiting until it is asked about one."""

    def __init__(self) -> None:
        self._line, theirs = socket.socketpair()
        self._process = fork()
        if not self._process:
            try:
                while asked := theirs.recv(1):
                    got = signal.sigtimedwait([asked[0]], _SPREAD_SECONDS)
                    theirs.send(str(got.si_pid if got else -1).encode())
            finally:
                os._exit(0)
        theirs.close()

    def sender_of(self, number: int) -> int:
        """The process that sent it this signal, or -1."""
        try:
            self._line.send(bytes([number]), socket.MSG_NOSIGNAL)
            return int(self._line.recv(32) or -1)
        except ConnectionError:  # it was killed, and a signal had better come twice than never
            return -1

    def close(self) -> None:
        self._line.close()
        os.kill(self._process, signal.SIGKILL)
        os.waitpid(self._process, 0)
