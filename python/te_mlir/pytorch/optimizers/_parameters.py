"""How an optimizer reads and writes a parameter, which may be sharded or quantized."""

from collections.abc import Collection

import torch
from torch import Tensor

from te_mlir.pytorch.execution._weight_cache import WeightCache
from te_mlir.pytorch.quantization._quantized_tensor import get_geometry
from te_mlir.pytorch.quantization._quantized_weight import QuantizedWeight
from te_mlir.pytorch.quantization._weight_matrix import WeightMatrix


def get_local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, as FSDP2 makes them."""
    return getattr(tensor, "_local_tensor", tensor)


def get_values(parameter: Tensor) -> Tensor:
    """For a quantized weight that is its part of the master which its module keeps."""
    if isinstance(parameter, QuantizedWeight):
        return parameter._matrix.start_update().as_strided(*get_geometry(parameter))
    return parameter


def allocate(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Dense zeros of its shape, which are sharded as it is."""
    if isinstance(parameter, QuantizedWeight):
        return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
    return torch.zeros_like(parameter, dtype=dtype, memory_format=torch.contiguous_format)


def is_capturing(parameter: Tensor) -> bool:
    return parameter.is_cuda and torch.cuda.is_current_stream_capturing()


def refuse_gathered_codes(parameter: Tensor) -> None:
    """Each rank would choose a scale of its own, and each gather would discard the master."""
    matrix = parameter._matrix if isinstance(parameter, QuantizedWeight) else None
    if isinstance(matrix, WeightMatrix) and matrix.gemm.layer in matrix.storage.raw_data:
        raise NotImplementedError(
            "FusedAdam cannot update a weight that is gathered as codes. In Megatron, combine "
            "fp8_param_gather and use_precision_aware_optimizer only under the recipes "
            "'tensorwise' and 'blockwise'"
        )


def check_alike(name: str, tensor: Tensor, parameter: Tensor) -> None:
    for trait in ("shape", "device", "layout", "placements"):
        if (own := getattr(tensor, trait, None)) != (wanted := getattr(parameter, trait, None)):
            raise ValueError(f"{name} has the {trait} {own}, but its parameter has {wanted}")


def finish_step(updated: list[Tensor], cast: Collection[WeightMatrix] = ()) -> None:
    """The update has written the codes of the matrices that are `cast`."""
    matrices = (each._matrix for each in updated if isinstance(each, QuantizedWeight))
    for matrix in dict.fromkeys(matrices):
        if matrix not in cast:
            matrix.finish_update()
    for written in cast:
        written.storage.loaded.discard(written.gemm.layer)
    # A plan writes behind autograd's back, which must still refuse an older graph.
    torch.autograd.graph.increment_version(updated)
    WeightCache.expire_all()
