"""The names that Transformer Engine has here."""

from te_mlir.pytorch.attention import rope
from te_mlir.pytorch.attention._split import _SplitAlongDim
from te_mlir.pytorch.modules._attention import DotProductAttention
from te_mlir.pytorch.modules._inference import InferenceParams
from te_mlir.pytorch.modules._linear_attention import (
    GatedDeltaNet2Attention,
    GatedDeltaNetAttention,
)
from te_mlir.pytorch.modules._multihead import MultiheadAttention
from te_mlir.pytorch.modules._rope import RotaryPositionEmbedding

__all__ = [
    "DotProductAttention",
    "GatedDeltaNet2Attention",
    "GatedDeltaNetAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "_SplitAlongDim",
    "rope",
]
