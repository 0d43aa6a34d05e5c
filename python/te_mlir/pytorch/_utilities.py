"""Small functions that scripts for Transformer Engine call."""

import enum
from collections.abc import Sequence

import torch
from torch import Tensor

from te_mlir.pytorch._options import warn


def _regroup(tensor: Tensor, size: int, halves_first: bool) -> Tensor:
    if size < 1 or not tensor.dim() or len(tensor) % (2 * size):
        raise ValueError(f"{list(tensor.shape)} has no two halves of whole runs of {size} rows")
    runs = len(tensor) // (2 * size)
    cut = torch.unflatten(tensor, 0, (2, runs, size) if halves_first else (runs, 2, size))
    return cut.transpose(0, 1).flatten(0, 2)


def interleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Reorders a gated layer's weight or bias for that `glu_interleave_size`."""
    return _regroup(tensor, interleave_size, halves_first=True)


def deinterleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    return _regroup(tensor, interleave_size, halves_first=False)


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: object = None,
    bootstrap_backend: object = None,
    with_cublasmp: bool = False,
) -> None:
    """Nothing has to be set up: a plan that overlaps sizes its own buffers, and opens its group."""
    if ub_cfgs or with_cublasmp:
        warn("ub_cfgs and with_cublasmp are not used; the compiler chooses how a plan overlaps")


def destroy_ub() -> None:
    """A plan's buffers are freed with it."""


_dummies: dict[tuple[object, ...], Tensor] = {}


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """What a layer gives autograd once it has written to main_grad. Calls share their memory."""
    device = torch.device(torch.cuda.current_device() if torch.cuda.is_available() else "cpu")
    if (key := (*shape, dtype, device)) not in _dummies:
        _dummies[key] = torch.zeros(tuple(shape), dtype=dtype, device=device)
    return (_dummies[key].zero_() if zero else _dummies[key]).detach()
