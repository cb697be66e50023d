"""Stopping a run of Python code just before it has an effect, and noting what it overwrites."""

from __future__ import annotations

import collections
import functools
import inspect
import logging
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np

from tensortap._core import errors, lines
from tensortap._core.records import Line
from tensortap._effects import instructions, natives, places, process, stack, tracing
from tensortap._effects.instructions import Instruction
from tensortap._effects.natives import NativeCall
from tensortap._effects.places import Location

_CACHED = type(functools.cache(print))
_LOGGING = logging.Logger.handle.__code__
_SEEN_BY_OTHERS = "changes {} while other threads could see that"


class Effect(BaseException):
    """A run was about to do what cannot be taken back. Not an Exception, which a model may catch.

    The message completes "..., since it".
    """


class Guard(tracing.InstructionTracer):
    """The guard of a run that the program around it must not notice.

    `before` has what the run overwrote in objects that it did not make, for the caller to restore.
    Any other effect raises `Effect` before it happens, and so does such a write unless
    `may_write`. What the run would print, log or warn of is dropped.
    """

    def __init__(self, may_write: bool) -> None:
        super().__init__()
        self.before: dict[Location, Any] = {}
        self.codes: dict[CodeType, dict[str, Any]] = {}  # that ran, each with its globals
        self.may_write = may_write
        self._made: set[int] = set()  # an id that is used again is that of a new object too
        self._constructed: object = None
        self._caching: FrameType | None = None  # it has called a function that caches its result
        self._effect: Effect | None = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not stack.IS_READABLE:
            raise Effect("cannot be followed on this build of Python")
        with process.signals_deferred(), process.without_collections():
            try:
                return self.run(function, args, kwargs)
            finally:
                effect, self._effect, self._caching = self._effect, None, None
                if effect:  # the model may have caught it
                    raise effect

    def refuse(self, action: str, is_lasting: bool = False) -> None:
        """Raise `Effect`. An action `is_lasting` unless it is only one that cannot be followed."""
        if self._effect is None:
            frames = (Line(frame.f_code.co_filename, at) for frame, at in tracing.model_frames())
            place = lines.from_stack(frames)[:1]
            self._effect = Effect("".join([action, *(f" ({line})" for line in place)]))
        raise self._effect

    def is_own(self, value: Any) -> bool:
        """Whether the run has made an object, so that writing to it concerns nobody else."""
        return id(value) in self._made

    def allows(self, native: NativeCall) -> bool:
        return native.only_computes

    def entering(self, frame: FrameType, is_followed: bool) -> None:
        code = frame.f_code
        if code is _LOGGING:  # by a way that no followed call has shown, as through `map`
            callers = (caller for caller, _ in traceback.walk_stack(frame))
            if self.follows(next(x for x in callers if x.f_globals is not vars(logging))):
                self.refuse("logs")
        if not is_followed:
            return
        self.codes[code] = frame.f_globals
        slots = instructions.made_for_a_call(code)
        made = [value for at in slots for value in stack.objects(frame, range(at, at + 1))]
        if code.co_name == "__init__" and code.co_argcount:
            (first,) = stack.objects(frame, range(1))
            first = first.cell_contents if code.co_varnames[0] in code.co_cellvars else first
            if type(first) is self._constructed:
                made, self._constructed = [*made, first], None
        self._made.update(map(id, made))

    def executing(self, frame: FrameType) -> None:
        if (instruction := instructions.of(frame.f_code).get(frame.f_lasti)) is None:
            return
        if frame is self._caching:
            self._caching = None
        if instruction.made is not None and (
            address := stack.id_if_unshared(frame, instruction.made)
        ):
            self._made.add(address)
        try:
            if instruction.kind:
                self._check(frame, instruction, stack.objects(frame, instruction.operands))
        except Exception as error:
            self.refuse(f"could not be followed, for {errors.described(error)}")

    def _check(self, frame: FrameType, instruction: Instruction, operands: list[Any]) -> None:
        match instruction.kind:
            case "call":
                self._calling(frame, instruction.operands, operands[0], operands[1:])
            case "unpacking call":
                callee, args, *keywords = operands
                self._iterating(args)
                given = [*(args if type(args) in (tuple, list) else ())]
                given += [value for each in keywords for value in each.values()]
                self._calling(frame, instruction.operands, callee, given)
            case "attribute":
                self.assigning(operands[0], instruction.name)
            case "global":
                self._save(places.variable(frame.f_globals, instruction.name))
            case "cell":
                self.assigning(operands[0], "cell_contents")
            case "item":
                self._using(operands[0], "__setitem__")
            case "read item" if issubclass(type(operands[0]), collections.defaultdict):
                if operands[1].__hash__ and not dict.__contains__(*operands):
                    self._writing(operands[0])
            case "in place":
                self._iterating(operands[1])
                if issubclass(type(operands[0]), (*places.CONTAINERS, np.ndarray)):
                    self._writing(operands[0])
            case "enter":
                self._using(operands[0], "__exit__")
                is_lock = type(operands[0]).__module__ == "_thread" and not self.is_own(operands[0])
                if is_lock and not self.may_write:
                    self.refuse("takes a lock that other threads may wait for")
            case "iterate":
                self._iterating(operands[0])
            case "namespace" if self.is_own(operands[0]):
                self._made.add(id(getattr(operands[0], "__dict__", None)))
            case "loop" if self._effect and not lines.is_plumbing(frame.f_code.co_filename):
                raise self._effect  # or a loop that skips errors would never end

    def _calling(self, frame: FrameType, slots: range, callee: Any, given: Sequence[Any]) -> None:
        if natives.is_output(callee):
            self._require_uncached("prints or logs")
            stack.replace_first(frame, slots, _nothing)
        elif type(callee) is _CACHED:
            self._caching = self._caching or frame
        else:
            if issubclass(type(callee), type):
                self._constructed = callee
            for native in natives.natives_in(callee, given):
                self._running(native)

    def _running(self, native: NativeCall) -> None:
        if not self.allows(native):
            self.refuse(f"calls {native}", is_lasting=True)
        if native.assigned:
            self.assigning(*native.assigned)
        for value in native.written:
            self._writing(value)
        for value in native.consumed:
            self._iterating(value)
        for inner in native.called:
            if not self.allows(inner) or inner.may_change_arguments:
                self.refuse(f"calls {inner} through {native}")

    def _using(self, value: Any, name: str) -> None:
        """An instruction calls a special method."""
        if method := inspect.getattr_static(type(value), name, None):
            for native in natives.natives_in(method, [value]):
                self._running(native)

    def _iterating(self, value: Any) -> None:
        step = getattr(type(value), "__next__", None)
        if step and type(step) is not types.FunctionType and not self.is_own(value):
            self.refuse(f"draws from a {type(value).__name__}", is_lasting=True)

    def assigning(self, owner: Any, name: str) -> None:
        if self.is_own(owner):
            return
        descriptor = inspect.getattr_static(type(owner), name, None)
        if isinstance(descriptor, property) and type(descriptor.fset) is types.FunctionType:
            return
        self._save(places.attribute(owner, name), f"{name} of a {type(owner).__name__}")

    def _writing(self, owner: Any) -> None:
        while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
            owner = owner.base
        is_mapped = isinstance(owner, np.memmap)
        if is_mapped or not self.is_own(owner):
            self._save(None if is_mapped else places.contents(owner), f"a {type(owner).__name__}")

    def _save(self, place: Location | None, what: str = "") -> None:
        if place in self.before:
            return
        if place is None:
            self.refuse(f"changes {what}")
            return
        what = what or str(place.name)
        if not (self.may_write or isinstance(place.owner, threading.local)):
            self.refuse(_SEEN_BY_OTHERS.format(what))
        self._require_uncached(f"changes {what}")
        self.before[place] = place.read()

    def _require_uncached(self, action: str) -> None:
        """The real run would find the result in the cache, and never do that."""
        if self._caching:
            self.refuse(f"{action} in a function that is cached")


def _nothing(*_: object, **__: object) -> None:
    """What runs in the place of `print`."""
