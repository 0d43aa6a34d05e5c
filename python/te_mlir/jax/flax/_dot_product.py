"""Attention on queries, keys and values, and a bias for its scores."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from te_mlir.jax._attend import AttentionArguments
from te_mlir.jax._attention_types import AttnSoftmaxType, QKVLayout, find_member, make_arguments
from te_mlir.jax._context import get_recipe
from te_mlir.jax._fused_attn import ContextParallelism, run_attention
from te_mlir.jax._layout import LogicalAxes
from te_mlir.jax._sequences import SequenceDescriptor
from te_mlir.jax.flax._parameters import Initializer, make_parameter
from te_mlir.jax.sharding import HEAD_AXES

Mask = SequenceDescriptor | Array | None


class _FusedDotProductAttention(nn.Module):
    """Holds the learnable offset where Transformer Engine's checkpoints have it."""

    @nn.compact
    def __call__(self, heads: int) -> Array:
        shape, axes = (1, heads, 1, 1), (None, HEAD_AXES, None, None)
        return make_parameter(
            self, "softmax_offset", nn.initializers.zeros, shape, axes, jnp.float32
        )


class DotProductAttention(nn.Module):
    """`fused_attn` as a module. Scores are always FP32, which meets `float32_logits`."""

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    _: KW_ONLY
    attention_dropout: float = 0.0
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    # If it is given, that of the inputs.
    dtype: Any = None
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False
    qkv_layout: str = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = False
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: str = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: str = "vanilla"
    return_max_logit: bool = False

    @nn.compact
    def _declare(self, mask: Mask, bias: Array | None, deterministic: bool) -> AttentionArguments:
        softmax, offset = AttnSoftmaxType.from_str(self.softmax_type), None
        if softmax == AttnSoftmaxType.LEARNABLE_SOFTMAX:
            offset = _FusedDotProductAttention()(self.num_attention_heads)
        drops = self.attention_dropout and not deterministic
        arguments = make_arguments(
            mask_type=self.attn_mask_type,
            sequences=mask,
            window=self.window_size,
            bias_type=self.attn_bias_type,
            bias=bias,
            softmax_type=softmax,
            softmax_offset=offset,
            scale=self.head_dim**-0.5 if self.scale_factor is None else self.scale_factor,
            dropout=self.attention_dropout,
            key=self.make_rng(self.dropout_rng_name) if drops else None,
        )
        if not ((recipe := get_recipe()) and recipe._quantizes_attention()):
            return arguments
        if bias is not None or arguments.spec.has_sink or self.return_max_logit:
            raise NotImplementedError("fp8_dpa takes no bias, softmax_type or return_max_logit")
        return arguments._replace(spec=arguments.spec._replace(quantized=True))

    def _check(self, qkv: Sequence[Array]) -> None:
        query, last = qkv[0], qkv[-1]
        found = query.shape[-1], query.shape[-2], last.shape[-2]
        expected = self.head_dim, self.num_attention_heads, self.num_gqa_groups or found[2]
        if found != expected:
            raise ValueError(
                f"head_dim, num_attention_heads and num_gqa_groups are {expected}, "
                f"but the inputs have {found}"
            )
        if self.dtype is not None and self.dtype != query.dtype:
            raise TypeError(f"dtype is {jnp.dtype(self.dtype)}, but the query is {query.dtype}")

    def __call__(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        sequence_descriptor: Mask = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
        mask: Mask = None,
    ) -> Array | tuple[Array, Array]:
        """A packed layout reads only `query`, or `query` and `key`. `mask` is another name."""
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("give either a sequence_descriptor or a mask")
        layout = find_member(QKVLayout, self.qkv_layout)
        qkv = [x for x in (query, key, value)[: layout._count_arrays()] if x is not None]
        self._check(qkv)

        def arrange(x: Array) -> Array:
            return x.swapaxes(0, 1) if self.transpose_batch_sequence else x

        result = run_attention(
            [*map(arrange, qkv)],
            layout,
            self._declare(sequence_descriptor if mask is None else mask, bias, deterministic),
            self.max_segments_per_seq,
            ContextParallelism(
                self.context_parallel_axis,
                self.context_parallel_strategy,
                self.context_parallel_causal_load_balanced,
            ),
            self.context_checkpoint_name,
            self.return_max_logit,
        )
        return (arrange(result[0]), result[1]) if isinstance(result, tuple) else arrange(result)


class RelativePositionBiases(nn.Module):
    """T5's learnt bias for each head and bucket of distances, as [1, heads, queries, keys]."""

    num_buckets: int
    max_distance: int
    num_attention_heads: int
    _: KW_ONLY
    embedding_init: Initializer = nn.linear.default_embed_init
    embedding_axes: LogicalAxes = ("heads", "relpos_buckets")
    dtype: Any = jnp.float32

    def _find_buckets(
        self, leads: np.ndarray[Any, Any], bidirectional: bool
    ) -> np.ndarray[Any, Any]:
        """`leads` are keys' positions less queries'.

        Of each direction's buckets, half hold one distance each, and the others grow geometrically.
        """
        count = self.num_buckets // 2 if bidirectional else self.num_buckets
        near, distances = count // 2, np.abs(leads) if bidirectional else np.maximum(-leads, 0)
        if not 0 < near < self.max_distance:
            raise ValueError(
                f"{self.num_buckets} buckets do not suit a max_distance of {self.max_distance}"
            )
        growth = np.log(np.maximum(distances, near) / near) / math.log(self.max_distance / near)
        # A distance on the edge of two buckets belongs to the later one.
        far = np.minimum(near + (growth * (count - near) + 1e-9).astype(int), count - 1)
        firsts = np.where(bidirectional & (leads > 0), count, 0)
        return np.asarray(firsts + np.where(distances < near, distances, far))

    @nn.compact
    def __call__(self, q_seqlen: int, k_seqlen: int, bidirectional: bool = True) -> Array:
        heads, span = self.num_attention_heads, q_seqlen + k_seqlen
        table = make_parameter(
            self,
            "rel_embedding",
            self.embedding_init,
            (heads, self.num_buckets),
            self.embedding_axes,
            self.dtype,
        )
        buckets = self._find_buckets(np.arange(span) - (q_seqlen - 1), bool(bidirectional))
        # Rows that are read one element shorter than they were written shift by one each. Unlike a
        # gather for each pair, this has a plain sum as its gradient.
        repeated = jnp.broadcast_to(table[:, buckets][:, None], (heads, q_seqlen, span))
        skewed = repeated.reshape(heads, -1)[:, : q_seqlen * (span - 1)]
        return skewed.reshape(1, heads, q_seqlen, span - 1)[..., q_seqlen - 1 :]
