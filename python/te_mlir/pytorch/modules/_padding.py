"""Pads the groups of a GroupedLinear's rows, for callers that want them aligned."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class _Alignment(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        if align_size is not None and align_size < 1:
            raise ValueError(f"align_size is {align_size}, but must be positive")
        self.num_gemms, self.align_size = num_gemms, align_size

    def _align(self, m_splits: Sequence[int]) -> list[int]:
        """No recipe needs any padding, so there is none unless `align_size` asks for it."""
        if len(m_splits) != self.num_gemms:
            raise ValueError(f"m_splits has {len(m_splits)} sizes, for {self.num_gemms} experts")
        return [size + -size % (self.align_size or 1) for size in m_splits]


class Fp8Padding(_Alignment):
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """The rows with zeros after each group, and the new sizes of the groups."""
        padded = self._align(m_splits)
        if padded == list(m_splits):
            return inp, padded
        zeros = inp.new_zeros(self.align_size or 0, *inp.shape[1:])
        groups = zip(inp.split(list(m_splits)), padded, strict=True)  # type: ignore[no-untyped-call]
        parts = [part for rows, size in groups for part in (rows, zeros[: size - len(rows)])]
        return torch.cat(parts), padded


class Fp8Unpadding(_Alignment):
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """`m_splits` has the sizes from before the padding."""
        padded = self._align(m_splits)
        if padded == list(m_splits):
            return inp
        pairs = zip(m_splits, padded, strict=True)
        sizes = [each for size, whole in pairs for each in (size, whole - size)]
        return torch.cat(inp.split(sizes)[::2])  # type: ignore[no-untyped-call]
