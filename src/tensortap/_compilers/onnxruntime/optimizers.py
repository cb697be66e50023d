"""The names that `disabled_optimizers` takes. ONNX Runtime lists none, and ignores a wrong one."""

from __future__ import annotations

from collections.abc import Sequence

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
IN_ORDER = tuple(f"{_BASIC} {_EXTENDED} {_LAYOUT}".split())
# The last two stand for all the rewrite rules of a level.
NAMES = (*IN_ORDER, "Level1_RuleBasedTransformer", "Level2_RuleBasedTransformer")


def family(names: Sequence[str]) -> str:
    """One name for passes that are the same pass at several levels, and else a list of them."""
    stems = (name.removesuffix("L1").removesuffix("L2") for name in names)
    distinct = dict.fromkeys(stem.removesuffix("_CPUExecutionProvider") for stem in stems)
    return names[0] if len(names) == 1 else " + ".join(distinct)
