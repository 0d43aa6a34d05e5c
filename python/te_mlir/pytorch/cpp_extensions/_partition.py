"""Which tokens of packed sequences a rank of context parallelism holds."""

import torch
from torch import Tensor


def thd_get_partitioned_indices(
    cu_seqlens: Tensor, total_tokens: int, world_size: int, rank: int
) -> Tensor:
    """Of each sequence's `2 * world_size` equal runs, number `rank` from either end."""
    runs = 2 * world_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to {world_size - 1}, and is {rank}")
    if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
        raise ValueError(f"cu_seqlens is [sequences + 1], not {list(cu_seqlens.shape)}")
    uneven = f"{world_size} ranks need sequences of a multiple of {runs} tokens"
    if total_tokens % runs:
        raise ValueError(f"{uneven}, and there are {total_tokens} in all")
    # Tokens after the last sequence are padding, which is shared as one more sequence.
    sums = torch.nn.functional.pad(cu_seqlens, (0, 1), value=total_tokens)
    lengths = sums.diff()
    torch._assert_async(
        ((lengths >= 0) & (lengths % runs == 0)).all() & (sums[0] == 0),
        f"{uneven}, whose sums run from 0 to at most total_tokens",
    )
    own = torch.arange(total_tokens // world_size, dtype=sums.dtype, device=sums.device)
    sequence = torch.searchsorted(sums // world_size, own, right=True) - 1
    start, run = sums[sequence], lengths[sequence] // runs
    place = own - start // world_size
    skipped = torch.where(place < run, rank, runs - 2 - rank)
    return (start + skipped * run + place).int()
