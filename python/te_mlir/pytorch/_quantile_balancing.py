"""Counts how large a bias each expert would have needed, for a trainer that sets it by quantile."""

import enum
import math

import torch
from torch import Tensor

from te_mlir.pytorch._options import require_one_of

# The version of a tensor of bounds at which it was last found valid.
_CHECKED = "_te_checked_version"


class QBHistogramMode(enum.IntEnum):
    """Transformer Engine's choice between kernels. The counts are the same."""

    TWO_KERNEL = 0
    FUSED_ATOMIC = 1


def _is_captured(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def mark_qb_bin_bounds_validated(bin_bounds: Tensor) -> None:
    """Vouches for their present values, so that the router does not wait to read them."""
    # A replay writes without changing the version, so a promise in a graph holds only there.
    setattr(bin_bounds, _CHECKED, (bin_bounds._version, _is_captured(bin_bounds)))


def check_histogram(logits: Tensor, histogram: Tensor, bounds: Tensor, mode: object) -> None:
    require_one_of("qb_histogram_mode", mode, ("two_kernel", "fused_atomic", *QBHistogramMode))
    experts = logits.shape[-1]
    if histogram.dim() != 2 or len(histogram) != experts or histogram.dtype != torch.int32:
        raise ValueError(f"qb_histogram must be [{experts}, bins] of int32")
    if bounds.shape != (2,) or bounds.dtype != torch.float32:
        raise ValueError("qb_bin_bounds must be two FP32 numbers")
    version, is_captured = bounds._version, _is_captured(bounds)
    if getattr(bounds, _CHECKED, None) in ((version, False), (version, is_captured)):
        return
    if is_captured:
        raise RuntimeError(
            "a CUDA graph cannot read qb_bin_bounds, so their current version must be validated "
            "first, by a call of the router or of mark_qb_bin_bounds_validated"
        )
    lower, upper = bounds.tolist()
    if not -math.inf < lower < upper < math.inf:
        raise ValueError(f"qb_bin_bounds must be finite with lower < upper, not {lower}, {upper}")
    mark_qb_bin_bounds_validated(bounds)


@torch.no_grad()
def count_needed_biases(
    logits: Tensor, bias: Tensor, chosen: Tensor, histogram: Tensor, bounds: Tensor
) -> None:
    """For each token and expert, the bias at which it ties with the best that was not chosen."""
    scores, bins = logits.float().sigmoid(), histogram.shape[1]
    cutoff = (scores + bias).masked_fill_(chosen, -math.inf).amax(-1, keepdim=True)
    places = (cutoff - scores - bounds[0]) * (bins / (bounds[1] - bounds[0]))
    columns = places.floor_().long().clamp_(0, bins - 1).reshape(-1, len(histogram)).T
    histogram.scatter_add_(1, columns, histogram.new_ones(1).expand_as(columns))
