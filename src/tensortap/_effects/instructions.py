"""The instructions of a function that may have an effect, in the same terms on every Python."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal[
    "attribute", "call", "cell", "enter", "global", "in place", "item", "iterate", "loop",
    "namespace", "read item", "unpacking call",
]  # fmt: skip

# With how many entries of the stack each works on, where that is fixed.
_KINDS: dict[str, tuple[Kind, int]] = {
    "BEFORE_WITH": ("enter", 1),
    "BINARY_SUBSCR": ("read item", 2),
    "JUMP_BACKWARD": ("loop", 0),
    "STORE_SLICE": ("item", 3),
    **{f"{verb}_ATTR": ("attribute", 1) for verb in ("STORE", "DELETE")},
    **{f"{verb}_DEREF": ("cell", 0) for verb in ("STORE", "DELETE")},
    **{f"{verb}_GLOBAL": ("global", 0) for verb in ("STORE", "DELETE")},
    **{f"{verb}_SUBSCR": ("item", 2) for verb in ("STORE", "DELETE")},
    **dict.fromkeys(("CONTAINS_OP", "FOR_ITER", "GET_YIELD_FROM_ITER"), ("iterate", 1)),
    **dict.fromkeys(("LIST_EXTEND", "SET_UPDATE", "UNPACK_EX", "UNPACK_SEQUENCE"), ("iterate", 1)),
}
_MAKING = ("BINARY_", "BUILD_", "CALL", "GET_", "MAKE_FUNCTION")
_ENDING = ("JUMP_BACKWARD", "JUMP_FORWARD", "RAISE", "RERAISE", "RETURN_CONST", "RETURN_VALUE")


class Instruction(NamedTuple):
    kind: Kind | None
    operands: range  # the slots of the frame that it works on
    name: Any
    made: int | None  # the slot in which the instruction before it may have left a new object


@functools.lru_cache(4096)
def of(code: CodeType) -> dict[int, Instruction]:
    """By the offset at which a trace function meets each."""
    bottom = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    depths = depths_in(code)
    found, previous, start = {}, "", None
    for each in (each for each in dis.get_instructions(code) if each.offset in depths):
        start = each.offset if start is None else start
        if each.opname == "EXTENDED_ARG":
            continue
        (kind, count), top = _classified(each, code), bottom + depths[each.offset]
        made = top - 1 if previous.startswith(_MAKING) and top > bottom else None
        slots = range(each.arg or 0, (each.arg or 0) + 1) if kind == "cell" else None
        if kind or made is not None:
            found[start] = Instruction(kind, slots or range(top - count, top), each.argval, made)
        previous, start = each.opname, None
    return found


def depths_in(code: CodeType) -> dict[int, int]:
    """The depth of the stack before each instruction that can be reached, by its offset."""
    bytecode = dis.Bytecode(code)
    listed, depths = list(bytecode), {}
    positions = {each.offset: at for at, each in enumerate(listed)}
    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((x.target, x.depth + x.lasti + 1) for x in handlers)]
    while pending:
        offset, depth = pending.pop()
        for each in itertools.islice(listed, positions[offset], None):
            if each.offset in depths:
                break
            depths[each.offset] = depth
            if each.opcode in dis.hasjrel:
                pending.append((each.argval, depth + _effect(each, jump=True)))
            if each.opname.startswith(_ENDING):
                break
            depth += _effect(each, jump=False)
    return depths


def _effect(each: dis.Instruction, jump: bool) -> int:
    """Python's own figure, but where that is not what the instruction does at run time."""
    figures = {"PRECALL": 0, "CALL": -1 - (each.arg or 0), "RETURN_GENERATOR": 1}
    return figures.get(each.opname, dis.stack_effect(each.opcode, each.arg, jump=jump))


def _classified(each: dis.Instruction, code: CodeType) -> tuple[Kind | None, int]:
    name, count = each.opname, each.arg or 0
    if name in ("CALL", "CALL_KW"):
        return "call", count + 2 + (name == "CALL_KW")
    if name == "CALL_FUNCTION_EX":
        return "unpacking call", 3 + count % 2
    if name == "BINARY_OP" and each.argrepr.endswith("="):
        return "in place", 2
    if name == "LOAD_ATTR" and each.argval == "__dict__":
        return "namespace", 1
    if name == "RETURN_VALUE" and code.co_name == "__iter__":  # native code may go on to use it
        return "iterate", 1
    if sys.version_info < (3, 12) and name.startswith("POP_JUMP_BACKWARD"):
        return "loop", 0
    return _KINDS.get(name, (None, 0))


@functools.lru_cache(4096)
def made_for_a_call(code: CodeType) -> list[int]:
    """The slots of the variables that start out as new objects: cells, and `**kwargs`."""
    names = list(dict.fromkeys([*code.co_varnames, *code.co_cellvars]))
    keywords = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    takes_keywords = bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return [*map(names.index, code.co_cellvars), *[keywords] * takes_keywords]
