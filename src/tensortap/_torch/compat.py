"""The private names of PyTorch that we rely on, the supported versions, and how we patch.

A name is `module:attribute` below `torch`, followed by the members that it must have. `a|b` is
the first that exists. A feature calls `require` before it uses its own, so a release that lacks
one loses that feature alone.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from tensortap._core.errors import Error

_SUPPORTED = ("2.11", "2.12", "2.13", "2.14", "2.15")

# Each is an attribute of this module, found when it is first used.
_NAMED = {
    # The tracer
    "Tracer": (
        "_dynamo.symbolic_convert:InstructionTranslatorBase"
        " run step call_function _load_attr dispatch_table is_non_empty_graph cell_and_freevars"
    ),
    "current_tracer": "_dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "SpeculationLog": "_dynamo.symbolic_convert:SpeculationLog clear",
    "OutputGraph": (
        "_dynamo.output_graph:OutputGraph"
        " synthetic_graph_input install_global_by_id add_cleanup_hook"
    ),
    "SideEffects": "_dynamo.side_effects:SideEffects is_modified mutation store_attr load_cell",
    "PyCodegen": "_dynamo.codegen:PyCodegen add_push_null load_import_from pop_top",
    "live_variables": "_dynamo.bytecode_analysis:livevars_analysis",
    "run_node": "_dynamo.utils:run_node",
    "new_scope": "_dynamo.current_scope_id:enter_new_scope",
    "wrap_proxy": "_dynamo.variables.builder:wrap_fx_proxy",
    "comptime": "_dynamo.comptime:comptime",
    "tracer_of_context": (
        "_dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator"
    ),
    "dynamo_config": "_dynamo:config ignore_logging_functions recompile_limit",
    # Entering and leaving the compiler
    "FrameCallback": "_dynamo.convert_frame:CatchErrorsWrapper",
    "codes_seen": "_dynamo.convert_frame:input_codes",
    "FrameResult": "_dynamo.types:ConvertFrameReturn apply_to_code",
    "FrameStrategy": "_dynamo.types:FrameExecStrategy",
    "FrameAction": "_dynamo.types:FrameAction SKIP DEFAULT RUN_ONLY",
    "set_code_strategy": "_dynamo.eval_frame:set_code_exec_strategy",
    "innermost_backend": "_dynamo.eval_frame:innermost_backend",
    "autograd_config": "_functorch:config force_non_lazy_backward_lowering",
    # Errors
    "unimplemented": "_dynamo.exc:unimplemented",
    "raise_observed": "_dynamo.exc:raise_observed_exception",
    "Unsupported": "_dynamo.exc:Unsupported",
    "UserError": "_dynamo.exc:UserError",
    "ObservedException": "_dynamo.exc:ObservedException",
    "TorchRuntimeError": "_dynamo.exc:TorchRuntimeError",
    "RestartAnalysis": "_dynamo.exc:RestartAnalysis",
    "SkipFrame": "_dynamo.exc:SkipFrame",
    "ReturnValueOp": "_dynamo.symbolic_convert:ReturnValueOp",
    "YieldValueOp": "_dynamo.symbolic_convert:YieldValueOp",
    "ObservedStopIteration": "_dynamo.exc:ObservedUserStopIteration",
    # From 2.14, an operator that fails on fake tensors raises inside the traced program.
    "FakeTensorError": "_dynamo.exc:FakeTensorObservedException|TorchRuntimeError",
    # Guards, and the sources that say where a value comes from
    "install_guard": "_dynamo.guards:install_guard",
    "Guard": "_dynamo.guards:GuardBuilder TYPE_MATCH ID_MATCH SEQUENCE_LENGTH",
    "AttrSource": "_dynamo.source:AttrSource get_value",
    "GlobalSource": "_dynamo.source:GlobalSource",
    "LocalSource": "_dynamo.source:LocalSource",
    "ItemSource": "_dynamo.source:GetItemSource",
    "CallSource": "_dynamo.source:CallFunctionNoArgsSource",
    "is_constant_source": "_dynamo.source:is_constant_source",
    # What the tracer knows of a value
    "Variable": "_dynamo.variables.base:VariableTracker build visit _nonvar_fields",
    "LazyVariable": "_dynamo.variables.lazy:LazyVariableTracker peek_value",
    "LazyCache": "_dynamo.variables.lazy:LazyCache realize",
    "FormattedSymbol": "_dynamo.variables.lazy:LazySymNodeFormatString",
    "ConstantVariable": "_dynamo.variables.constant:ConstantVariable",
    "TensorVariable": "_dynamo.variables.tensor:TensorVariable",
    "ArrayVariable": "_dynamo.variables.tensor:NumpyNdarrayVariable",
    "BoxedNumberVariable": "_dynamo.variables.tensor:UnspecializedPythonVariable",
    "SymbolVariable": "_dynamo.variables.tensor:SymNodeVariable evaluate_expr",
    "SequenceVariable": "_dynamo.variables.lists:BaseListVariable",
    "SliceVariable": "_dynamo.variables.lists:SliceVariable",
    "DictVariable": "_dynamo.variables.dicts:ConstDictVariable",
    "DictViewVariable": "_dynamo.variables.dicts:DictViewVariable",
    # From 2.15, a frozen set is not a kind of set.
    "SetVariable": "_dynamo.variables:sets.BaseSetVariable|SetVariable",
    "ObjectVariable": "_dynamo.variables.user_defined:UserDefinedObjectVariable",
    "ExceptionVariable": "_dynamo.variables:ExceptionVariable",
    "DeletedVariable": "_dynamo.variables.misc:DeletedVariable",
    "NullVariable": "_dynamo.variables.misc:NullVariable",
    "CellVariable": "_dynamo.variables.misc:CellVariable",
    "GlobalVariable": "_dynamo.variables.misc:NewGlobalVariable",
    "AttributeVariable": "_dynamo.variables.misc:GetAttrVariable",
    "FormatVariable": "_dynamo.variables.misc:StringFormatVariable",
    "PartialVariable": "_dynamo.variables.functions:FunctoolsPartialVariable",
    "MethodVariable": "_dynamo.variables.functions:UserMethodVariable",
    "NestedFunctionVariable": "_dynamo.variables.functions:NestedUserFunctionVariable",
    "GeneratorVariable": "_dynamo.variables.functions:LocalGeneratorObjectVariable",
    "TorchFunctionVariable": "_dynamo.variables.torch:TorchInGraphFunctionVariable",
    "SubgraphOperatorVariable": (
        "_dynamo.variables.higher_order_ops:TorchHigherOrderOperatorVariable"
    ),
    "WithExitVariable": "_dynamo.variables.ctx_manager:WithExitFunctionVariable",
    "CatchWarningsVariable": "_dynamo.variables.ctx_manager:CatchWarningsCtxManagerVariable",
    # Tensors and operators
    "functorch": (
        "_C:_functorch"
        " is_functorch_wrapped_tensor is_batchedtensor get_unwrapped maybe_get_level maybe_get_bdim"
    ),
    "outside_transforms": "_functorch.pyfunctorch:temporarily_clear_interpreter_stack",
    "FakeTensor": "_subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "_subclasses.fake_tensor:FakeTensorMode",
    "DispatchMode": "utils._python_dispatch:TorchDispatchMode",
    "tree_leaves": "utils._pytree:tree_leaves",
    "symbols": "fx.experimental.symbolic_shapes:free_symbols",
    "unbacked_symbols": "fx.experimental.symbolic_shapes:free_unbacked_symbols",
    "register_effect": "_higher_order_ops.effects:_register_effectful_op",
    "ORDERED": "_library.effects:EffectType.ORDERED",
    # The operators that a reference runs as plain Python
    "CondOp": "_higher_order_ops.cond:CondOp",
    "MapOp": "_higher_order_ops.map:MapImpl",
    "ScanOp": "_higher_order_ops.scan:ScanOp",
    "WhileLoopOp": "_higher_order_ops.while_loop:WhileLoopOp",
    "CheckpointOp": "_higher_order_ops.wrap:TagActivationCheckpoint",
}
_NEEDED_BY: Mapping[str, Iterable[str]] = {
    "printing": _NAMED.values(),
    # Inductor is slow to import, and only a graph that prints needs it.
    "printing on inductor": (
        "_inductor.graph:GraphLowering register_operation",
        "_inductor.lowering:register_lowering",
        "_inductor.lowering:fallback_handler",
        "_inductor.virtualized:V",
    ),
    "export": ("fx.proxy:TracerBase _filter_traceback_frames",),
    "dynamo": (
        ":_TorchCompileInductorWrapper",
        "_dynamo.convert_frame:CatchErrorsWrapper",
        "_dynamo.convert_frame:ConvertFrame._clone_with_backend",
        "_dynamo.convert_frame:FRAME_COMPILE_COUNTER",
        "_dynamo.convert_frame:input_codes",
        "_dynamo.eval_frame:_callback_from_stance",
        "_dynamo.eval_frame:_stance",
        "_dynamo.eval_frame:innermost_backend",
        "_dynamo.pgo:_CODE_STATE",
        "_dynamo.symbolic_convert:tls",
    ),
    # From 2.13.
    "regions": (
        "_dynamo.eval_frame:_get_cache_entries_for_region",
        "_dynamo.eval_frame:_get_total_cache_entry_count",
        "_dynamo.eval_frame:_next_isolate_recompiles_id",
        "_dynamo.eval_frame:set_eval_frame_isolate_recompiles_id",
    ),
    "marked regions": (
        "_C:_dynamo.eval_frame._CacheEntry next",
        "_dynamo.cache_size:_has_same_id_matched_objs",
        "_dynamo.eval_frame:_debug_get_cache_entry_list",
        "_dynamo.guards:DeletedGuardManagerWrapper",
        "compiler:_is_compiling_flag",
    ),
    # From 2.12.
    "counted frames": ("_dynamo.eval_frame:set_fullgraph_compiled_frame_count",),
    "triton": (
        "_higher_order_ops.triton_kernel_wrap:get_mutated_tensors",
        "_higher_order_ops.triton_kernel_wrap:kernel_side_table get_kernel",
    ),
    "inductor": (
        "_inductor.compile_fx:_recursive_joint_graph_passes",
        "_inductor.compile_fx:_recursive_post_grad_passes",
        "_inductor.compile_fx:compile_fx_inner",
        "_inductor.compile_fx:fake_tensor_prop",
        "_inductor.compile_fx:view_to_reshape",
        "_inductor.cpu_vec_isa:pick_vec_isa",
        "_inductor.graph:GraphLowering.run_node",
        "_inductor.ir:ExternKernel.copy_input",
        "_inductor.ir:MultiOutput",
        "_inductor.pattern_matcher:LoweringPatternEntry.apply",
        "_inductor.scheduler:BaseSchedulerNode.mark_run",
        "_inductor.scheduler:Scheduler.codegen_extern_call",
        "_inductor.scheduler:Scheduler.free_buffers",
    ),
    "watching eager code": (
        "_C:_current_autograd_node",
        "_C:_current_graph_task_id",
        "_C:_DisableTorchDispatch",
        "_C:_TorchDispatchModeKey",
        "_C:_get_dispatch_mode",
        "_C:_get_dispatch_stack_at",
        "_C:_len_torch_dispatch_stack",
        "_C:_pop_torch_dispatch_stack",
        "_C:_push_on_torch_dispatch_stack",
        "_C:_dynamo.eval_frame set_code_exec_strategy _FrameExecStrategy _FrameAction",
        "autograd:_engine_run_backward",
        "autograd:_get_sequence_nr",
        "autograd:_make_grads",
        "nn:Module._call_impl",
        "utils._python_dispatch:set_is_in_mode_without_ignore_compile_internals",
    ),
    "watching": (
        "_C:_current_autograd_node",
        "_C:_current_graph_task_id",
        "_C:_autograd._get_current_graph_task_keep_graph",
        "autograd:Variable._execution_engine.queue_callback",
        "autograd:_engine_run_backward",
        "_C:_will_engine_execute_node",
        "_C:_autograd._top_saved_tensors_default_hooks",
        "_C:_functorch.maybe_current_level",
        "_dynamo.hooks:Hooks guard_filter_fn",
        "_functorch:config force_non_lazy_backward_lowering",
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _NAMED:
        raise AttributeError(name)
    return globals().setdefault(name, find(_NAMED[name]))


def find(name: str) -> Any:
    """The object of a name, or an error that blames the version."""
    module, _, rest = name.partition(":")
    choices, *members = rest.split()
    home = f"torch.{module}".rstrip(".")
    for attribute in choices.split("|"):
        with contextlib.suppress(ImportError, AttributeError):
            found = pkgutil.resolve_name(f"{home}:{attribute}")
            for member in members:
                operator.attrgetter(member)(found)
            return found
    having = f" with {', '.join(members)}" if members else ""
    raise unsupported(f"it has no {home}.{attribute}{having}")


def require(feature: str) -> None:
    for name in _NEEDED_BY[feature]:
        find(name)


def has(feature: str) -> bool:
    """Whether this release has something that not all supported ones do."""
    try:
        require(feature)
    except Error:
        return False
    return True


def value_at(source: Any, tracer: Any) -> Any:
    """The real object that one of Dynamo's sources stands for, while a frame is traced."""
    root = tracer.output.root_tx
    return source.get_value({"G": root.f_globals, "L": root.f_locals}, {}, {})


def count_frame_as_compiled() -> None:
    """fullgraph=True rejects a call in which it counted no compiled frame."""
    if has("counted frames"):
        set_count = torch._dynamo.eval_frame.set_fullgraph_compiled_frame_count
        if set_count(-1) >= 0:  # -1 means that it is not counting
            set_count(1)


def never_compile(function: Any, callees: bool = True) -> None:
    """Keep Dynamo from a function, and from its `callees`, without importing Dynamo."""
    frames = torch._C._dynamo.eval_frame
    inside = frames._FrameAction.SKIP if callees else frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, inside)
    frames.set_code_exec_strategy(inspect.unwrap(function).__code__, strategy)


def unsupported(problem: str) -> Error:
    return Error(
        f"tensortap does not work with torch {torch.__version__}: {problem}. "
        f"Install one of the supported versions: {', '.join(_SUPPORTED)}."
    )


def caveats() -> list[str]:
    """What to tell the user of a release whose hooks are there, but that was never tested."""
    if ".".join(torch.__version__.split(".")[:2]) in _SUPPORTED:
        return []
    return [f"tensortap was tested with torch {', '.join(_SUPPORTED)}, not {torch.__version__}."]


@contextlib.contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace an attribute by `wrap` of it, for the length of the block."""
    stored = vars(owner)[name]  # as stored, so that a static method stays one
    setattr(owner, name, wrap(getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, stored)


class Shared:
    """Patches that stay in place for as long as any thread is inside a `with` of this."""

    def __init__(self, patch: Callable[[contextlib.ExitStack], None]) -> None:
        self._patch = patch
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                with contextlib.ExitStack() as stack:
                    self._patch(stack)
                    self._undo = stack.pop_all()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
