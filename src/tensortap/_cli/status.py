"""Exit statuses."""

from __future__ import annotations

from collections.abc import Mapping

from tensortap._report.content import Verdict

SUCCESS = 0
FAILED = 2  # bad usage or input, or the model did not run
OF_VERDICT: Mapping[Verdict, int] = {
    "match": SUCCESS,
    "benign": SUCCESS,
    "fault": 1,
    "diverged": 1,
    "crash": FAILED,
    "inconclusive": 3,
}


def killed_by(signal_number: int) -> int:
    """The status that a shell gives to a command that this signal ended."""
    return 128 + signal_number
