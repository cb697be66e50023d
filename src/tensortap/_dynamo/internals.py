"""The private parts of PyTorch that this package uses, checked when it is first imported."""

import functools
import importlib
import types
from typing import Any

from tensortap._core.errors import Error

try:
    import torch as torch
except ImportError as missing:
    raise Error(
        "Printing inside compiled code needs PyTorch. Install it with `pip install torch`."
    ) from missing

SUPPORTED = "2.13 to 2.15"


def find(module: str, path: str, *members: str) -> Any:
    """Return `path` from `torch.<module>`, having checked that it has all of `members`."""
    try:
        owner = importlib.import_module(f"torch.{module}")
        found = functools.reduce(getattr, path.split("."), owner)
        for member in members:
            getattr(found, member)
    except (ImportError, AttributeError) as error:
        raise Error(
            f"tensortap needs torch.{module}.{path}, which torch {torch.__version__} lacks or has "
            f"changed ({error}). Install a supported version: torch {SUPPORTED}."
        ) from error
    return found


# The tracer
Tracer = find(
    "_dynamo.symbolic_convert",
    "InstructionTranslatorBase",
    *("run", "step", "call_function", "_load_attr", "dispatch_table", "is_non_empty_graph"),
)
current_tracer = find("_dynamo.symbolic_convert", "InstructionTranslator.current_tx")
find("_dynamo.symbolic_convert", "SpeculationLog", "clear")
find(
    "_dynamo.output_graph",
    "OutputGraph",
    *("synthetic_graph_input", "resolve_source_value", "install_global_by_id", "add_cleanup_hook"),
)
find("_dynamo.side_effects", "SideEffects", "is_modified", "mutation", "store_attr", "load_cell")
PyCodegen = find("_dynamo.codegen", "PyCodegen", "add_push_null", "load_import_from", "pop_top")
live_variables = find("_dynamo.bytecode_analysis", "livevars_analysis")
run_node = find("_dynamo.utils", "run_node")
new_scope = find("_dynamo.current_scope_id", "enter_new_scope")
wrap_proxy = find("_dynamo.variables.builder", "wrap_fx_proxy")
comptime = find("_dynamo.comptime", "comptime")
tracer_of_context = find(
    "_dynamo.comptime", "ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator"
)
dynamo_config = find("_dynamo", "config", "ignore_logging_functions", "recompile_limit")

# Entering and leaving the compiler
FrameCallback = find("_dynamo.convert_frame", "CatchErrorsWrapper")
codes_seen = find("_dynamo.convert_frame", "input_codes")
FrameResult = find("_dynamo.types", "ConvertFrameReturn", "apply_to_code")
FrameStrategy = find("_dynamo.types", "FrameExecStrategy")
FrameAction = find("_dynamo.types", "FrameAction", "SKIP", "DEFAULT")
set_code_strategy = find("_dynamo.eval_frame", "set_code_exec_strategy")
set_compiled_frame_count = find("_dynamo.eval_frame", "set_fullgraph_compiled_frame_count")
innermost_backend = find("_dynamo.eval_frame", "innermost_backend")
autograd_config = find("_functorch", "config", "force_non_lazy_backward_lowering")

# Errors
unimplemented = find("_dynamo.exc", "unimplemented")
raise_observed = find("_dynamo.exc", "raise_observed_exception")
Unsupported = find("_dynamo.exc", "Unsupported")
UserError = find("_dynamo.exc", "UserError")
ObservedException = find("_dynamo.exc", "ObservedException")
TorchRuntimeError = find("_dynamo.exc", "TorchRuntimeError")
RestartAnalysis = find("_dynamo.exc", "RestartAnalysis")
SkipFrame = find("_dynamo.exc", "SkipFrame")
CONTROL_FLOW = (
    RestartAnalysis,
    SkipFrame,
    find("_dynamo.symbolic_convert", "ReturnValueOp"),
    find("_dynamo.symbolic_convert", "YieldValueOp"),
    find("_dynamo.exc", "ObservedUserStopIteration"),
)
# From 2.14, an operator that fails on fake tensors raises inside the traced program.
OPERATOR_ERRORS = (
    TorchRuntimeError,
    getattr(find("_dynamo", "exc"), "FakeTensorObservedException", TorchRuntimeError),
)

# Guards, and the sources that say where a value comes from
install_guard = find("_dynamo.guards", "install_guard")
Guard = find("_dynamo.guards", "GuardBuilder", "TYPE_MATCH", "ID_MATCH", "SEQUENCE_LENGTH")
AttrSource = find("_dynamo.source", "AttrSource")
GlobalSource = find("_dynamo.source", "GlobalSource")
ItemSource = find("_dynamo.source", "GetItemSource")
CallSource = find("_dynamo.source", "CallFunctionNoArgsSource")
is_constant_source = find("_dynamo.source", "is_constant_source")

# What the tracer knows of a value
Variable = find("_dynamo.variables.base", "VariableTracker", "build", "visit", "_nonvar_fields")
LazyVariable = find("_dynamo.variables.lazy", "LazyVariableTracker", "peek_value")
LazyCache = find("_dynamo.variables.lazy", "LazyCache", "realize")
FormattedSymbol = find("_dynamo.variables.lazy", "LazySymNodeFormatString")
ConstantVariable = find("_dynamo.variables.constant", "ConstantVariable")
TensorVariable = find("_dynamo.variables.tensor", "TensorVariable")
ArrayVariable = find("_dynamo.variables.tensor", "NumpyNdarrayVariable")
BoxedNumberVariable = find("_dynamo.variables.tensor", "UnspecializedPythonVariable")
SymbolVariable = find("_dynamo.variables.tensor", "SymNodeVariable", "evaluate_expr")
SequenceVariable = find("_dynamo.variables.lists", "BaseListVariable")
SliceVariable = find("_dynamo.variables.lists", "SliceVariable")
DictVariable = find("_dynamo.variables.dicts", "ConstDictVariable")
DictViewVariable = find("_dynamo.variables.dicts", "DictViewVariable")
SetVariable = find("_dynamo.variables.sets", "SetVariable")
# From 2.15, a frozen set is no kind of set.
SetVariable = getattr(find("_dynamo.variables", "sets"), "BaseSetVariable", SetVariable)
ObjectVariable = find("_dynamo.variables.user_defined", "UserDefinedObjectVariable")
ExceptionVariable = find("_dynamo.variables", "ExceptionVariable")
DeletedVariable = find("_dynamo.variables.misc", "DeletedVariable")
GlobalVariable = find("_dynamo.variables.misc", "NewGlobalVariable")
AttributeVariable = find("_dynamo.variables.misc", "GetAttrVariable")
FormatVariable = find("_dynamo.variables.misc", "StringFormatVariable")
PartialVariable = find("_dynamo.variables.functions", "FunctoolsPartialVariable")
MethodVariable = find("_dynamo.variables.functions", "UserMethodVariable")
NestedFunctionVariable = find("_dynamo.variables.functions", "NestedUserFunctionVariable")
GeneratorVariable = find("_dynamo.variables.functions", "LocalGeneratorObjectVariable")
TorchFunctionVariable = find("_dynamo.variables.torch", "TorchInGraphFunctionVariable")
SubgraphOperatorVariable = find(
    "_dynamo.variables.higher_order_ops", "TorchHigherOrderOperatorVariable"
)
WithExitVariable = find("_dynamo.variables.ctx_manager", "WithExitFunctionVariable")
CatchWarningsVariable = find("_dynamo.variables.ctx_manager", "CatchWarningsCtxManagerVariable")

# Tensors and operators
functorch = find(
    "_C",
    "_functorch",
    *("is_functorch_wrapped_tensor", "is_batchedtensor", "get_unwrapped"),
    *("maybe_get_level", "maybe_get_bdim"),
)
outside_transforms = find("_functorch.pyfunctorch", "temporarily_clear_interpreter_stack")
FakeTensorMode = find("_subclasses.fake_tensor", "FakeTensorMode")
DispatchMode = find("utils._python_dispatch", "TorchDispatchMode")
tree_leaves = find("utils._pytree", "tree_leaves")
symbols = find("fx.experimental.symbolic_shapes", "free_symbols")
unbacked_symbols = find("fx.experimental.symbolic_shapes", "free_unbacked_symbols")
register_effect = find("_higher_order_ops.effects", "_register_effectful_op")
ORDERED = find("_library.effects", "EffectType.ORDERED")


def load_inductor() -> types.SimpleNamespace:
    """Inductor's parts. They are slow to import, and only a graph that prints needs them."""
    find("_inductor.graph", "GraphLowering", "register_operation")
    return types.SimpleNamespace(
        register_lowering=find("_inductor.lowering", "register_lowering"),
        fallback_handler=find("_inductor.lowering", "fallback_handler"),
        state=find("_inductor.virtualized", "V"),
    )
