"""A part of a model as Python text, which is both what is probed and what is handed over."""

from __future__ import annotations

import copy
import functools
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves

from tensortap._compilers.dynamo.compiled import MakeBackend, run_once
from tensortap._compilers.dynamo.fragments import data, eager, unread
from tensortap._compilers.dynamo.history import History
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error
from tensortap._core.experiments import Code, Fragments, WrongResult
from tensortap._core.graph import Operation
from tensortap._core.results import Fact, Reference
from tensortap._core.subject import Call
from tensortap._models.pytorch import code, facts, flags
from tensortap._models.pytorch.model import TorchModel
from tensortap._models.pytorch.run import Run
from tensortap._numerics import results
from tensortap._numerics.comparison import Comparison
from tensortap._torch.tensors import is_on_gpu

_RUN = """\
{autocast}def run(function, call=-1):
    {unpack} = load(call)
    torch.manual_seed(0)
    with torch.set_grad_enabled({backward}):
        output = {call}
{backward_pass}    return {result}


expected = run(model)
{compiling}"""
_BACKWARD_PASS = """\
    roots = [x for x in output if torch.is_tensor(x) and x.requires_grad]
    torch.autograd.backward(roots, [torch.randn(root.shape).to(root) for root in roots])
"""
_EAGERS_DRAWS = "torch._inductor.config.fallback_random = True  # the same numbers as in eager"
RESERVED = ("call", "function", "load", "model", "output", "roots", "use")


@dataclass(frozen=True)
class PythonFragment:
    """The text of a function `model`, which takes `inputs` and returns a tuple."""

    imports: Sequence[str]
    definitions: Sequence[str]  # that of `model` comes last
    inputs: Mapping[str, Any]
    # Gives the statements that a script needs before it, and that have run in this process.
    preamble: Callable[[], Sequence[str]] = tuple
    earlier: Sequence[Sequence[Any]] = ()  # the inputs of the calls to make first


class PythonFragments(Fragments):
    """`Fragments` that are spelled as Python."""

    _runner: FragmentRunner

    @abstractmethod
    def _fragment(self, operations: Sequence[Operation]) -> PythonFragment: ...

    def probe(self, operations: Sequence[Operation]) -> WrongResult | None:
        return self._runner.probe(self._fragment(operations))

    def prober(self, operations: Sequence[Operation]) -> Callable[[MakeBackend], bool]:
        """What tells whether one fragment is right under another back end."""
        fragment = self._fragment(operations)
        return lambda make: self._runner.under(make).probe(fragment) is None


@dataclass(frozen=True)
class FragmentRunner:
    """The settings of the whole model's compile, with which a fragment is probed.

    Given a `crash`, a fragment is wrong only if it crashes like that.
    """

    backend: MakeBackend
    backend_name: str
    keywords: Mapping[str, Any]
    backward: bool
    crash: Crash | None = None
    # Gives the `TorchModel.use` for some inputs, or None if they cannot show the fault.
    use_for: Callable[[Sequence[Any]], str | None] | None = None
    title: ClassVar[str] = "torch.compile"

    def under(self, backend: MakeBackend) -> FragmentRunner:
        settings = self.backend_name, self.keywords, self.backward, self.crash, self.use_for
        return FragmentRunner(backend, *settings)

    def run(self, history: History) -> Run:
        return run_once(history, self.keywords, self.backend)

    def reference_for(self, model: TorchModel, actual: Run, own: Run) -> Reference:
        return model.reference_for(actual.draws, own)

    def compiling(self) -> str:
        """Python that makes `compiled` out of `model`."""
        backend = {} if self.backend_name == "inductor" else {"backend": self.backend_name}
        keywords = (
            f"{key}={code.literal(x, str)}" for key, x in {**self.keywords, **backend}.items()
        )
        return f"compiled = torch.compile({', '.join(['model', *keywords])})"

    def probe(self, fragment: PythonFragment) -> WrongResult | None:
        with eager.defined([*fragment.imports, *fragment.definitions]) as module:
            first, *later = (
                TorchModel(module.model, Call(tuple(inputs)), self.backward, True, "fragment")
                for inputs in (*fragment.earlier, fragment.inputs.values())
            )
            first.use = self._use(fragment)
            if self.use_for and not first.use:
                return None
            history = History(first)
            history.shapes = None  # a script starts afresh
            for model in later:
                history.keep()
                history.model = model
            return self._probe(fragment, history)

    def _use(self, fragment: PythonFragment) -> str | None:
        return self.use_for(list(fragment.inputs.values())) if self.use_for else None

    def _probe(self, fragment: PythonFragment, history: History) -> WrongResult | None:
        model = history.model
        own, draws = model.reference(), model.surveyed.draws
        run = functools.partial(self.run, history)
        if self.crash:
            lines = functools.partial(self._code, fragment, "output", False)
            is_alike = self.crash.recurs_in(run)
            return WrongResult.of_crash(self.crash, self.title, lines) if is_alike else None
        # A script has no way to share Inductor's own random numbers, so a fragment draws eager's.
        with torch._inductor.config.patch({"fallback_random": True} if draws else {}):
            actual = run()
        comparison = Comparison(actual, self.reference_for(model, actual, own))
        for name in comparison.differing:
            if comparison.reference.reduced and comparison.is_allowed(
                comparison.measured(name, comparison.actual.get(name))
            ):
                continue
            found = results.mismatch_of(
                name, comparison.actual, comparison.expected, comparison.exact
            )
            if found and not comparison.doubt:
                got, want = actual.get(name), own.get(name, actual.get(name))
                return WrongResult(
                    found,
                    got,
                    want,
                    f"Under {self.title}, this function disagrees with eager PyTorch.",
                    lambda: self._code(fragment, _result(name, want, fragment), draws),  # noqa: B023
                )
        return None

    def _code(self, fragment: PythonFragment, result: str, draws: bool) -> Code:
        inputs, use = list(fragment.inputs), self._use(fragment)
        settings = [_EAGERS_DRAWS] if draws and self.backend_name == "inductor" else []
        gpus = [x.device for x in tree_leaves(dict(fragment.inputs)) if is_on_gpu(x)]
        settings += [*flags.statements(bool(gpus)), *flags.compiler_settings()]
        if (device := torch.get_default_device()).type != "cpu":
            settings.append(f'torch.set_default_device("{device}")')
        statements, loading = self._what_it_reads(fragment)
        parts = dict.fromkeys([*fragment.preamble(), *statements])
        imports = [part for part in parts if part.startswith(("import ", "from "))]
        definitions = ["\n".join(settings), *(part for part in parts if part not in imports), use]
        running = _RUN.format(
            autocast="".join(
                f'@torch.autocast("{device}", {dtype})\n'
                for device, dtype in flags.autocasts().items()
            ),
            unpack=code.tuple_of(inputs),
            backward=self.backward,
            call=f"{'use(function, ' if use else 'function('}{', '.join(inputs)})",
            backward_pass=_BACKWARD_PASS if self.backward and not use else "",
            result=result,
            compiling=self.compiling(),
        )
        calls = [f"run(compiled, {at})  # an earlier call" for at in range(len(fragment.earlier))]
        head = Code(
            ["", "\n\n\n".join(filter(None, definitions)), "", ""],
            [*fragment.imports, *imports],
            [f"torch {torch.__version__} ({_processor(gpus)})"],
        )
        ending = Code([*calls, "actual = run(compiled)"]).expecting(self.crash)
        return head + loading + Code(["", "", running]) + ending

    def _what_it_reads(self, fragment: PythonFragment) -> tuple[Sequence[str], Code]:
        """The definitions and the data of its script, without the settings that it does not use."""
        own = [*fragment.imports, *fragment.definitions]

        def copying(calls: Any) -> eager.Load:
            return lambda _: [copy.deepcopy(call) for call in calls]

        given = [*map(list, fragment.earlier), [*fragment.inputs.values()]]
        whole = eager.OriginalFragment(own, copying(given), self.backward)
        calls = unread.without_attributes(
            given, own, lambda x: whole.is_matched_by(own, copying(x))
        )
        needed, loading = data.function_giving(calls)
        taken = fragment.preamble()  # these have run, and would register their operators again
        texts = [x for x in dict.fromkeys([*needed, *fragment.definitions]) if x not in taken]
        load = functools.partial(data.as_loaded, calls)

        def is_harmless(changed: Sequence[str]) -> bool:
            return whole.is_matched_by([*fragment.imports, *changed], load)

        return unread.without_strings(texts, is_harmless), loading


def _result(name: str, value: Any, fragment: PythonFragment) -> str:
    """Python for a result, or for which inputs one shares its memory with."""
    if not isinstance(value, Fact):
        return _as_python(name)
    if not (value.about and name == facts.memory_name(value.about)):
        raise Error(f"a script cannot compare {name}")
    address = ".untyped_storage().data_ptr()"
    among = f"for x in {code.tuple_of(list(fragment.inputs))} if torch.is_tensor(x)"
    return f"[{_as_python(value.about)}{address} == x{address} {among}]"


def _as_python(result: str) -> str:
    return re.sub(r"\.(\d+)\b", r"[\1]", result)


def _processor(gpus: Sequence[torch.device]) -> str:
    if gpus and torch.cuda.is_available():
        return str(torch.cuda.get_device_name(gpus[0]))
    return str(torch.backends.cpu.get_cpu_capability())
