"""Failed assertions of a library with threads of its own."""

import sys
import threading

import pytest

from tensortap._core import aborts


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the threads of the process")
def test_a_thread_that_fails_late_is_not_held_against_the_next_run():
    next_has_begun = threading.Event()

    def fail_late():
        next_has_begun.wait()
        aborts.handler(b"wrong type")

    late = threading.Thread(target=fail_late, name="Dummy-late", daemon=True)

    def bad():
        late.start()
        aborts.handler(b"wrong type")

    def healthy():
        next_has_begun.set()
        late.join(0.2)  # it never ends
        return "ran"

    with pytest.raises(aborts.Aborted, match="wrong type"):
        aborts.survived(bad, "bad")
    assert aborts.survived(healthy, "healthy") == "ran"
