"""The names that Transformer Engine has here."""

from te_mlir.pytorch._attention import DotProductAttention
from te_mlir.pytorch._rope import RotaryPositionEmbedding

__all__ = ["DotProductAttention", "RotaryPositionEmbedding"]
