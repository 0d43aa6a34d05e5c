"""Where Transformer Engine keeps the options of a collective GEMM."""

from te_mlir.jax.cpp_extensions import gemm

__all__ = ["gemm"]
