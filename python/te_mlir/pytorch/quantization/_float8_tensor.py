"""The results of `fp8_output` and `fp8_grad`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_mlir.pytorch.execution._tensors import Layout, get_byte_layout, get_layout
from te_mlir.pytorch.quantization._decoding import decode
from te_mlir.pytorch.quantization._quantized_tensor import Geometry, QuantizedTensor, create_view
from te_mlir.runtime import Program

_FORMATS = {"f8E4M3FN": torch.float8_e4m3fn, "f8E5M2": torch.float8_e5m2}
# Rows of codes are padded to a multiple of this.
_CODE_PADDING = 16


class QuantizedPort(NamedTuple):
    """A result that a plan writes as several buffers."""

    name: str
    quantized_type: str
    # By the last word of their names.
    parts: dict[str, Layout]
    # Of the tensor that they stand for.
    layout: Layout
    # That of codes with a single scale.
    format: torch.dtype | None

    @staticmethod
    def describe(
        program: Program, name: str, quantized_type: str, shape: Sequence[int], dtype: torch.dtype
    ) -> "QuantizedPort":
        parts = {
            key.removeprefix(f"{name}."): get_byte_layout(info.nbytes)
            for key, info in program.tensors.items()
            if key.startswith(f"{name}.")
        }
        is_per_tensor = quantized_type.endswith("rowwise>")
        codes = _FORMATS[program.tensors[f"{name}.data"].dtype] if is_per_tensor else None
        return QuantizedPort(name, quantized_type, parts, get_layout(shape, dtype), codes)

    @property
    def names(self) -> list[str]:
        return [f"{self.name}.{part}" for part in self.parts]

    def wrap(self, buffers: Sequence[Tensor]) -> QuantizedTensor:
        result = _Result(self, dict(zip(self.parts, buffers, strict=True)))
        kind = Float8Tensor if self.format else QuantizedTensor
        return create_view(kind, result, (*self.layout[:2], 0))


class _Result:
    """It keeps what is written to it unquantized, since a sum of gradients outgrows their scale."""

    # That which made it, unless a module did.
    quantizer: Any = None

    def __init__(self, port: QuantizedPort, parts: dict[str, Tensor]) -> None:
        self.port = port
        self.contents: dict[str, Tensor] | Tensor = parts
        shape, _, self.dtype = port.layout
        *leading, self.columns = shape or (1,)
        self.rows, self.device = math.prod(leading), parts["data"].device

    def is_whole(self, view: Tensor) -> bool:
        return view.is_contiguous() and tuple(view.shape) == self.port.layout[0]

    def decode(self) -> Tensor:
        if isinstance(self.contents, Tensor):
            return self.contents
        return decode(self.port.quantized_type, self.contents, self.dtype, self.rows)

    read = decode

    def overwrite(self, parts: Sequence[tuple[Geometry, Tensor]], is_draft: bool = False) -> None:
        whole = self.start_update()
        for place, values in parts:
            whole.as_strided(*place).copy_(values)

    def start_update(self) -> Tensor:
        self.contents = self.decode()
        return self.contents

    def finish_update(self) -> None:
        """Nothing is quantized again."""


class Codes(NamedTuple):
    """The buffers of a whole result, as a plan takes them."""

    quantized_type: str
    parts: dict[str, Tensor]
    rows: int


def find_codes(tensor: Tensor) -> Codes | None:
    """Only those of a quantizer's whole result, until it is written to."""
    result = getattr(tensor, "_matrix", None)
    if not isinstance(result, _Result) or isinstance(result.contents, Tensor):
        return None
    is_usable = result.quantizer is not None and result.is_whole(tensor) and tensor.numel() > 0
    return Codes(result.port.quantized_type, result.contents, result.rows) if is_usable else None


class Float8Tensor(QuantizedTensor):
    """FP8 codes with one scale."""

    _matrix: _Result

    def get_codes(self) -> tuple[Tensor, Tensor]:
        """The codes, and the FP32 number that multiplies them."""
        result = self._matrix
        if isinstance(result.contents, Tensor):
            raise RuntimeError("this tensor has been written to, and no longer has codes")
        pitch = -(-result.columns // _CODE_PADDING) * _CODE_PADDING
        rows = result.contents["data"].as_strided((result.rows, result.columns), (pitch, 1))
        codes = rows.contiguous().as_strided(self.shape, self.stride(), self.storage_offset())
        assert result.port.format
        return codes.view(result.port.format), result.contents["scale_inv"].view(torch.float32)[0]
