"""How Megatron cuts the result of one GEMM into queries, keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from te_mlir.common._layer_specs import Columns
from te_mlir.pytorch._stateless import get_runner

_TYPES = torch.bfloat16, torch.float16, torch.float32


class _SplitAlongDim:
    """`torch.split`, but parts of the last dimension are dense copies, which one kernel makes.

    Views would each be copied by a slower kernel, on their way into the next plan.
    """

    @staticmethod
    def apply(
        tensor: Tensor, dim: int, sizes: int | Sequence[int], squeeze: bool = False
    ) -> tuple[Tensor, ...]:
        is_plain = type(tensor) is Tensor and tensor.dtype in _TYPES and tensor.numel() > 0
        if (
            is_plain
            and dim in (-1, tensor.dim() - 1)
            and not isinstance(sizes, int)
            and all(size > 0 for size in sizes)
            and sum(sizes) == tensor.shape[-1]
        ):
            parts = get_runner()(Columns(tuple(sizes)), {"x": tensor})
        else:
            parts = torch.split(tensor, sizes if isinstance(sizes, int) else [*sizes], dim)
        return tuple([each.squeeze(dim) for each in parts] if squeeze else parts)
