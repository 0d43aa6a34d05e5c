"""Attention as a differentiable function."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from te_mlir.jax._attention_types import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    QKVLayout,
    canonicalize_attn_mask_type,
    find_member,
    make_arguments,
)
from te_mlir.jax._describe import FLOATS
from te_mlir.jax._devices import find_obstacle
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
    "is_fused_attn_kernel_available",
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


def is_fused_attn_kernel_available(
    is_training: bool,
    q_dtype: DTypeLike,
    kv_dtype: DTypeLike,
    qkv_layout: QKVLayout,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    softmax_type: AttnSoftmaxType,
    dropout_probability: float,
    q_num_heads: int,
    kv_num_heads: int,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size: tuple[int, int] | None = None,
) -> bool:
    """Whether `fused_attn` runs such a call on the default device, even if slowly.

    It runs each mask, softmax and window, and any lengths, with or without gradients.
    """
    layout, dtype = find_member(QKVLayout, qkv_layout), jnp.dtype(q_dtype)
    has_bias = find_member(AttnBiasType, attn_bias_type) != AttnBiasType.NO_BIAS
    is_self = (q_num_heads, q_max_seqlen) == (kv_num_heads, kv_max_seqlen)
    return (
        find_obstacle() is None
        and dtype in FLOATS
        and dtype == jnp.dtype(kv_dtype)
        and 0 <= dropout_probability < 1
        and min(q_num_heads, kv_num_heads, head_dim_qk, head_dim_v) > 0
        and not q_num_heads % kv_num_heads
        and (layout.is_separate() or head_dim_qk == head_dim_v)
        and (is_self or not layout.is_qkvpacked())
        and not (has_bias and layout.is_thd())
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
