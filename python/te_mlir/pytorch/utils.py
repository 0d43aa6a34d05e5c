"""Helpers that scripts for Transformer Engine import."""

import functools
import math

from torch import Tensor, nn

from te_mlir.pytorch._capabilities import (
    get_cudnn_version,
    get_device_compute_capability,
    is_bf16_available,
)
from te_mlir.pytorch._options import Initializer

__all__ = [
    "attention_mask_func",
    "get_cudnn_version",
    "get_device_compute_capability",
    "init_method_normal",
    "is_bf16_available",
    "is_bf16_compatible",
    "scaled_init_method_normal",
]

is_bf16_compatible = is_bf16_available


def init_method_normal(sigma: float) -> Initializer:
    return functools.partial(nn.init.normal_, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Initializer:
    """For a layer that writes to the residual stream, which has two such terms for each layer."""
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """Lowers the masked scores in place, to a number that FP16 can hold."""
    return attention_scores.masked_fill_(attention_mask, -10000.0)
