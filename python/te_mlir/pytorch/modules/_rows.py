"""Finds which of a sequence's tokens a rank holds, and which of those rows are padding."""

import torch
from torch import Tensor

from te_mlir.pytorch.execution._parallel import Link, Parallelism, find_link, is_true_on_all_ranks
from te_mlir.pytorch.modules._inference import CacheStep
from te_mlir.pytorch.modules._masks import MatrixMask, Padding
from te_mlir.pytorch.modules._packing import PackedTokens, Packing

TokenPlaces = Padding | MatrixMask | Packing | CacheStep


def choose_layout(qkv_format: str, sequence_parallel: bool) -> str:
    """A plan takes "thd" with a batch of one. Ranks that share tokens cut the first axis."""
    if qkv_format != "thd":
        return qkv_format
    return "sbhd" if sequence_parallel else "bshd"


def list_positions(start: int, length: int, context: Link | None, device: torch.device) -> Tensor:
    """Of this rank's tokens, in a sequence of that length."""
    positions = torch.arange(start, start + length, dtype=torch.int32, device=device)
    if context is None:
        return positions
    runs = positions.chunk(2 * len(context.members))
    return torch.cat([runs[context.rank], runs[-1 - context.rank]])


def select_own_runs(marks: Tensor, context: Link | None, packed: PackedTokens | None) -> Tensor:
    """Of [batch, length], what context parallelism leaves to this rank."""
    if context is None:
        return marks
    if packed is not None:
        return marks.flatten()[packed.list_own_rows(context.rank, len(context.members))]
    return marks[:, list_positions(0, marks.shape[1], context, marks.device)]


def select_own_rows(
    marks: Tensor,
    parallelism: Parallelism,
    layout: str,
    sequence_parallel: bool,
    packed: PackedTokens | None,
) -> Tensor:
    """From [batch, length] to what broadcasts to this rank's hidden states."""
    marks = select_own_runs(marks, find_link(parallelism, "cp"), packed)
    marks = marks if layout == "bshd" else marks.T
    if sequence_parallel and (link := find_link(parallelism, "tp")):
        marks = marks.chunk(len(link.members))[link.rank]
    return marks.unsqueeze(2).contiguous()


def mark_unused_rows(
    tokens: TokenPlaces,
    parallelism: Parallelism,
    heads: int,
    layout: str,
    sequence_parallel: bool,
    side: str | None = None,
) -> Tensor:
    """Those of this rank's hidden states that are padding. The `heads` are the rank's.

    Cross-attention asks for one `side`, which is "queries" or "keys".
    """
    sides = tokens.padding if isinstance(tokens, MatrixMask) else tokens
    unused = tokens.mark_unused() if side is None else getattr(sides, side).mark_padding()
    link = find_link(parallelism, "tp")
    if link and isinstance(tokens, MatrixMask) and tokens.hidden.shape[1] == heads:
        # Another rank's heads may use a token that this one's do not.
        unused = is_true_on_all_ranks(unused, link)
    packed = getattr(tokens, side or "queries") if isinstance(tokens, Packing) else None
    return select_own_rows(unused, parallelism, layout, sequence_parallel, packed)
