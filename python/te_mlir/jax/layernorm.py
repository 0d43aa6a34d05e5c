"""A norm as a differentiable function."""

from jax import Array

from te_mlir.jax._describe import NormArguments, describe_norm
from te_mlir.jax._partition import run_partitioned

__all__ = ["layernorm"]


def layernorm(
    x: Array,
    gamma: Array,
    beta: Array | None,
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    quantizer: None = None,
) -> Array:
    """Normalizes the last axis of `x`. `norm_type` is "layernorm" or "rmsnorm"."""
    if quantizer is not None:
        raise NotImplementedError(
            "layernorm takes no quantizer; layernorm_dense fuses the norm with a GEMM's cast"
        )
    norm = NormArguments(norm_type, gamma, beta, zero_centered_gamma, epsilon)
    return run_partitioned(describe_norm((x, None), norm, False))
