"""Transformer Engine's Flax modules. They quantize under the recipe of `autocast`."""

from te_mlir.jax.flax._collections import convert_fp8_metas, merge_fp8_metas
from te_mlir.jax.flax._wrappers import make_dot_general_cls, wrap_function_in_te_state_module
from te_mlir.jax.flax.module import DenseGeneral, LayerNorm, LayerNormDenseGeneral, LayerNormMLP
from te_mlir.jax.flax.transformer import (
    DotProductAttention,
    MultiHeadAttention,
    RelativePositionBiases,
    TransformerLayer,
    TransformerLayerType,
    extend_logical_axis_rules,
)

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "convert_fp8_metas",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
    "merge_fp8_metas",
    "wrap_function_in_te_state_module",
]
