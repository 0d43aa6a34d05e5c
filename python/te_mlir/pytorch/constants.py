"""The constants that libraries import."""

import torch

from te_mlir.pytorch.tensor import DType

__all__ = [
    "MXFP8_BLOCK_SCALING_SIZE",
    "NVFP4_BLOCK_SCALING_SIZE",
    "DType",
    "TE_DType",
    "TE_DType_To_Torch",
    "dist_group_type",
]

MXFP8_BLOCK_SCALING_SIZE = 32
NVFP4_BLOCK_SCALING_SIZE = 16

TE_DType_To_Torch = {
    DType.kByte: torch.uint8,
    DType.kInt32: torch.int32,
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}
TE_DType = {dtype: own for own, dtype in TE_DType_To_Torch.items()}

dist_group_type = torch.distributed.ProcessGroup
