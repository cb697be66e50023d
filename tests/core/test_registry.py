"""What holds before any compiler is imported."""

import os

from watch.support import python

SWITCHES = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT")
PRINTING = f"""
import os, sys, tensortap
assert not {{"onnxruntime", "openvino"}} & set(sys.modules)
print(*map(os.environ.get, {SWITCHES}))
"""


def test_usage_data_is_off_unless_the_user_has_chosen():
    unset = {key: value for key, value in os.environ.items() if key not in SWITCHES}
    assert python("-c", PRINTING, env=unset).stdout == "1 1\n"
    assert python("-c", PRINTING, env={**unset, SWITCHES[0]: "0"}).stdout == "0 1\n"
