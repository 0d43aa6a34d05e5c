"""The parameter that stands for a quantized weight before autograd and optimizers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from te_mlir.pytorch._encoded import EncodedTensor, Geometry, create_view
from te_mlir.pytorch._stored import Gemm, StoredWeights
from te_mlir.pytorch._tensors import get_layout


class _Matrix(NamedTuple):
    """A GEMM's weights, one after the other."""

    storage: StoredWeights
    gemm: Gemm
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.storage.device

    def locate(self) -> dict[str, Geometry]:
        places: dict[str, Geometry] = {}
        offset = 0
        for name in self.gemm.weights:
            shape, strides, _ = get_layout(self.storage.shapes[name], self.dtype)
            places[name] = shape, strides, offset
            offset += math.prod(shape)
        return places

    def decode(self) -> Tensor:
        return self.storage.decode(self.gemm.layer, self.dtype)

    def encode(self, values: Tensor) -> None:
        parts = {name: values.as_strided(*place) for name, place in self.locate().items()}
        self.storage.encode(self.gemm, parts)


class QuantizedWeight(EncodedTensor):
    """What an operator writes to it is quantized again."""

    _initial: Tensor | None = None

    def get_high_precision_init_val(self) -> Tensor | None:
        """On the CPU, if preserve_high_precision_init_val asked for it."""
        return self._initial

    def clear_high_precision_init_val(self) -> None:
        self._initial = None


def create_parameters(
    storage: StoredWeights, gemm: Gemm, dtype: torch.dtype
) -> dict[str, QuantizedWeight]:
    matrix = _Matrix(storage, gemm, dtype)
    return {
        name: cast(QuantizedWeight, nn.Parameter(create_view(QuantizedWeight, matrix, place)))
        for name, place in matrix.locate().items()
    }


def view_whole(experts: Sequence[Any]) -> QuantizedWeight | None:
    """Their stack, unless one of them has been replaced."""
    first = experts[0]
    if not all(getattr(each, "_matrix", None) == first._matrix for each in experts):
        return None
    shape, strides, _ = get_layout((len(experts), *first.shape), first.dtype)
    return create_view(QuantizedWeight, first._matrix, (shape, strides, 0))
