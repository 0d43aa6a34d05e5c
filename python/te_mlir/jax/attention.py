"""Attention as a differentiable function."""

import jax
import jax.numpy as jnp
from jax import Array

from te_mlir.jax._attention_types import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    QKVLayout,
    canonicalize_attn_mask_type,
    find_member,
    make_arguments,
)
from te_mlir.jax._fused_attn import (
    ContextParallelism,
    CPStrategy,
    ReorderStrategy,
    list_positions,
    run_attention,
)
from te_mlir.jax._sequences import SequenceDescriptor

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "reorder_causal_load_balancing",
]


def _read_key(seed: Array | None) -> Array:
    """Of keys for several devices, the first is enough: each device draws its own bits from it."""
    if seed is None:
        raise ValueError("dropout needs a seed, which is a key of jax.random")
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed.ravel()[0]
    key: Array = jax.random.wrap_key_data(seed.reshape(-1, seed.shape[-1])[0])
    return key


def fused_attn(
    qkv: tuple[Array, ...],
    bias: Array | None,
    sequence_descriptor: SequenceDescriptor | Array | None,
    seed: Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    *,
    return_max_logit: bool = False,
) -> Array | tuple[Array, Array]:
    """Returns [batch, queries, heads, size], and with `return_max_logit` each head's largest score.

    In place of a `sequence_descriptor` it takes a mask, which is nonzero where a query does not
    see a key. A mask and a bias broadcast to [batch, heads, queries, keys].
    """
    arguments = make_arguments(
        mask_type=attn_mask_type,
        sequences=sequence_descriptor,
        window=window_size,
        bias_type=attn_bias_type,
        bias=bias,
        softmax_type=softmax_type,
        softmax_offset=softmax_offset,
        scale=scaling_factor,
        dropout=dropout_probability,
        key=_read_key(seed) if is_training and dropout_probability else None,
    )
    context = ContextParallelism(
        context_parallel_axis,
        context_parallel_strategy,
        context_parallel_causal_load_balanced,
        stripe_size,
    )
    return run_attention(
        qkv,
        find_member(QKVLayout, qkv_layout),
        arguments,
        max_segments_per_seq,
        context,
        context_checkpoint_name,
        return_max_logit,
    )


def reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Puts the tokens in the order that `context_parallel_causal_load_balanced` expects."""
    positions = list_positions(tensor.shape[seq_dim], strategy, cp_size, stripe_size)
    return jnp.take(tensor, positions, seq_dim, unique_indices=True)


def inverse_reorder_causal_load_balancing(
    tensor: Array,
    strategy: ReorderStrategy,
    cp_size: int,
    seq_dim: int,
    stripe_size: int | None = None,
) -> Array:
    """Undoes `reorder_causal_load_balancing`."""
    positions = list_positions(tensor.shape[seq_dim], strategy, cp_size, stripe_size)
    return jnp.take(tensor, positions.argsort(), seq_dim, unique_indices=True)
