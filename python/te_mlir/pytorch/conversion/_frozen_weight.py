"""The parameter that stands for a frozen weight of which only the codes are stored."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from te_mlir.common._layer_specs import Projection
from te_mlir.pytorch._context import Setting
from te_mlir.pytorch.execution._tensors import get_layout
from te_mlir.pytorch.quantization._quantized_tensor import (
    Geometry,
    QuantizedTensor,
    create_view,
    dequantize,
    is_same_view,
)
from te_mlir.pytorch.quantization._quantized_weight import replace_in_place
from te_mlir.pytorch.quantization._stored_weights import Experts, Gemm, StoredWeights

LAYER = "frozen"


class FrozenMatrix:
    """A GEMM's weights, one after the other."""

    def __init__(self, weights: Sequence[Tensor], setting: Setting) -> None:
        named = {f"weight{at}": each.detach() for at, each in enumerate(weights)}
        self.dtype, self.device = weights[0].dtype, weights[0].device
        self._gemm: Gemm = Projection(LAYER, tuple(named))
        if weights[0].ndim == 3:
            self._gemm = Experts(LAYER, tuple(named), len(weights[0]))
        self.storage = StoredWeights(setting)
        self.storage.add(self._gemm, named)
        self.storage.encode(self._gemm, named)
        # They come back with the first write, and stay. Merging an adapter and taking it out again
        # would otherwise round the weights anew each time.
        self._values: Tensor | None = None
        self._is_stale = False
        # Of the plans whose first GEMM reads it.
        self.runners: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"runners": {}}

    def list_places(self) -> Iterator[Geometry]:
        offset = 0
        for shape in self.storage.shapes.values():
            yield *get_layout(shape, self.dtype)[:2], offset
            offset += math.prod(shape)

    def decode(self) -> Tensor:
        if self._values is not None:
            return self._values
        return self.storage.decode(LAYER, self.dtype).flatten()

    read = decode

    def start_update(self) -> Tensor:
        with torch.inference_mode(False):
            self._values, self._is_stale = self.decode(), True
        return self._values

    def overwrite(self, parts: Sequence[tuple[Geometry, Tensor]], is_draft: bool = False) -> None:
        for place, values in parts:
            self.start_update().as_strided(*place).copy_(values)

    def finish_update(self) -> None:
        """The next call casts them."""

    def refresh(self) -> None:
        if self._is_stale:
            parts = (self.decode().as_strided(*place) for place in self.list_places())
            self.storage.encode(self._gemm, dict(zip(self._gemm.weights, parts, strict=True)))
            self._is_stale = False


class FrozenWeight(QuantizedTensor):
    _matrix: FrozenMatrix

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if is_same_view(self, values):
            return
        values = dequantize(values).detach()
        if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
            self.detach().copy_(values)
        else:
            # As by Module.to. The next call stores it anew.
            replace_in_place(self, nn.Parameter(values))


def freeze(weights: Sequence[Tensor], setting: Setting) -> None:
    """In place, so that no optimizer or tied module keeps their values in memory."""
    with torch.inference_mode(False):
        matrix = FrozenMatrix(weights, setting)
        for weight, place in zip(weights, matrix.list_places(), strict=True):
            replace_in_place(weight, nn.Parameter(create_view(FrozenWeight, matrix, place), False))


def decode_entries(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Mapping[str, Any]
) -> None:
    """A hook for `state_dict`. The values go to the CPU, since a GPU may have no room for all."""
    for name, parameter in module._parameters.items():
        entry = state.get(prefix + name)
        if isinstance(entry, FrozenWeight) and id(entry) != id(parameter):
            state[prefix + name] = dequantize(entry).cpu()
