"""The operands of the instruction that a traced frame is about to run.

Python shows a trace function the instruction, but not the stack that it works on. That is read
here from the interpreter's own frame, whose layout is the same in CPython 3.11, 3.12 and 3.13.
"""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from types import FrameType
from typing import Any

IS_READABLE = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 14)
    and not any(map(sysconfig.get_config_var, ("Py_GIL_DISABLED", "Py_TRACE_REFS")))
)
_WORD = ctypes.sizeof(ctypes.c_void_p)


class _Frame(ctypes.Structure):
    """`_PyInterpreterFrame`. Its `slots` are the variables, and then the stack."""

    _fields_ = (
        ("pointers", ctypes.c_void_p * 8),
        ("flags", ctypes.c_int64),
        ("slots", ctypes.c_void_p * (1 << 20)),
    )


def _inside(frame: FrameType) -> _Frame:
    after_f_back = id(frame) + object.__basicsize__ + _WORD
    return _Frame.from_address(ctypes.c_size_t.from_address(after_f_back).value)


def _object_at(address: int) -> Any:
    return ctypes.cast(address, ctypes.py_object).value


def objects(frame: FrameType, slots: range) -> list[Any]:
    """Without the empty entry that a call may have. A variable of a closure is its cell."""
    return [_object_at(x) for x in _inside(frame).slots[slots.start : slots.stop] if x]


def id_if_unshared(frame: FrameType, slot: int) -> int | None:
    """The id of an object, if nothing but this slot refers to it."""
    address: int | None = _inside(frame).slots[slot]
    return address if address and ctypes.c_ssize_t.from_address(address).value == 1 else None


def replace_first(frame: FrameType, slots: range, value: object) -> None:
    """Put `value` in the place of the first of those `objects`."""
    inside = _inside(frame)
    at = next(at for at in slots if inside.slots[at])
    old = _object_at(inside.slots[at])
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    inside.slots[at] = id(value)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
