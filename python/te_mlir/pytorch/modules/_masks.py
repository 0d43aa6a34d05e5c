"""Turns a call's `attention_mask` and `cu_seqlens` into the padding that a plan takes.

A plan knows causal masks, windows and padding, and anything else is an error. What depends on a
tensor's values is checked on its device, so that the host never waits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir.common._attention_spec import Attention

Mask = Tensor | Sequence[Tensor | None] | None


class Tokens(NamedTuple):
    """Where the queries, or the keys, lie in sequences that each have room for `length`."""

    length: int
    counts: Tensor
    # [batch, length], and true at padding. None if all padding is known to be at the end.
    padding: Tensor | None = None

    def mark_padding(self) -> Tensor:
        if self.padding is not None:
            return self.padding
        return torch.arange(self.length, device=self.counts.device) >= self.counts.unsqueeze(1)

    def make_operands(self) -> dict[str, Tensor]:
        if self.padding is None:
            return {"lengths": self.counts}
        starts = torch.arange(len(self.counts), device=self.counts.device)[:, None] * self.length
        order = self.padding.to(torch.uint8).argsort(dim=1, stable=True)
        return {
            "lengths": self.counts,
            "order": (order + starts).int(),
            "places": (order.argsort(dim=1) + starts).int(),
        }


class Padding(NamedTuple):
    queries: Tokens
    keys: Tokens

    def make_operands(self) -> dict[str, Tensor]:
        """Under the names that `Attention` gives them."""
        of_queries = self.queries.make_operands()
        of_keys = of_queries if self.keys is self.queries else self.keys.make_operands()
        sides = {"query": of_queries, "key": of_keys}
        return {f"{side}_{name}": each for side, own in sides.items() for name, each in own.items()}

    def mark_unused(self) -> Tensor:
        """The positions of self-attention that hold neither a query nor a key."""
        padding = self.queries.mark_padding()
        return padding if self.keys is self.queries else padding & self.keys.mark_padding()


def _from_marks(padding: Tensor, batch: int) -> Tokens:
    padding = padding.expand(batch, -1)
    return Tokens(padding.shape[1], (~padding).sum(1, dtype=torch.int32), padding)


def _count_tokens(offsets: Tensor, batch: int, length: int) -> Tensor:
    if len(offsets) != batch + 1:
        raise ValueError("cu_seqlens_q and cu_seqlens_kv must describe equally many sequences")
    counts = offsets[1:] - offsets[:-1]
    torch._assert_async(
        ((counts >= 0) & (counts <= length)).all(),
        "with one sequence for each index of the batch, cu_seqlens must give lengths that the "
        "input has",
    )
    return counts.int()


def check_mask(mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool:
        raise ValueError(f"attention_mask is {mask.dtype}; it must be boolean, and true at padding")
    if mask.dim() != 4 or any(
        size != 1 and size != whole for size, whole in zip(mask.shape, shape, strict=True)
    ):
        raise ValueError(
            f"attention_mask is {list(mask.shape)}; it must have four dimensions, "
            f"and broadcast to {list(shape)}"
        )


def _locate_tokens(
    mask: Tensor | None, offsets: Tensor | None, batch: int, length: int, device: torch.device
) -> Tokens:
    counts = None if offsets is None else _count_tokens(offsets.to(device), batch, length)
    if mask is None:
        if counts is None:
            counts = torch.full((batch,), length, dtype=torch.int32, device=device)
        return Tokens(length, counts)
    check_mask(mask, (batch, 1, 1, length))
    tokens = _from_marks(mask.to(device).flatten(1).expand(-1, length), batch)
    if counts is not None:
        torch._assert_async(
            (counts == tokens.counts).all(),
            "attention_mask and cu_seqlens must give each sequence the same number of tokens",
        )
    return tokens


def _find_visible(spec: Attention, query_padding: Tensor, key_padding: Tensor) -> Tensor:
    """[batch, 1, queries, keys]: what a plan lets each query see. It counts tokens alone."""
    is_query, is_key = ~query_padding[:, None, :, None], ~key_padding[:, None, None, :]
    centre, key = is_query.cumsum(2), is_key.cumsum(3)
    if spec.bottom_right:
        centre = centre + is_key.sum(3, keepdim=True) - is_query.sum(2, keepdim=True)
    left, right = spec.window[0], 0 if spec.causal else spec.window[1]
    visible = is_query & is_key
    if left >= 0:
        visible = visible & (key >= centre - left)
    return visible & (key <= centre + right) if right >= 0 else visible


def _read_matrix(spec: Attention, mask: Tensor, padding: Padding, is_known: bool) -> Padding:
    """Of a mask over all pairs. Unless the padding `is_known`, it is what takes part in no pair."""
    batch = len(padding.queries.counts)
    check_mask(mask, (batch, spec.heads, padding.queries.length, padding.keys.length))
    # Without padding, one sequence can stand for all.
    marks = [side.mark_padding()[: batch if is_known else 1] for side in padding]
    visible = _find_visible(spec, *marks)
    wanted = visible & ~mask.to(visible.device)
    if not is_known:
        marks = [~wanted.any((1, 3)), ~wanted.any((1, 2))]
        visible = _find_visible(spec, *marks)
        padding = Padding(*[_from_marks(each, batch) for each in marks])
    torch._assert_async(
        (visible == wanted).all(),
        "attention_mask hides more than padding, the mask type and the window do; "
        "arbitrary masks are not supported, and packed documents need cu_seqlens",
    )
    return padding


def find_padding(
    spec: Attention,
    mask: Mask,
    offsets: tuple[Tensor | None, Tensor | None],
    sizes: tuple[int, int, int],
    device: torch.device,
) -> Padding:
    """`offsets` are those of the queries and keys, and `sizes` the batch and their two lengths."""
    (query_offsets, key_offsets), (batch, queries, keys) = offsets, sizes
    query_mask = key_mask = matrix = None
    if isinstance(mask, tuple | list):
        query_mask, key_mask = mask
    elif isinstance(mask, Tensor):
        if mask.shape[1:] == (1, 1, keys) and queries == keys:
            query_mask = key_mask = mask
        else:
            matrix = mask
    elif mask is not None:
        raise TypeError(f"attention_mask is a tensor or a pair of them, not {type(mask).__name__}")
    if key_offsets is None and key_mask is query_mask:
        key_offsets = query_offsets

    of_queries = of_keys = _locate_tokens(query_mask, query_offsets, batch, queries, device)
    if key_mask is not query_mask or key_offsets is not query_offsets or keys != queries:
        of_keys = _locate_tokens(key_mask, key_offsets, batch, keys, device)
    padding = Padding(of_queries, of_keys)
    if matrix is None:
        return padding
    return _read_matrix(spec, matrix, padding, is_known=key_offsets is not None)
