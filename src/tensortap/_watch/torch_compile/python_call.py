"""A call of the program's own Python, as the reference for what Dynamo captured of it."""

from __future__ import annotations

import collections
import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from tensortap._core import lines
from tensortap._core.results import Fact, Results
from tensortap._core.subject import Call
from tensortap._effects import places
from tensortap._effects.places import UNSET, Location
from tensortap._models.pytorch import facts, objects
from tensortap._models.pytorch.eager_call import EagerCall, EagerRun
from tensortap._models.pytorch.model import compiled_functions_in_eager, input_names
from tensortap._models.pytorch.run import named_outputs

_WHOLE: Any = object()


class _Entry(NamedTuple):
    """A variable, an attribute or an item that a run has assigned."""

    name: str
    place: Location
    key: Any
    old: Any


class PythonCall(EagerCall):
    """One call of a function or a module that the program has compiled."""

    trains = False

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._roots = [*zip(input_names(function, call), call.args, strict=True)]
        self._roots += [*call.kwargs.items(), ("", function)]
        named, module = list(self._roots), getattr(function, "__self__", function)
        if isinstance(module, torch.nn.Module):
            named += [*torch.nn.Module.named_parameters(module), *module.named_buffers()]
        self._entries: dict[int, list[_Entry]] = {}  # by the id of their run
        super().__init__(function, call, {id(value): name for name, value in reversed(named)})

    def held(self, argument: Any) -> Any:
        """No mode sees an autograd function, which must not be given the program's history."""
        is_computed = isinstance(argument, torch.Tensor) and argument.requires_grad
        is_computed = is_computed and not isinstance(argument, torch.nn.Parameter)
        return self.originals.of(argument) if is_computed else argument

    def around(self) -> contextlib.AbstractContextManager[Any]:
        return compiled_functions_in_eager()

    def outputs_in(self, returned: Any, run: EagerRun) -> dict[str, Any]:
        if run.guard and not hasattr(run, "results"):
            self._entries[id(run)] = list(_entries_in(run.guard.before))
        stored = (objects.named_leaves(x, entry.name) for entry, x in self._stored(run))
        tensors = {name: x for each in stored for name, x in each if isinstance(x, torch.Tensor)}
        # These come first, or they would count as views of entries that may be temporaries.
        outputs = named_outputs(returned)
        return {**outputs, **{name: x for name, x in tensors.items() if name not in outputs}}

    def facts_of(self, returned: Any, run: EagerRun) -> Results:
        stored = (
            (entry, "deleted" if x is UNSET else facts.text_of(x)) for entry, x in self._stored(run)
        )
        python = {f"the new value of {x.name}": Fact(text, is_minor=True) for x, text in stored}
        return {**dict(facts.of_structure(returned, "output")), **python}

    def _stored(self, run: EagerRun) -> Iterator[tuple[_Entry, Any]]:
        """What each of the run's entries holds now."""
        entries = self._entries[id(run)]
        held = places.state_of({entry.place: None for entry in entries})
        return ((entry, _item(held[entry.place], entry.key)) for entry in entries)

    def temporaries(self, run: EagerRun) -> tuple[str, ...]:
        """The names of entries in objects that the run made, though its guard could not tell."""
        left = [entry for entry, value in self._stored(run) if value is entry.old]
        left = [entry for entry in left if not _is_global(entry.place.owner)]
        known = {id(x) for _, x in objects.reachable(self._roots, self.names(run))} if left else ()
        return tuple(entry.name for entry in left if entry.place.address not in known)

    def names(self, run: EagerRun) -> set[str]:
        """Those that the code of a run uses, which is all that it can have read."""
        codes = run.guard.codes if run.guard else ()
        used = (x for code in codes for x in (code.co_name, *code.co_names, *code.co_consts))
        return {name for name in used if isinstance(name, str)}

    def variables(self, run: EagerRun) -> places.State:
        """What the run overwrote, and what its own code can have read of modules and classes."""
        codes, names = run.guard.codes if run.guard else {}, self.names(run)
        own = (each for each in codes.items() if lines.is_users(each[0].co_filename))
        found = [places.variable(held, x) for code, held in own for x in code.co_names if x in held]
        for place in found:
            owner = place.read()
            file = (
                getattr(inspect.getmodule(owner), "__file__", None) if _is_global(owner) else None
            )
            if file and lines.is_users(file):
                inner = (places.attribute(owner, x) for x in names & vars(owner).keys())
                found += [
                    x for x in inner if x and x not in found and not str(x.name).startswith("__")
                ]
        return {**places.state_of(found), **self.before}


def _is_global(owner: Any) -> bool:
    is_globals = type(owner) is dict and "__builtins__" in owner
    return is_globals or inspect.isclass(owner) or inspect.ismodule(owner)


def _entries_in(before: places.State) -> Iterator[_Entry]:
    counts = collections.Counter[str]()
    for place, old in before.items():
        now, owner = place.read(), place.owner
        title = (
            owner.__name__ if isinstance(owner, type | types.ModuleType) else type(owner).__name__
        )
        if place.name is None:
            keys = now if isinstance(now, dict) else range(len(now)) if type(now) is list else ()
            keys = () if isinstance(owner, set | bytearray) else keys
            paths = {key: f"a {title}[{facts.text_of(key)}]" for key in keys}
        else:
            paths = {_WHOLE: place.name if type(owner) is dict else f"{title}.{place.name}"}
        for key, path in paths.items():
            if _item(now, key) is not _item(old, key):
                counts[path] += 1
                yield _Entry(path + "'" * (counts[path] - 1), place, key, _item(old, key))


def _item(held: Any, key: Any) -> Any:
    try:
        return held if key is _WHOLE else held[key]
    except LookupError:
        return UNSET
