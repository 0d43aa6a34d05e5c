"""The name of Transformer Engine's compiled extension, whose functions libraries call directly."""

from te_mlir.pytorch.cpp_extensions import DType, thd_get_partitioned_indices

__all__ = ["DType", "thd_get_partitioned_indices"]
