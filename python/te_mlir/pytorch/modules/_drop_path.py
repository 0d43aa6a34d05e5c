"""Stochastic depth, which leaves out a whole branch for some of the sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir.pytorch.execution._parallel import Parallelism, find_link, is_true_on_all_ranks
from te_mlir.pytorch.modules._inference import CacheStep
from te_mlir.pytorch.modules._packing import PackedTokens, Packing
from te_mlir.pytorch.modules._rows import TokenPlaces, select_own_rows


def check_rate(rate: float) -> None:
    if not 0 <= rate <= 1:
        raise ValueError(f"drop_path_rate is {rate}; it must be from 0 to 1")


def number_sequences(
    tokens: TokenPlaces | None, batch: int, length: int, device: torch.device
) -> tuple[Tensor, int]:
    """The sequence of each row, as [batch, length], and a number above all of those."""
    if isinstance(tokens, Packing):
        return tokens.queries.find_sequences()[0], len(tokens.queries.offsets) + 1
    if isinstance(tokens, CacheStep):
        return tokens.sequences.expand(batch, length), tokens.params.max_batch_size + 1
    return torch.arange(batch, device=device)[:, None].expand(batch, length), batch


class DropPath(NamedTuple):
    """For one call of a layer. Each branch has a draw of its own."""

    rate: float
    sequences: Tensor
    choices: int
    parallelism: Parallelism
    layout: str
    sequence_parallel: bool
    packed: PackedTokens | None

    def apply(self, branch: Tensor) -> Tensor:
        is_kept = torch.rand(self.choices, dtype=torch.float32, device=branch.device) >= self.rate
        for role in ("tp", "cp") if self.sequence_parallel else ("cp",):
            # Ranks that share a sequence may have different generators, so the first one decides.
            if link := find_link(self.parallelism, role):
                is_kept = is_true_on_all_ranks(is_kept | (link.rank > 0), link)
        rows = select_own_rows(
            is_kept[self.sequences],
            self.parallelism,
            self.layout,
            self.sequence_parallel,
            self.packed,
        )
        return torch.where(rows.view(*branch.shape[:-1], 1), branch / (1 - self.rate or 1), 0)
