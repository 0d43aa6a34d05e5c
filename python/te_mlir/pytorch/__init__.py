"""PyTorch modules with the interface of `transformer_engine.pytorch`."""

from te_mlir.pytorch import _compiled  # noqa: F401  It registers the operators.
from te_mlir.pytorch._call import plan_cache_info
from te_mlir.pytorch._context import (
    autocast,
    checkpoint,
    checkpoint_contexts,
    fp8_autocast,
    quantized_model_init,
)
from te_mlir.pytorch._convert import convert
from te_mlir.pytorch._float8 import Float8Tensor
from te_mlir.pytorch._grouped import GroupedLinear
from te_mlir.pytorch._modules import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from te_mlir.pytorch._transformer import TransformerLayer
from te_mlir.pytorch.attention import DotProductAttention, RotaryPositionEmbedding

fp8_model_init = quantized_model_init

__all__ = [
    "DotProductAttention",
    "Float8Tensor",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "checkpoint_contexts",
    "convert",
    "fp8_autocast",
    "fp8_model_init",
    "plan_cache_info",
    "quantized_model_init",
]
