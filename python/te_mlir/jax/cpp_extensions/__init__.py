"""Where Transformer Engine keeps the options of a collective GEMM."""

from te_mlir.jax.cpp_extensions.gemm import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    noop_collective_op_set,
)

__all__ = ["CollectiveOp", "CollectiveOpSet", "collective_gemm_bootstrap", "noop_collective_op_set"]
