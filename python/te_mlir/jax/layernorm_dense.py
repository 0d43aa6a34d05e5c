"""A norm and a linear layer as one differentiable function."""

from jax import Array

from te_mlir.jax._describe import NormArguments, describe_dense
from te_mlir.jax._layout import LogicalAxes, constrain
from te_mlir.jax._partition import run_partitioned
from te_mlir.jax.cpp_extensions.gemm import CollectiveOp
from te_mlir.jax.quantize import QuantizerSet, noop_quantizer_set

__all__ = ["layernorm_dense"]


def layernorm_dense(
    x: Array,
    kernel: Array,
    gamma: Array,
    beta: Array | None,
    bias: Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    layernorm_input_axes: LogicalAxes = None,
    dot_input_axes: LogicalAxes = None,
    kernel_axes: LogicalAxes = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> Array:
    """Normalizes the last axis of `x`, and contracts it with the first of `kernel`."""
    description = describe_dense(
        (constrain(x, layernorm_input_axes), dot_input_axes or layernorm_input_axes),
        (kernel, kernel_axes),
        bias,
        contracted=1,
        norm=NormArguments(norm_type, gamma, beta, zero_centered_gamma, epsilon),
        sequence_first=transpose_batch_sequence,
        collective=CollectiveOp.NONE,
        quantizers=quantizer_set,
    )
    return run_partitioned(description)
