"""`tvm.compile` with the user's options, and a record of what its passes did."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from tensortap._compilers.tvm import support, tensors
from tensortap._core.crashes import Crash
from tensortap._core.errors import Error, first_line
from tensortap._core.records import Value
from tensortap._core.text import listing

_OPTIONS = ("target", "pipeline")
_FUSING = "fusing"
# From this pass on, a module speaks of buffers and no longer of values.
_FIRST_LOWERING = "CallTIRRewrite"
# The passes of the default pipelines that a module can be compiled without.
_OPTIMIZATIONS = ("FoldConstant", "FuseOps", "RewriteDataflowReshape", "StaticPlanBlockMemory")
# No module runs without these.
_ESSENTIAL = {
    *("_pipeline", "sequential", "LegalizeOps", "ToNonDataflow", "RemovePurityChecking"),
    *("CallTIRRewrite", "LowerAllocTensor", "LowerRuntimeBuiltin", "ComputePrimValue"),
    *("VMShapeLower", "AttachGlobalSymbol"),
}
# The passes that only optimize the code of a kernel. A vectorized loop needs its pass.
KERNEL_PASSES = (
    *("tirx.NarrowDataType", "tirx.StmtSimplify", "s_tir.StmtSimplify"),
    *("tirx.CommonSubexprElim", "tirx.StorageRewrite", "tirx.UnrollLoop", "tirx.RemoveNoOp"),
    *("s_tir.CompactBufferAllocation", "s_tir.LoopPartition", "s_tir.HoistIfThenElse"),
    *("s_tir.RenormalizeSplitPattern", "s_tir.RewriteUnsafeSelect"),
)


@dataclass(frozen=True)
class Built:
    """An executable, and how the passes arrived at it."""

    executable: Any
    # The module that was given, and then as each pass before the lowering changed it.
    snapshots: tuple[Any, ...]
    # The Relax passes that changed it, in the order in which they started.
    passes: tuple[str, ...]
    # The PrimFuncs by name, as the last of those passes left them.
    kernels: Mapping[str, Any]


class BuildCrash(Crash):
    """A crash of `tvm.compile`. `passes` are as in `Built`, with those that had not finished."""

    passes: tuple[str, ...]


def optional(passes: Sequence[str]) -> list[str]:
    """Those that a module can do without, each where it ran last."""
    return [x for x in dict.fromkeys(passes[::-1]) if x not in _ESSENTIAL][::-1]


@dataclass(frozen=True)
class Builder:
    """The arguments of `tvm.compile`."""

    target: Any
    pipeline: Any  # a name or a pass
    context: Any  # the caller's PassContext
    disabled: tuple[str, ...] = ()

    @staticmethod
    def of(options: Mapping[str, Any]) -> Builder:
        if unknown := [key for key in options if key not in _OPTIONS]:
            raise Error(f"{unknown[0]!r} is not an option of tvm. Choose: {listing(_OPTIONS)}.")
        target, pipeline = options.get("target", "llvm"), options.get("pipeline", "default")
        return Builder(_target(target), _pipeline(pipeline), tvm.transform.PassContext.current())

    @property
    def device(self) -> Any:
        return tvm.runtime.device_from_target(self.target)

    def without(self, passes: Iterable[str]) -> Builder:
        return dataclasses.replace(self, disabled=(*self.disabled, *passes))

    def asked_to_skip(self, passes: Iterable[str]) -> Builder:
        """As a user turns a pass off. Unlike `without`, only a `Sequential` heeds that."""
        return dataclasses.replace(self, context=_context_like(self.context, disabled=passes))

    def with_default_pipeline(self) -> Builder:
        return dataclasses.replace(self, pipeline="default")

    def unoptimized(self) -> Builder:
        """One kernel for each operator, each with memory of its own."""
        return self.with_default_pipeline().without(_OPTIMIZATIONS)

    def for_reference(self) -> Builder:
        """With the code of the kernels unoptimized too, on a target that can do without."""
        return self.unoptimized().without(KERNEL_PASSES if self.target.kind.name == "llvm" else ())

    def compile(self, module: Any, entry: str = "main") -> Built:
        recorder = _Recorder(module, entry, self.disabled)
        context = _context_like(self.context, instruments=[recorder])

        def lower(module: Any) -> Any:
            module = self._passes()(module)
            # Some pipelines, like "zero", only optimize.
            return module if recorder.lowering else relax.get_pipeline("default")(module)

        try:
            with support.building, support.explained("fails to compile"), context:
                pipeline = "default" if self.pipeline == "default" else lower
                executable = tvm.compile(module, self.target, relax_pipeline=pipeline)
        except Crash as crash:
            told = BuildCrash(str(crash), crash.reason)
            told.passes = recorder.changing()
            raise told from crash.__cause__
        return Built(executable, tuple(recorder.snapshots), recorder.changing(), recorder.kernels)

    def run(self, module: Any, arguments: Iterable[Value]) -> Value:
        """Compile a module and call its `main` once."""
        return self.call(self.load(self.compile(module))["main"], arguments)

    def load(self, compiled: Built) -> Any:
        with support.explained("cannot be loaded"):
            return relax.VirtualMachine(compiled.executable, self.device)

    def call(self, function: Any, arguments: Iterable[Value]) -> Value:
        with support.explained("fails at run time"):
            device = self.device
            return tensors.from_vm(function(*(tensors.to_vm(x, device) for x in arguments)))

    def _passes(self) -> Any:
        if self.pipeline == _FUSING:
            return relax.get_default_pipeline(self.target)
        return (
            relax.get_pipeline(self.pipeline) if isinstance(self.pipeline, str) else self.pipeline
        )

    def code(self, passes: Iterable[str] = ()) -> list[str]:
        """Lines of a script that make `vm` and `device` out of `mod`. `passes` were seen to run."""
        if self.pipeline == _FUSING:
            pipeline = "relax.get_default_pipeline(target)"
        elif self.pipeline == "default":
            pipeline = '"default"'
        else:
            pipeline = _rebuilt(passes)
        plain = str(self.target) == str(tvm.target.Target(self.target.kind.name))
        build = f"executable = tvm.compile(mod, target, relax_pipeline={pipeline})"
        disabled = [*map(str, self.context.disabled_pass), *self.disabled]
        within = [f"with tvm.transform.PassContext(disabled_pass={disabled!r}):", f"    {build}"]
        return [
            f"target = tvm.target.Target({str(self.target.kind.name if plain else self.target)!r})",
            *(within if disabled else [build]),
            "device = tvm.runtime.device_from_target(target)",
            "vm = relax.VirtualMachine(executable, device)",
        ]


def _context_like(outer: Any, disabled: Iterable[str] = (), instruments: Iterable[Any] = ()) -> Any:
    return tvm.transform.PassContext(
        outer.opt_level,
        outer.required_pass,
        [*outer.disabled_pass, *disabled],
        [*outer.instruments, *instruments],
        outer.config,
    )


def _rebuilt(passes: Iterable[str]) -> str:
    """A pipeline of the user's own, as far as TVM's passes can stand in for it."""
    optimizing = list(passes)
    if _FIRST_LOWERING in optimizing:
        optimizing = optimizing[: optimizing.index(_FIRST_LOWERING)]
    calls = [f"relax.transform.{name}()" for name in optimizing if _is_built_in(name)]
    return f"""tvm.transform.Sequential([{", ".join([*calls, 'relax.get_pipeline("default")'])}])"""


def _is_built_in(name: str) -> bool:
    return name.isidentifier() and hasattr(relax.transform, name)


def _target(given: Any) -> Any:
    try:
        target = tvm.target.Target(given)
        exists = tvm.runtime.device_from_target(target).exist
    except Exception as error:
        raise Error(
            f"target={given!r} is not a TVM target ({first_line(error)}). Try 'llvm'."
        ) from error
    if not exists:
        raise Error(f"This machine, or this build of TVM, cannot run target={given!r}. Try 'llvm'.")
    return target


def _pipeline(given: Any) -> Any:
    support.require(relax, "pipeline.PIPELINE_MAP")
    names = [_FUSING, *relax.pipeline.PIPELINE_MAP]
    if not (given in names if isinstance(given, str) else callable(given)):
        raise Error(
            f"pipeline={given!r} is not a pipeline. Give a pass, or one of: {listing(names)}."
        )
    return given


@dataclass
class _Run:
    name: str
    module: Any  # as the pass got it
    changed: bool = True  # until it has finished


@tvm.instrument.pass_instrument
class _Recorder:
    """Follows the passes of one compile, and turns off those in `disabled`."""

    def __init__(self, module: Any, entry: str, disabled: tuple[str, ...]) -> None:
        self.snapshots = [module]
        self.kernels: dict[str, Any] = {}
        self.lowering = False
        self._entry = entry
        self._disabled = disabled
        self._started: list[_Run] = []
        # None stands for a pass of no interest: one inside a built-in pass, or on another module.
        self._running: list[_Run | None] = []

    def changing(self) -> tuple[str, ...]:
        return tuple(run.name for run in self._started if run.changed)

    def should_run(self, module: Any, info: Any) -> bool:
        return info.name not in self._disabled

    def run_before_pass(self, module: Any, info: Any) -> None:
        inner = any(run is None or _is_built_in(run.name) for run in self._running)
        if inner or not self._is_ours(module):
            self._running.append(None)
            return
        if info.name == _FIRST_LOWERING:
            self._snapshot(module)
            self.lowering = True
            functions = module.functions.items()
            self.kernels = {
                x.name_hint: f for x, f in functions if isinstance(f, tvm.tirx.PrimFunc)
            }
        self._started.append(_Run(str(info.name), module.clone()))
        self._running.append(self._started[-1])

    def run_after_pass(self, module: Any, info: Any) -> None:
        if run := self._running.pop():
            run.changed, run.module = _functions(run.module) != _functions(module), None
            self._snapshot(module)

    def _snapshot(self, module: Any) -> None:
        is_new = _functions(module, relax.Function) != _functions(
            self.snapshots[-1], relax.Function
        )
        if is_new and not self.lowering and self._is_ours(module):
            self.snapshots.append(module.clone())  # a later pass may change it in place

    def _is_ours(self, module: Any) -> bool:
        return self._entry in module and isinstance(module[self._entry], relax.Function)


def _functions(module: Any, kind: type = object) -> set[int]:
    return {support.identity(f) for f in module.functions.values() if isinstance(f, kind)}
