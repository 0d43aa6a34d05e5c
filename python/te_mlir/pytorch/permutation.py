"""Sorts tokens by their experts, and back.

A `row_id_map` has the shape of its routing map. It holds the row of each choice, or -1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_mlir.pytorch._options import require_one_of
from te_mlir.pytorch._row_moves import collect_rows, invert, spread_rows

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_MAP_TYPES = ("mask", "index")


def _check_rows(inp: Tensor, name: str, other: Tensor) -> None:
    if inp.dim() != 2 or other.dim() != 2 or len(inp) != len(other):
        raise ValueError(
            f"inp is {list(inp.shape)} and {name} {list(other.shape)}; "
            "both must be matrices with a row for each token"
        )


def _place_by_mask(routing_map: Tensor) -> Tensor:
    is_chosen = routing_map.bool().T.contiguous()
    rows = is_chosen.flatten().cumsum(0, dtype=torch.int32).view(is_chosen.shape) - 1
    return torch.where(is_chosen, rows, -1).T.contiguous()


def _place_by_index(experts: Tensor) -> Tensor:
    """A negative index chooses no expert."""
    flat = experts.flatten().long()
    order = flat.masked_fill(flat < 0, torch.iinfo(torch.int64).max).argsort(stable=True)
    return torch.where(flat < 0, -1, invert(order, len(order))).int().view(experts.shape)


def _find_choices(row_id_map: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """For each row, its element of the map and its token. Both are -1 for a row of no token."""
    choices = invert(row_id_map.flatten(), rows)
    return choices, choices // max(row_id_map.shape[1], 1)


def _count_rows(row_id_map: Tensor, wanted: int | None) -> int:
    return int((row_id_map >= 0).sum()) if wanted is None or wanted < 0 else int(wanted)


def _pick_probs(probs: Tensor, choices: Tensor, row_id_map: Tensor) -> Tensor:
    if probs.shape != row_id_map.shape:
        raise ValueError(f"the probabilities are {list(probs.shape)}, not {list(row_id_map.shape)}")
    return spread_rows(probs.reshape(-1, 1), choices, is_unique=True)


def _permute_both(
    inp: Tensor, probs: Tensor, row_id_map: Tensor, rows: int
) -> tuple[Tensor, Tensor, Tensor]:
    choices, tokens = _find_choices(row_id_map, rows)
    return spread_rows(inp, tokens), _pick_probs(probs, choices, row_id_map)[:, 0], row_id_map


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int | None = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """A row for each choice of an expert, ordered by expert and then by token, and a `row_id_map`.

    Choices past `num_out_tokens` are dropped, and rows past the choices are zero. Without that
    number, the host waits to count them. `max_token_num` sizes a workspace that is not needed here.
    """
    require_one_of("map_type", map_type, _MAP_TYPES)
    _check_rows(inp, "routing_map", routing_map)
    row_id_map = (_place_by_mask if map_type == "mask" else _place_by_index)(routing_map)
    _, tokens = _find_choices(row_id_map, _count_rows(row_id_map, num_out_tokens))
    return spread_rows(inp, tokens), row_id_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """As `moe_permute` with a mask. Its second result has the probability of each row."""
    _check_rows(inp, "routing_map", routing_map)
    row_id_map = _place_by_mask(routing_map)
    return _permute_both(inp, probs, row_id_map, _count_rows(row_id_map, num_out_tokens))


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Rows of zeros fill each expert's to a multiple of `align_size`.

    The last two results count that padding before each expert, and each expert's rows with it.
    """
    _check_rows(inp, "routing_map", routing_map)
    if tokens_per_expert.shape != routing_map.shape[1:] or align_size < 1:
        raise ValueError("tokens_per_expert must count each expert, and align_size be positive")
    counts = tokens_per_expert.to(inp.device)
    message = "tokens_per_expert must count the choices of routing_map"
    torch._assert_async((routing_map.bool().sum(0) == counts).all(), message)
    padding = -counts % align_size
    pad_offsets = padding.cumsum(0) - padding
    rows = _place_by_mask(routing_map)
    row_id_map = torch.where(rows < 0, rows, rows + pad_offsets.int())
    padded = tokens_per_expert + -tokens_per_expert % align_size
    return *_permute_both(inp, probs, row_id_map, int(padded.sum())), pad_offsets, padded


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """The sum of each token's rows, weighted by `merging_probs`, whose former name is `probs`.

    `row_id_map` already allows for `map_type` and `pad_offsets`.
    """
    require_one_of("map_type", map_type, _MAP_TYPES)
    if merging_probs is not None and probs is not None:
        raise ValueError("give merging_probs or probs, but not both")
    if inp.dim() != 2 or row_id_map.dim() != 2:
        raise ValueError("inp must be a matrix, and row_id_map come from a moe_permute function")
    choices, tokens = _find_choices(row_id_map, len(inp))
    weights, rows = probs if merging_probs is None else merging_probs, inp
    if weights is not None:
        rows = inp * _pick_probs(weights, choices, row_id_map).float()
    sums = collect_rows(rows, tokens, len(row_id_map)).to(inp.dtype)
    return sums if restore_shape is None else sums.view(*restore_shape)


def _order_chunks(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """The row of `inp` that each row of the result comes from."""
    if inp.dim() != 2 or split_sizes.dim() != 1 or split_sizes.shape != sorted_index.shape:
        raise ValueError("inp must be a matrix, and split_sizes and sorted_index equal vectors")
    sizes, order = split_sizes.to(inp.device).long(), sorted_index.to(inp.device).long()
    is_order = (order.sort().values == torch.arange(len(order), device=inp.device)).all()
    torch._assert_async(
        is_order & (sizes >= 0).all() & (sizes.sum() == len(inp)),
        "split_sizes must add up to the rows of inp, and sorted_index name each chunk once",
    )
    old_ends, new_ends = sizes.cumsum(0)[order], sizes[order].cumsum(0)
    rows = torch.arange(len(inp), device=inp.device)
    return rows + (old_ends - new_ends)[torch.searchsorted(new_ends, rows, right=True)]


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts the rows into chunks of `split_sizes`, and joins those in that order."""
    return spread_rows(inp, _order_chunks(inp, split_sizes, sorted_index), is_unique=True)


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    if probs.shape != inp.shape[:1]:
        raise ValueError(f"probs is {list(probs.shape)}; it must have one for each row of inp")
    sources = _order_chunks(inp, split_sizes, sorted_index)
    sorted_probs = spread_rows(probs[:, None], sources, is_unique=True)[:, 0]
    return spread_rows(inp, sources, is_unique=True), sorted_probs
