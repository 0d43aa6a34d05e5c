"""A norm and an MLP as one differentiable function."""

from collections.abc import Mapping, Sequence

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from te_mlir.jax._describe import NormArguments, describe_mlp
from te_mlir.jax._layout import LogicalAxes, constrain
from te_mlir.jax._partition import run_partitioned
from te_mlir.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet, noop_collective_op_set
from te_mlir.jax.quantize import QuantizerSet, noop_quantizer_set

__all__ = ["layernorm_mlp"]


def layernorm_mlp(
    x: Array,
    gamma: Array,
    beta: Array | None,
    kernels: Sequence[Array],
    biases: Sequence[Array | None] | None,
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    transpose_batch_sequence: bool = False,
    norm_input_axes: LogicalAxes = None,
    dot_1_input_axes: LogicalAxes = None,
    dot_2_input_axes: LogicalAxes = None,
    kernel_1_axes: LogicalAxes = None,
    kernel_2_axes: LogicalAxes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: Sequence[str] = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set,) * 2,
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set,) * 2,
) -> Array:
    """The kernels are [H, A, F] and [F, H], with a part in A for each name of `activation_type`.

    To a policy of jax.checkpoint, all that backward needs is `ffn1_ckpt_name`, and the result is
    `ffn2_ckpt_name`.
    """
    if len(kernels) != 2:
        raise ValueError(f"an MLP has two kernels, not {len(kernels)}")
    # A gather in the GEMM takes the sequence as the norm has it.
    gathers = collective_op_sets[0].forward == CollectiveOp.ALL_GATHER
    names = (norm_input_axes, dot_1_input_axes)
    description = describe_mlp(
        (
            constrain(x, norm_input_axes),
            (names[0] or names[1]) if gathers else (names[1] or names[0]),
        ),
        [(kernels[0], kernel_1_axes), (kernels[1], kernel_2_axes)],
        biases or (None, None),
        norm=NormArguments(norm_type, gamma, beta, zero_centered_gamma, epsilon),
        activation=(activation_type, activation_params),
        sequence_first=transpose_batch_sequence,
        collectives=collective_op_sets,
        quantizers=quantizer_sets,
        checkpoint_name=ffn1_ckpt_name,
        hidden_axes=dot_2_input_axes,
    )
    y: Array = checkpoint_name(run_partitioned(description), ffn2_ckpt_name)
    return y
