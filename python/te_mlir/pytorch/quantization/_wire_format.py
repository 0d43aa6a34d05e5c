"""How ranks that each hold a part of a GEMM's weights send it as one byte for each element.

A part is any run of the joined weights, so the ranks first agree on the amax of each block. They
round as the recipe does. Casting the decoded weights therefore gives the very codes that were sent,
in whatever layouts the target's GEMMs read.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from te_mlir.common import recipe as recipes
from te_mlir.pytorch._context import Setting, find_recipe
from te_mlir.pytorch.quantization._stored_weights import Experts, Gemm

_CODES = torch.float8_e4m3fn
_LARGEST_CODE = torch.finfo(_CODES).max
_BLOCK = 128
_EXPONENT = 0x7F800000

# A flat run of the joined weights, and where it starts in them.
Part = tuple[Tensor, int]


class WireFormat(NamedTuple):
    # The weights are a matrix for each group.
    groups: int
    rows: int
    columns: int
    # The rows and columns that share a scale.
    block: tuple[int, int]
    # What an amax is scaled to.
    limit: float
    rule: recipes.QParams

    @staticmethod
    def describe(
        setting: Setting, gemm: Gemm, shapes: Mapping[str, Sequence[int]]
    ) -> "WireFormat | None":
        """None if the two copies of a weight have different codes, or codes of four bits."""
        recipe: Any = find_recipe(setting)
        groups = gemm.groups if isinstance(gemm, Experts) else 1
        rows = sum(math.prod(shapes[path][:-1]) for path in gemm.weights) // groups
        whole = rows, shapes[gemm.weights[0]][-1]
        if recipe.delayed():
            return WireFormat(groups, *whole, whole, setting.limits[0], recipes.QParams())
        is_square = recipe.float8_block_scaling() and recipe.w_block_scaling_dim == 2
        if not (is_square or recipe.float8_current_scaling()):
            return None
        block = (_BLOCK, _BLOCK) if is_square else whole
        return WireFormat(groups, *whole, block, _LARGEST_CODE, recipe.fp8_quant_fwd_weight)

    def _count_blocks(self) -> tuple[int, int]:
        return -(-self.rows // self.block[0]), -(-self.columns // self.block[1])

    def _cut(self, values: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Whole rows, as [rows, blocks, width], and the row of the scales that each one has."""
        first, lead = divmod(start, self.columns)
        down, across = self._count_blocks()
        rows = _pad(values, lead, -(lead + len(values)) % self.columns).view(-1, self.columns)
        rows = _pad(rows, 0, across * self.block[1] - self.columns)
        index = torch.arange(first, first + len(rows), device=values.device)
        places = index // self.rows * down + index % self.rows // self.block[0]
        return rows.view(-1, across, self.block[1]), places

    def _join(self, blocks: Tensor, start: int, count: int) -> Tensor:
        return blocks.flatten(1)[:, : self.columns].flatten().narrow(0, start % self.columns, count)

    def find_amaxes(self, parts: Iterable[Part], device: torch.device) -> Tensor:
        down, across = self._count_blocks()
        amaxes = torch.zeros(self.groups * down, across, dtype=torch.float32, device=device)
        for part in parts:
            blocks, places = self._cut(*part)
            own = (
                torch.linalg.vector_norm(blocks, math.inf, 2).float().nan_to_num(math.inf, math.inf)
            )
            amaxes.scatter_reduce_(0, places[:, None].expand_as(own), own, "amax")
        return amaxes

    def find_scales(self, amaxes: Tensor) -> Tensor:
        """Zero for a block that is not finite, which is thus decoded to NaNs."""
        amaxes = amaxes.clamp(min=self.rule.amax_epsilon)
        scales = (torch.full_like(amaxes, self.limit) / amaxes).nan_to_num()
        if self.rule.power_2_scale:
            scales = (scales.view(torch.int32) & _EXPONENT).view(torch.float32)
        return scales.masked_fill(amaxes == 0, 1)

    def encode(self, values: Tensor, start: int, scales: Tensor) -> Tensor:
        blocks, places = self._cut(values, start)
        codes = (blocks * scales[places, :, None]).clamp_(-_LARGEST_CODE, _LARGEST_CODE).to(_CODES)
        return self._join(codes.view(torch.uint8), start, len(values))

    def decode(self, codes: Tensor, start: int, scales: Tensor, dtype: torch.dtype) -> Tensor:
        blocks, places = self._cut(codes, start)
        values = blocks.view(_CODES).to(dtype).mul_(scales.reciprocal()[places, :, None])
        return self._join(values, start, len(codes))


def _pad(tensor: Tensor, before: int, after: int) -> Tensor:
    return functional.pad(tensor, (before, after)) if before or after else tensor


def agree_on_amaxes(amaxes: Sequence[Tensor], group: Any) -> list[Tensor]:
    """The largest of all ranks, by one all-reduce."""
    joined = torch.cat([each.flatten() for each in amaxes])
    dist.all_reduce(joined, dist.ReduceOp.MAX, group)
    parts = joined.split([each.numel() for each in amaxes])  # type: ignore[no-untyped-call]
    return [part.view_as(each) for part, each in zip(parts, amaxes, strict=True)]
