"""Objects that cast a tensor as one of the recipes would."""

import copy
import enum
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor

from te_mlir.common._cast_spec import FP4, Cast
from te_mlir.common._graph import Ranks
from te_mlir.pytorch._options import refuse, require_one_of
from te_mlir.pytorch._stateless import get_runner
from te_mlir.pytorch.execution._parallel import Parallelism
from te_mlir.pytorch.execution._tensors import get_layout
from te_mlir.pytorch.modules._stateful import get_default_device
from te_mlir.pytorch.quantization._float8_tensor import Float8Tensor
from te_mlir.pytorch.quantization._quantized_tensor import (
    QuantizedTensor,
    create_view,
    dequantize,
    get_geometry,
)


class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10


_FP8_CODES = {DType.kFloat8E4M3: "f8E4M3FN", DType.kFloat8E5M2: "f8E5M2"}


class Float8BlockwiseQTensor(QuantizedTensor):
    """FP8 codes with an FP32 scale for each 128 elements, or each 128 by 128."""


class MXFP8Tensor(QuantizedTensor):
    """FP8 codes with a power of two for each 32 elements."""


class NVFP4Tensor(QuantizedTensor):
    """Four-bit codes, an E4M3 scale for each 16 elements, and an FP32 one for the tensor."""


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, quantizer: "Quantizer") -> Tensor:
        return quantizer._cast(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Quantizer:
    """A tensor gets one copy. Its blocks run along the rows, unless only `columnwise` is set."""

    _kind: ClassVar[type[QuantizedTensor]]
    _codes: ClassVar[dict[DType, str]] = _FP8_CODES
    dtype: DType
    with_amax_reduction = False
    amax_reduction_group: Any = None

    def __init__(self, *, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise

    def copy(self) -> Self:
        return copy.copy(self)

    def _describe(self, codes: str) -> Cast:
        raise NotImplementedError("Quantizer is only the base of the quantizers")

    def _get_block(self, length: int, is_square: bool) -> tuple[int, int]:
        return (length, length) if is_square else (1, length) if self.rowwise_usage else (length, 1)

    def _run(self, spec: Cast, operands: dict[str, Tensor], drops: bool = False) -> Any:
        parallelism = Parallelism()
        if self.with_amax_reduction:
            parallelism = parallelism.join("tp", self.amax_reduction_group or dist.group.WORLD)
        for link in parallelism.links:
            spec = spec._replace(ranks=Ranks(link.role, len(link.members)))
        return get_runner(parallelism)(spec, operands, drops=drops)

    @torch.no_grad()
    def _cast(self, x: Tensor) -> QuantizedTensor:
        require_one_of("the quantizer's dtype", self.dtype, list(self._codes))
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError("a quantizer needs rowwise or columnwise")
        with torch.autocast(x.device.type, enabled=False):
            operands = {"x": dequantize(x) if x.dim() else dequantize(x)[None]}
            result = self._run(self._describe(self._codes[self.dtype]), operands)[0]
        # Columnwise codes are stored transposed, so theirs is not the tensor's shape.
        port = result._matrix.port._replace(layout=get_layout(x.shape, x.dtype))
        result = port.wrap([*result._matrix.contents.values()])
        result._matrix.quantizer = self
        return create_view(self._kind, result._matrix, get_geometry(result))

    def quantize(
        self,
        tensor: Tensor,
        *,
        out: QuantizedTensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> QuantizedTensor:
        """Gradients pass through unchanged. `dtype` is the type that the result stands for."""
        if out is not None:
            return self.update_quantized(tensor, out)
        return _StraightThrough.apply(tensor.to(dtype or tensor.dtype), self)  # type: ignore[no-any-return, no-untyped-call]

    def __call__(self, tensor: Tensor) -> QuantizedTensor:
        return self.quantize(tensor)

    def update_quantized(self, src: Tensor, dst: QuantizedTensor) -> QuantizedTensor:
        """Gives `dst`, and its views, the codes of `src`."""
        old: Any = getattr(dst, "_matrix", None)
        if type(dst) is not self._kind or dst.shape != src.shape or not old.is_whole(dst):
            raise ValueError(f"dst must be a whole {self._kind.__name__} of {list(src.shape)}")
        # The codes are made from all the bits of `src`, and stand for the type that `dst` has.
        vars(old).update(vars(self._cast(src.to(dst.device))._matrix), dtype=dst.dtype)
        torch.autograd.graph.increment_version(dst)
        return dst

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> QuantizedTensor:
        """It holds zeros."""
        zeros = torch.zeros(tuple(shape), dtype=dtype, device=device or get_default_device())
        alone = self.copy()
        alone.with_amax_reduction = False
        result: Any = alone._cast(zeros)
        result._matrix.quantizer = self
        return result.requires_grad_(requires_grad)  # type: ignore[no-any-return]


class Float8Quantizer(Quantizer):
    """Delayed scaling: it multiplies by the caller's `scale`, and raises the caller's `amax`."""

    _kind = Float8Tensor

    def __init__(
        self,
        scale: Tensor,
        amax: Tensor,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.scale, self.amax, self.dtype = scale, amax, fp8_dtype

    def _describe(self, codes: str) -> Cast:
        return Cast(codes)

    def _run(self, spec: Cast, operands: dict[str, Tensor], drops: bool = False) -> Any:
        results = super()._run(spec, operands | {"multiplier": self.scale.float().reshape(())})
        self.amax.clamp_(min=results[1])
        return results


class Float8CurrentScalingQuantizer(Quantizer):
    """One scale, from the tensor's own amax. It holds no tensor, and so needs no `device`."""

    _kind = Float8Tensor

    def __init__(
        self,
        fp8_dtype: DType,
        device: torch.device | str | None = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_amax_reduction = fp8_dtype, with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon

    def _describe(self, codes: str) -> Cast:
        return Cast(codes, None, "f32", float(self.amax_epsilon), self.force_pow_2_scales)


class Float8BlockQuantizer(Quantizer):
    _kind = Float8BlockwiseQTensor

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        require_one_of("block_scaling_dim", block_scaling_dim, (1, 2))
        self.dtype, self.block_scaling_dim = fp8_dtype, block_scaling_dim
        self.force_pow_2_scales, self.amax_epsilon = force_pow_2_scales, amax_epsilon

    def _describe(self, codes: str) -> Cast:
        block = self._get_block(128, self.block_scaling_dim == 2)
        return Cast(codes, block, "f32", float(self.amax_epsilon), self.force_pow_2_scales)


class MXFP8Quantizer(Quantizer):
    _kind = MXFP8Tensor

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_2d_quantization = fp8_dtype, with_2d_quantization

    def _describe(self, codes: str) -> Cast:
        return Cast(codes, self._get_block(32, self.with_2d_quantization), "f8E8M0FNU")


class NVFP4Quantizer(Quantizer):
    """`with_rht`, `with_post_rht_amax` and `with_random_sign_mask` concern a columnwise copy."""

    _kind = NVFP4Tensor
    _codes: ClassVar[dict[DType, str]] = {DType.kFloat4E2M1: FP4}

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        with_random_sign_mask: bool = True,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_amax_reduction = fp4_dtype, with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.with_2d_quantization = with_2d_quantization
        self.stochastic_rounding = stochastic_rounding

    def _describe(self, codes: str) -> Cast:
        # Its codes would not decode to the tensor.
        refuse(**{"with_rht without rowwise": self.with_rht and not self.rowwise_usage})
        return Cast(codes, self._get_block(16, self.with_2d_quantization), "f8E4M3FN")

    def _run(self, spec: Cast, operands: dict[str, Tensor], drops: bool = False) -> Any:
        return super()._run(spec, operands, self.stochastic_rounding)
