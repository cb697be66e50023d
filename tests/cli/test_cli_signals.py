"""Each signal reaches the handler of a checked script once."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cli.command import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there is it a second process")
ECHO = """\
import os, signal, sys
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], lambda number, _: os.write(2, b"%d\\n" % number))
print("ready")
sys.stdin.read()
"""


def start(*numbers):
    Path("echo.py").write_text(ECHO)
    job = subprocess.Popen(
        command("check", "echo.py", "--", *(number.name for number in numbers)),
        start_new_session=True,
        # Started in the background, the tests hand down a SIGINT that is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert job.stderr.readline() == "ready\n"
    return job


def test_to_the_group_or_to_the_command_alone():
    names = ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM", "WINCH", "RTMIN")
    numbers = [signal.Signals[f"SIG{name}"] for name in names]
    with start(*numbers, signal.SIGRTMAX) as job:
        for number in numbers:
            for send in (os.kill, os.killpg, os.killpg):
                send(job.pid, number)
                assert int(job.stderr.readline()) == number
        os.kill(job.pid, signal.SIGRTMAX)  # any echo would be passed on before this one
        assert int(job.stderr.readline()) == signal.SIGRTMAX
        job.communicate()
    assert job.returncode == 3


def test_one_without_a_handler_is_not_called_a_crash():
    with start() as job:
        job.send_signal(signal.SIGUSR1)
        assert (job.stderr.read(), job.wait()) == ("", 128 + signal.SIGUSR1)
