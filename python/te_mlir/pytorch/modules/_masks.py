"""Turns a call's `attention_mask` and `cu_seqlens` into the operands that a plan takes.

A mask becomes padding if its shape shows that it is no more. Any other is read by the kernels. What
depends on a tensor's values is checked on its device, so that the host never waits.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir.common._attention_spec import Attention
from te_mlir.common._scores import MASK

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

    def list_order(self) -> Tensor:
        """The positions of each sequence, with its tokens first."""
        return self.mark_padding().to(torch.uint8).argsort(dim=1, stable=True)

    def make_operands(self) -> dict[str, Tensor]:
        if self.padding is None:
            return {"lengths": self.counts}
        starts = torch.arange(len(self.counts), device=self.counts.device)[:, None] * self.length
        order = self.list_order()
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

    def reorder(self, bias: Tensor) -> Tensor:
        """Moves a [batch, heads, queries, keys] tensor as the plan moves the tokens."""
        for axis, tokens in ((2, self.queries), (3, self.keys)):
            if tokens.padding is not None and bias.shape[axis] > 1:
                order = tokens.list_order()[:, None, None].transpose(axis, 3)
                shape = len(order), *bias.shape[1:]
                bias = bias.expand(shape).gather(axis, order.expand(shape))
        return bias


class MatrixMask(NamedTuple):
    """A mask over all pairs of a query and a key. It moves no token."""

    hidden: Tensor
    # That of cu_seqlens, or else the rows that take part in no pair, which the plan clears.
    padding: Padding

    def make_operands(self) -> dict[str, Tensor]:
        operands = {MASK: self.hidden}
        for side, tokens in (("query", self.padding.queries), ("key", self.padding.keys)):
            if (marks := tokens.padding) is None:
                operands[f"{side}_lengths"] = tokens.counts
                continue
            # A weight of zero would not hide a NaN.
            rows = torch.arange(marks.numel(), dtype=torch.int32, device=marks.device)
            rows = rows.view(marks.shape).masked_fill(marks, -1)
            operands[f"{side}_order"] = operands[f"{side}_places"] = rows
        return operands

    def mark_unused(self) -> Tensor:
        return self.padding.mark_unused()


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


def check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dim() != 4 or any(
        size != 1 and size != whole for size, whole in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(
            f"{name} is {list(tensor.shape)}; it must have four dimensions, "
            f"and broadcast to {list(shape)}"
        )


def check_mask(mask: Tensor, shape: tuple[int, ...]) -> None:
    if mask.dtype != torch.bool:
        raise ValueError(f"attention_mask is {mask.dtype}; it must be boolean, and true at padding")
    check_broadcast("attention_mask", mask, shape)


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


def _find_visible(spec: Attention, queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys]: what the mask type and the window let each query see."""
    shift = keys - queries if spec.bottom_right else 0
    left, right = spec.window[0], 0 if spec.causal else spec.window[1]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    visible = visible.triu(shift - left) if left >= 0 else visible
    return visible.tril(shift + right) if right >= 0 else visible


def _is_only_padding(spec: Attention, mask: Tensor, queries: int) -> bool:
    """Whether it lists keys or queries, and moving those would change nothing that is seen."""
    sees_last = (spec.bottom_right and queries == 1) or not (spec.causal or spec.window[1] >= 0)
    return mask.shape[1] == 1 and 1 in mask.shape[2:] and sees_last and spec.window[0] < 0


def _find_idle(spec: Attention, mask: Tensor, sizes: tuple[int, int, int]) -> Padding:
    """The queries that see no key, and the keys that no query sees."""
    batch, queries, keys = sizes
    seen = _find_visible(spec, queries, keys, mask.device) & ~mask
    return Padding(_from_marks(~seen.any((1, 3)), batch), _from_marks(~seen.any((1, 2)), batch))


def find_padding(
    spec: Attention,
    mask: Mask,
    offsets: tuple[Tensor | None, Tensor | None],
    sizes: tuple[int, int, int],
    device: torch.device,
    is_arbitrary: bool,
) -> Padding | MatrixMask:
    """`offsets` are those of the queries and keys, and `sizes` the batch and their two lengths.

    A mask that `is_arbitrary` only broadcasts, so a list of keys says nothing of the queries.
    """
    (query_offsets, key_offsets), (batch, queries, keys) = offsets, sizes
    query_mask = key_mask = matrix = None
    if isinstance(mask, tuple | list):
        query_mask, key_mask = mask
    elif isinstance(mask, Tensor):
        # With as many sequences as queries, a matrix could as well be a list of padding.
        if is_arbitrary or (mask.shape == (queries, keys) and queries != batch):
            matrix = mask[(None,) * (4 - mask.dim())]
        elif mask.shape[1:] == (1, 1, keys) and queries == keys:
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
    check_mask(matrix, (batch, spec.heads, queries, keys))
    matrix = matrix.to(device)
    if key_offsets is not None:
        return MatrixMask(matrix, padding)
    padding = _find_idle(spec, matrix, sizes)
    if not is_arbitrary and _is_only_padding(spec, matrix, queries):
        return padding
    return MatrixMask(matrix, padding)
