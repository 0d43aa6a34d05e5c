"""The router of a mixture of experts, and its balancing loss."""

import enum

import torch
from torch import Tensor
from torch.nn import functional

from te_mlir.common._routing_specs import SCORE_FUNCTIONS, BalancingScores, TopK, WeightedTotal
from te_mlir.pytorch._options import require_one_of
from te_mlir.pytorch._quantile_balancing import (
    QBHistogramMode,
    check_histogram,
    count_needed_biases,
    mark_qb_bin_bounds_validated,
)
from te_mlir.pytorch._stateless import get_runner

__all__ = [
    "QBHistogramMode",
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "mark_qb_bin_bounds_validated",
]


class RoutingMapFormat(enum.IntEnum):
    """A boolean for each expert, or a bit, from the lowest bit of each byte on."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def _wants_bits(routing_map_format: str | int) -> bool:
    choices = "bytemap", "bitmap_u8", *RoutingMapFormat
    require_one_of("routing_map_format", routing_map_format, choices)
    return routing_map_format in choices[1::2]


def _pack_bits(chosen: Tensor) -> Tensor:
    bits = torch.unflatten(functional.pad(chosen.byte(), (0, -chosen.shape[-1] % 8)), -1, (-1, 8))
    places = torch.arange(8, dtype=torch.uint8, device=chosen.device)
    return (bits << places).sum(-1, dtype=torch.uint8)


def _check_indices(indices: Tensor, logits: Tensor, topk: int) -> None:
    shape, last = (*logits.shape[:-1], topk), logits.shape[-1] - 1
    if (
        indices.shape != shape
        or indices.is_floating_point()
        or torch.iinfo(indices.dtype).max < last
    ):
        raise ValueError(f"topk_indices must be {list(shape)}, of integers that can hold {last}")


def _check_choice(logits: Tensor, topk: int, score_function: str) -> None:
    require_one_of("score_function", score_function, SCORE_FUNCTIONS)
    if not 1 <= topk <= logits.shape[-1]:
        raise ValueError(f"topk is {topk}; it must be from 1 to {logits.shape[-1]}")


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: str | int = "bytemap",
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's probability for each expert, and a mask of the `topk` that are not zero.

    With `group_topk`, a token uses only that many of `num_groups` groups of experts.
    `expert_bias` sways the choice, but not the probabilities. `topk_indices` is filled with the
    chosen experts, and returned in the place of the mask.
    """
    _check_choice(logits, topk, score_function)
    wants_bits = _wants_bits(routing_map_format)
    if topk_indices is not None:
        if wants_bits:
            raise ValueError("topk_indices takes the place of the map, and so of its format")
        _check_indices(topk_indices, logits, topk)
    if qb_histogram is not None and qb_bin_bounds is not None and qb_histogram_mode is not None:
        is_plain = score_function == "sigmoid" and not (group_topk and group_topk > 0)
        if not is_plain or expert_bias is None or topk == logits.shape[-1]:
            raise ValueError(
                "qb_histogram only supports 'sigmoid' with an expert_bias, no groups, and more "
                "experts than topk"
            )
        check_histogram(logits, qb_histogram, qb_bin_bounds, qb_histogram_mode)
    elif any(each is not None for each in (qb_histogram, qb_bin_bounds, qb_histogram_mode)):
        raise ValueError(
            "qb_histogram, qb_bin_bounds and qb_histogram_mode must be provided together"
        )
    experts, groups, operands = logits.shape[-1], None, {"x": logits}
    if group_topk and group_topk > 0:
        if not num_groups or experts % num_groups or not group_topk <= min(num_groups, topk):
            raise ValueError(
                f"num_groups is {num_groups} and group_topk {group_topk}; the first must divide "
                f"{experts}, and the second may exceed neither it nor topk"
            )
        if topk > group_topk * experts // num_groups:
            raise ValueError(f"{group_topk} of {num_groups} groups have fewer than {topk} experts")
        groups = num_groups, group_topk
    if expert_bias is not None:
        if score_function == "softmax" or expert_bias.shape != (experts,):
            raise ValueError(f"expert_bias must be [{experts}], and does not go with 'softmax'")
        operands["expert_bias"] = expert_bias.detach()
    spec = TopK(topk, score_function, bool(use_pre_softmax), groups, float(scaling_factor or 1))
    probabilities, routing_map = get_runner()(spec, operands)
    if qb_histogram is not None and qb_bin_bounds is not None:
        count_needed_biases(
            logits, operands["expert_bias"], routing_map, qb_histogram, qb_bin_bounds
        )
    if topk_indices is not None:
        # The likeliest come first. A chosen expert's probability may have been rounded to zero.
        merits = probabilities.detach().masked_fill(~routing_map, -torch.inf)
        return probabilities, topk_indices.copy_(merits.topk(topk).indices)
    return probabilities, _pack_bits(routing_map) if wants_bits else routing_map


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, routing_map_format: str | int = "bytemap"
) -> tuple[Tensor, Tensor]:
    """A mask of each token's `topk` experts, and its FP32 scores, which add up to one."""
    _check_choice(logits, topk, score_function)
    scores, routing_map = get_runner()(BalancingScores(topk, score_function), {"x": logits})
    return _pack_bits(routing_map) if _wants_bits(routing_map_format) else routing_map, scores


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
) -> Tensor:
    """The Switch Transformer's balancing loss."""
    if tokens_per_expert.shape != probs.shape[-1:]:
        raise ValueError(
            f"tokens_per_expert is {list(tokens_per_expert.shape)}, for {probs.shape[-1]} experts"
        )
    factor = num_experts * coeff / topk / total_num_tokens / total_num_tokens
    operands = {"x": probs, "weights": tokens_per_expert.detach().float() * factor}
    return get_runner()(WeightedTotal(), operands)[0].to(probs.dtype)
