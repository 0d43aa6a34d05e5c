"""Transformer Engine's interface for JAX. The functions are in the modules of their names."""

from te_mlir.jax import (
    attention,
    checkpoint_policies,
    cpp_extensions,
    dense,
    flax,
    layernorm,
    layernorm_dense,
    layernorm_mlp,
    quantize,
    sharding,
)
from te_mlir.jax._context import autocast, fp8_autocast
from te_mlir.jax.cpp_extensions.gemm import (
    CollectiveOp,
    CollectiveOpSet,
    collective_gemm_bootstrap,
    noop_collective_op_set,
)
from te_mlir.jax.quantize import NVTE_FP8_COLLECTION_NAME, update_collections
from te_mlir.jax.sharding import MeshResource

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "CollectiveOp",
    "CollectiveOpSet",
    "MeshResource",
    "attention",
    "autocast",
    "checkpoint_policies",
    "collective_gemm_bootstrap",
    "cpp_extensions",
    "dense",
    "flax",
    "fp8_autocast",
    "layernorm",
    "layernorm_dense",
    "layernorm_mlp",
    "noop_collective_op_set",
    "quantize",
    "sharding",
    "update_collections",
]
