"""Printing and logging inside `torch.compile`, at run time and at compile time.

`hooks` joins Dynamo's bytecode tracer when the backend is ours. While it traces, `formatting`
turns text that depends on run-time values into a `recipe`, and `output` turns each print into one
ordered operator (`emit`), which `runtime` carries out with Python's own functions.
"""

from tensortap._torch import compat

compat.require("printing")
