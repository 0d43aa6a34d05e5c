"""PyTorch modules with the interface of `transformer_engine.pytorch`."""

from te_mlir.pytorch import attention
from te_mlir.pytorch._attention import DotProductAttention
from te_mlir.pytorch._context import (
    autocast,
    checkpoint,
    checkpoint_contexts,
    fp8_autocast,
    quantized_model_init,
)
from te_mlir.pytorch._convert import convert
from te_mlir.pytorch._encoded import QuantizedTensor
from te_mlir.pytorch._float8 import Float8Tensor
from te_mlir.pytorch._grouped import GroupedLinear
from te_mlir.pytorch._modules import LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from te_mlir.pytorch._rope import RotaryPositionEmbedding
from te_mlir.pytorch._transformer import TransformerLayer

fp8_model_init = quantized_model_init

__all__ = [
    "DotProductAttention",
    "Float8Tensor",
    "GroupedLinear",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "attention",
    "autocast",
    "checkpoint",
    "checkpoint_contexts",
    "convert",
    "fp8_autocast",
    "fp8_model_init",
    "quantized_model_init",
]
