"""The results of `fp8_output` and `fp8_grad`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from te_mlir.pytorch._encoded import EncodedTensor, Geometry, create_view


class _Result:
    """It keeps what is written to it unquantized, since a sum of gradients outgrows their scale."""

    def __init__(self, codes: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> None:
        self.values = codes
        self.scale_inv: Tensor | None = scale_inv
        self.dtype, self.device = dtype, codes.device

    def decode(self) -> Tensor:
        if self.scale_inv is None:
            return self.values
        return self.values.float().mul_(self.scale_inv).to(self.dtype).contiguous()

    def encode(self, values: Tensor) -> None:
        self.values, self.scale_inv = values, None


class Float8Tensor(EncodedTensor):
    """FP8 codes with one scale. To an operator it is a tensor of its `dtype`."""

    _matrix: _Result

    def get_codes(self) -> tuple[Tensor, Tensor]:
        """The codes, and the FP32 number that multiplies them."""
        result = self._matrix
        if result.scale_inv is None:
            raise RuntimeError("this tensor has been written to, and no longer has codes")
        codes = result.values.contiguous()
        return codes.as_strided(self.shape, self.stride(), self.storage_offset()), result.scale_inv


class Float8Port(NamedTuple):
    """A result that a plan writes as two buffers."""

    geometry: Geometry
    dtype: torch.dtype
    format: torch.dtype
    row_pitch: int

    def wrap(self, data: Tensor, scale_inv: Tensor) -> Float8Tensor:
        *rows, columns = self.geometry[0]
        codes = data.view(self.format).as_strided((math.prod(rows), columns), (self.row_pitch, 1))
        result = _Result(codes, scale_inv.view(torch.float32)[0], self.dtype)
        return create_view(Float8Tensor, result, self.geometry)


def decode(tensor: Tensor) -> Tensor:
    return tensor.detach().dequantize() if isinstance(tensor, Float8Tensor) else tensor
