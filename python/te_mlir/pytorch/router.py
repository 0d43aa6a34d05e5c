"""The router of a mixture of experts, and its balancing loss."""

from torch import Tensor

from te_mlir.common._routing_specs import SCORE_FUNCTIONS, BalancingScores, TopK, WeightedTotal
from te_mlir.pytorch._options import require_one_of
from te_mlir.pytorch._stateless import get_runner

__all__ = [
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]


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
) -> tuple[Tensor, Tensor]:
    """Each token's probability for each expert, and a mask of the `topk` that are not zero.

    With `group_topk`, a token uses only that many of `num_groups` groups of experts.
    `expert_bias` sways the choice, but not the probabilities.
    """
    _check_choice(logits, topk, score_function)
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
    return probabilities, routing_map


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str
) -> tuple[Tensor, Tensor]:
    """A mask of each token's `topk` experts, and its FP32 scores, which add up to one."""
    _check_choice(logits, topk, score_function)
    scores, routing_map = get_runner()(BalancingScores(topk, score_function), {"x": logits})
    return routing_map, scores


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
