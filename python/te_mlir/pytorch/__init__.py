"""PyTorch modules with the interface of `transformer_engine.pytorch`."""

from te_mlir.pytorch import attention, backend, optimizers
from te_mlir.pytorch._capabilities import (
    get_cudnn_version,
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from te_mlir.pytorch._context import (
    autocast,
    checkpoint,
    checkpoint_contexts,
    fp8_autocast,
    get_default_recipe,
    quantized_model_init,
)
from te_mlir.pytorch._convert import convert
from te_mlir.pytorch._loss import linear_cross_entropy
from te_mlir.pytorch.conversion._explain import explain
from te_mlir.pytorch.conversion._weights import get_scaling_state, set_scaling_state
from te_mlir.pytorch.modules._attention import DotProductAttention
from te_mlir.pytorch.modules._grouped import GroupedLinear
from te_mlir.pytorch.modules._inference import InferenceParams
from te_mlir.pytorch.modules._layers import (
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    RMSNorm,
)
from te_mlir.pytorch.modules._multihead import MultiheadAttention
from te_mlir.pytorch.modules._rope import RotaryPositionEmbedding
from te_mlir.pytorch.modules._transformer import TransformerLayer
from te_mlir.pytorch.quantization._float8_tensor import Float8Tensor
from te_mlir.pytorch.quantization._quantized_tensor import QuantizedTensor

fp8_model_init = quantized_model_init

__all__ = [
    "DotProductAttention",
    "Float8Tensor",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "attention",
    "autocast",
    "backend",
    "checkpoint",
    "checkpoint_contexts",
    "convert",
    "explain",
    "fp8_autocast",
    "fp8_model_init",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "get_scaling_state",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "linear_cross_entropy",
    "optimizers",
    "quantized_model_init",
    "set_scaling_state",
]
