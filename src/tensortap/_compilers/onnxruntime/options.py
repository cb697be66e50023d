"""The options of the back end, as a session takes them and as a script spells them."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime

from tensortap._core import arrays
from tensortap._core.errors import Error
from tensortap._core.graph import Operation
from tensortap._core.literals import shareable
from tensortap._core.precision import TF32_ROUNDOFF, ReducedPrecision, in_narrower_type
from tensortap._core.records import Value
from tensortap._core.text import listing

UNOPTIMIZED = "ORT_DISABLE_ALL"
_LEVELS = onnxruntime.GraphOptimizationLevel.__members__
_ALL = "ORT_ENABLE_ALL"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_ENGINE_CACHE = "trt_engine_cache_enable"
_NARROWING = {
    (_TENSORRT, "trt_bf16_enable", "1"): "bfloat16",
    (_TENSORRT, "trt_fp16_enable", "1"): "float16",
    ("OpenVINOExecutionProvider", "precision", "FP16"): "float16",
}
_TF32 = ReducedPrecision(f"The option use_tf32 of {_CUDA}", operand_roundoff=TF32_ROUNDOFF)
# What `disabled_optimizers` takes. The runtime lists no names, and ignores a wrong one.
# In the order in which they run. The rewrite rules come first in their level.
_BASIC = """
    EnsureUniqueDQForNodeUnit EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout
    ExpandElimination CastElimination CastChainElimination PreShapeNodeElimination NoopElimination
    DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion
    ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion
    DoubleQDQPairsRemover ConstantSharing CommonSubexpressionElimination ConstantFolding
    MatMulAddFusion ReshapeFusion FreeDimensionOverrideTransformer SliceConcatToSpaceToDepthFusion
    GeluFusionL1 LayerNormFusionL1 QDQPropagationTransformer WeightBiasQuantization WhereDummyDq
    DQMatMulNBitsFusion TransposeOptimizer
"""
_EXTENDED = """
    ClipQuantRewrite ReluQuantRewrite TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer
    QDQSelectorActionTransformer GemmActivationFusion MatMulIntegerToFloatFusion
    DynamicQuantizeMatMulFusion ConvActivationFusion GeluFusionL2 LayerNormFusionL2
    SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion GatherSliceToSplitFusion
    GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion GroupQueryAttentionFusion
    SkipLayerNormFusion BiasSkipLayerNormFusion FastGeluFusion QuickGeluFusion SwiGluFusion
    BiasSoftmaxFusion BiasDropoutFusion MatMulScaleFusion MatMulActivationFusion
    Avx2WeightS8ToU8Transformer MatMulNBitsFusion MatMulNBitsQLoRAFusion MatMulNBitsMlpFusion
    MatMulNBitsQkvFusion GroupQueryAttentionPreNormFusion QDQFinalCleanupTransformer
"""
_LAYOUT = """
    NchwcTransformer NhwcTransformer ConvAddActivationFusion
    FuseFp16InitializerToFp32NodeTransformer
"""
OPTIMIZERS = tuple(f"{_BASIC} {_EXTENDED} {_LAYOUT}".split())
# The last two stand for all the rewrite rules of a level.
OPTIMIZER_NAMES = (*OPTIMIZERS, "Level1_RuleBasedTransformer", "Level2_RuleBasedTransformer")


@dataclass(frozen=True)
class Options:
    """The settings of a session."""

    providers: tuple[Any, ...] = ("CPUExecutionProvider",)
    optimization_level: str = _ALL
    disabled_optimizers: tuple[str, ...] = ()
    session_config: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(given: Mapping[str, Any]) -> Options:
        readers = {
            "providers": _providers,
            "optimization_level": _level,
            "disabled_optimizers": _optimizers,
            "session_config": _session_config,
        }
        for key in given:
            if key not in readers:
                raise Error(
                    f"{key!r} is not an option of onnxruntime for this model. Choose: "
                    f"{', '.join(readers)}, or for a PyTorch model opset_version or dynamic_shapes."
                )
        read: dict[str, Any] = {key: readers[key](value) for key, value in given.items()}
        return Options(**read)

    def without(self, names: Iterable[str]) -> Options:
        disabled = tuple(dict.fromkeys([*self.disabled_optimizers, *names]))
        return dataclasses.replace(self, disabled_optimizers=disabled)

    def at_level(self, level: str) -> Options:
        return dataclasses.replace(self, optimization_level=level)

    def with_entry(self, key: str, value: str) -> Options:
        return dataclasses.replace(self, session_config={**self.session_config, key: value})

    def on_cpu(self) -> Options:
        return dataclasses.replace(self, providers=Options.providers)

    def without_engine_cache(self) -> Options:
        """TensorRT finds an engine by the names of its nodes, which other parts have too."""
        providers = (
            (x[0], {k: v for k, v in x[1].items() if k != _ENGINE_CACHE})
            if isinstance(x, tuple)
            else x
            for x in self.providers
        )
        return dataclasses.replace(self, providers=tuple(providers))

    @property
    def provider_names(self) -> list[str]:
        return [x[0] if isinstance(x, tuple) else x for x in self.providers]

    def lower_levels(self) -> list[str]:
        """The optimization levels below this one, highest first."""
        own = int(_LEVELS[self.optimization_level])
        return [name for name, level in reversed(_LEVELS.items()) if int(level) < own]

    def precision(self, op: Operation, inputs: Sequence[Value]) -> ReducedPrecision | None:
        """As in `Graph`. CUDA and TensorRT multiply in TF32 unless they are told not to."""
        if not any(arrays.is_array(x) and x.dtype == "float32" for x in inputs):
            return None
        pairs = (x if isinstance(x, tuple) else (x, {}) for x in self.providers)
        providers: dict[str, Mapping[str, Any]] = dict(pairs)
        for (provider, key, value), dtype in _NARROWING.items():
            if _spelled(providers.get(provider, {}).get(key)).upper() == value:
                return in_narrower_type(f"The option {key} of {provider}", dtype)
        for provider, given in providers.items():
            if _defaults_to_half(provider, given):
                return in_narrower_type(provider, "float16")
        if op.sums != "product":
            return None
        if _TENSORRT in providers:
            return ReducedPrecision(_TENSORRT, operand_roundoff=TF32_ROUNDOFF)
        is_on = _CUDA in providers and _spelled(providers[_CUDA].get("use_tf32", 1)) != "0"
        return _TF32 if is_on else None

    def for_session(self) -> Any:
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = _LEVELS[self.optimization_level]
        for key, value in self.session_config.items():
            settings.add_session_config_entry(key, value)
        return settings

    def code(self) -> list[str]:
        """Lines of a script that make a `session` for `model`."""
        lines, arguments = [], ["model.SerializeToString()"]
        if self.optimization_level != _ALL:
            level = f"onnxruntime.GraphOptimizationLevel.{self.optimization_level}"
            lines.append(f"options.graph_optimization_level = {level}")
        lines += [entry_code(key, str(x)) for key, x in shareable(self.session_config).items()]
        if lines:
            lines.insert(0, "options = onnxruntime.SessionOptions()")
            arguments.append("options")
        providers = [(x[0], shareable(x[1])) if isinstance(x, tuple) else x for x in self.providers]
        arguments.append(f"providers={providers!r}")
        if self.disabled_optimizers:
            arguments.append(f"disabled_optimizers={list(self.disabled_optimizers)!r}")
        call = ["session = onnxruntime.InferenceSession(", f"    {', '.join(arguments)}", ")"]
        return [*lines, *call]


def entry_code(key: str, value: str) -> str:
    return f'options.add_session_config_entry("{key}", "{value}")'


def _defaults_to_half(provider: str, given: Mapping[str, Any]) -> bool:
    """As OpenVINO does on a GPU or an NPU, and Core ML anywhere but on the CPU."""
    if provider == "OpenVINOExecutionProvider":
        device = str(given.get("device_type", ""))
        return "precision" not in given and ("GPU" in device or "NPU" in device)
    return provider == "CoreMLExecutionProvider" and given.get("MLComputeUnits") != "CPUOnly"


def _spelled(value: Any) -> str:
    return {"true": "1", "false": "0"}.get(str(value).lower(), str(value))


def _session_config(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise Error(
            "session_config must be a mapping, such as {'session.x64quantprecision': '1'}, "
            f"not {value!r}."
        )
    return {str(key): _spelled(x) if isinstance(x, bool) else str(x) for key, x in value.items()}


def _listed(key: str, value: Any) -> list[Any]:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    if not isinstance(value, list | tuple | set | frozenset):
        raise Error(f"{key} must be a list of names, not {value!r}.")
    return list(value)


def _providers(value: Any) -> tuple[Any, ...]:
    providers, available = _listed("providers", value), onnxruntime.get_available_providers()
    for provider in providers or [None]:
        name = provider[0] if isinstance(provider, tuple) and provider else provider
        if name not in available:
            raise Error(f"The provider {name!r} is not available. Choose: {listing(available)}.")
    return tuple(providers)


def _level(value: Any) -> str:
    for name, level in _LEVELS.items():
        short = "disable" if name == UNOPTIMIZED else name.removeprefix("ORT_ENABLE_").lower()
        if str(value).lower() in (name.lower(), short, str(level).lower(), str(int(level))):
            return str(name)
    raise Error(f"{value!r} is not an optimization_level. Choose: {', '.join(_LEVELS)}.")


def _optimizers(value: Any) -> tuple[str, ...]:
    names: Sequence[str] = _listed("disabled_optimizers", value)
    for name in names:
        if name not in OPTIMIZER_NAMES:
            closest = difflib.get_close_matches(str(name), OPTIMIZER_NAMES, cutoff=0)
            raise Error(f"No optimizer is named {name!r}. The closest are: {listing(closest)}.")
    return tuple(names)


def family(names: Sequence[str]) -> str:
    """One name for passes that are the same pass at several levels, and else a list of them."""
    stems = (name.removesuffix("L1").removesuffix("L2") for name in names)
    distinct = dict.fromkeys(stem.removesuffix("_CPUExecutionProvider") for stem in stems)
    return names[0] if len(names) == 1 else " + ".join(distinct)
