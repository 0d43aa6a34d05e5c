"""Attention with its projections."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from te_mlir.common._layer_specs import Rope
from te_mlir.jax._attend import AttentionArguments, attend, rotate
from te_mlir.jax._describe import Weights
from te_mlir.jax._devices import find_mesh
from te_mlir.jax._layout import constrain, require_resource
from te_mlir.jax.flax._dot_product import DotProductAttention, Mask
from te_mlir.jax.flax._parameters import Initializer
from te_mlir.jax.flax.module import DenseGeneral, LayerNormDenseGeneral
from te_mlir.jax.sharding import (
    BATCH_AXES,
    HIDDEN_AXES,
    HIDDEN_TP_AXES,
    SEQLEN_AXES,
    SEQLEN_CP_AXES,
    SEQLEN_TP_AXES,
    W_FSDP_AXES,
    W_JOINED_AXES,
    W_NO_SHARD_AXES,
    W_TP_AXES,
    global_mesh_resource,
)

_LORA_PARTS = "qkv_proj", "output_proj", "mlp"
_LORA_SCOPES: dict[str, set[str]] = {
    "none": set(),
    "all": {*_LORA_PARTS},
    **{part: {part} for part in _LORA_PARTS},
    **{f"exclude_{part}": {*_LORA_PARTS} - {part} for part in _LORA_PARTS},
}
_FAN_IN = nn.initializers.variance_scaling(1.0, "fan_in", "normal")
# What the policies of jax.checkpoint call the result of each projection.
_CHECKPOINT_NAMES = {"qkv": "combined_qkv_proj", "kv": "combined_kv_proj"}


class AttentionFields(nn.Module, kw_only=True):
    """Those that a TransformerLayer hands to its attention under the same names."""

    num_gqa_groups: int | None = None
    dropout_rng_name: str = "dropout"
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    enable_rotary_pos_emb: bool = False
    # The least and the greatest time scale.
    rotary_pos_emb_windows: tuple[float, float] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str | None = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: tuple[int, int] | None = None
    softmax_type: str = "vanilla"

    def _list_adapted(self) -> set[str]:
        scope = (self.low_rank_adaptation_scope or "none").lower()
        if scope not in _LORA_SCOPES:
            raise ValueError(
                f"low_rank_adaptation_scope is {scope!r}, not one of {[*_LORA_SCOPES]}"
            )
        return _LORA_SCOPES[scope]

    def _get_linear_fields(self, part: str) -> dict[str, Any]:
        return {
            "use_bias": self.use_bias,
            "bias_init": self.bias_init,
            "dtype": self.dtype,
            "transpose_batch_sequence": bool(self.transpose_batch_sequence),
            "enable_low_rank_adaptation": part in self._list_adapted(),
            "low_rank_adaptation_dim": self.low_rank_adaptation_dim,
            "low_rank_adaptation_alpha": self.low_rank_adaptation_alpha,
        }

    def _get_norm_fields(self) -> dict[str, Any]:
        return {
            "layernorm_type": self.layernorm_type,
            "epsilon": self.layernorm_epsilon,
            "zero_centered_gamma": self.zero_centered_gamma,
            "scale_axes": (W_NO_SHARD_AXES,),
        }

    def _get_axes(self, last: str = HIDDEN_AXES, *, outside: bool = False) -> tuple[str, ...]:
        """The logical axes of an activation. Sequence parallelism splits it `outside` the GEMMs."""
        sequence = SEQLEN_CP_AXES if global_mesh_resource().cp_resource else SEQLEN_AXES
        rows = BATCH_AXES, SEQLEN_TP_AXES if outside and self.enable_sequence_parallel else sequence
        return *(rows[::-1] if self.transpose_batch_sequence else rows), last

    def _check_inputs(self, x: Array) -> None:
        if x.ndim != 3:
            raise ValueError(f"an input has the shape {x.shape}, but needs three axes")
        require_resource(find_mesh([x]))


class MultiHeadAttention(AttentionFields):
    """A norm, projections, attention and a projection. Returns the output, and the norm's or None.

    As in T5, scores are not scaled unless `scale_attn_logits`; the query's kernel starts smaller.
    """

    head_dim: int
    num_attention_heads: int
    _: KW_ONLY
    attention_dropout: float = 0.0
    input_layernorm: bool = True
    return_layernorm_output: bool = False
    kernel_init: Initializer | None = None
    attn_mask_type: str = "causal"
    attn_bias_type: str | None = None
    float32_logits: bool = False

    def _count_groups(self) -> int:
        heads = self.num_attention_heads
        groups = heads if self.num_gqa_groups is None else self.num_gqa_groups
        if groups < 1 or heads % groups:
            raise ValueError(f"num_gqa_groups is {groups}, but must divide the {heads} heads")
        return groups

    def _make_rope(self) -> Rope | None:
        if not self.enable_rotary_pos_emb:
            return None
        method, size = self.rotary_pos_emb_group_method.lower().strip(), self.head_dim
        if method not in ("consecutive", "alternate"):
            raise ValueError(f"the group method is 'consecutive' or 'alternate', not {method!r}")
        least, most = self.rotary_pos_emb_windows
        if size % 2 or min(least, most) <= 0:
            raise ValueError("RoPE needs an even head_dim and positive rotary_pos_emb_windows")
        frequencies = ((least / most) ** (at / size) / least for at in range(0, size, 2))
        return Rope(tuple(frequencies), interleaved=method == "consecutive")

    def _make_kernel_init(self, has_query: bool) -> Initializer:
        """Each part of a kernel is a matrix, with the fans of one."""
        given = self.kernel_init or _FAN_IN
        divisor = math.sqrt(self.head_dim) if has_query and self.scaled_query_init else 1

        def init(key: Array, shape: Sequence[int], dtype: Any) -> Array:
            if len(shape) == 2:
                return given(key, shape, dtype) / divisor
            first, *rest = (given(k, shape[::2], dtype) for k in jax.random.split(key, shape[1]))
            return jnp.stack([first / divisor, *rest], axis=1)

        return init

    def _make_projections(self, is_self: bool) -> tuple[LayerNormDenseGeneral, list[DenseGeneral]]:
        """The one that gives the queries, and any others."""
        wide, narrow = (n * self.head_dim for n in (self.num_attention_heads, self._count_groups()))
        shapes: dict[str, tuple[int, ...]] = {
            "query": (wide,),
            "key": (narrow,),
            "value": (narrow,),
        }
        if self.fuse_qkv_params and is_self and wide == narrow:
            shapes = {"qkv": (3, wide)}
        elif self.fuse_qkv_params:
            shapes = {"query": (wide,), "kv": (2, narrow)}

        def get_fields(name: str) -> dict[str, Any]:
            axes = (W_JOINED_AXES, W_TP_AXES)[-len(shapes[name]) :]
            return self._get_linear_fields("qkv_proj") | {
                "name": name,
                "features": shapes[name],
                "kernel_init": self._make_kernel_init(has_query=name.startswith("q")),
                "kernel_axes": (W_FSDP_AXES, *axes),
                "bias_axes": axes,
            }

        first, *others = shapes
        with_norm = LayerNormDenseGeneral(
            enable_layernorm=self.input_layernorm,
            return_layernorm_output=self.return_layernorm_output or bool(is_self and others),
            ln_bias_axes=(W_NO_SHARD_AXES,),
            layernorm_input_axes=self._get_axes(outside=True),
            dot_input_axes=self._get_axes(),
            **self._get_norm_fields(),
            **get_fields(first),
        )
        axes = self._get_axes()
        return with_norm, [DenseGeneral(input_axes=axes, **get_fields(name)) for name in others]

    def _make_output_projection(self, width: int) -> DenseGeneral:
        return DenseGeneral(
            width,
            kernel_init=self._make_kernel_init(has_query=False),
            input_axes=self._get_axes(HIDDEN_TP_AXES),
            kernel_axes=(W_TP_AXES, W_FSDP_AXES),
            bias_axes=(W_NO_SHARD_AXES,),
            name="out",
            **self._get_linear_fields("output_proj"),
        )

    def _make_arguments(
        self, mask: Mask, bias: Array | None, deterministic: bool
    ) -> AttentionArguments:
        core = DotProductAttention(
            self.head_dim,
            self.num_attention_heads,
            attention_dropout=self.attention_dropout,
            attn_mask_type=self.attn_mask_type,
            attn_bias_type=self.attn_bias_type,
            dropout_rng_name=self.dropout_rng_name,
            scale_factor=None if self.scale_attn_logits else 1.0,
            window_size=self.window_size,
            softmax_type=self.softmax_type,
        )
        return core._declare(mask, bias, deterministic)._replace(rope=self._make_rope())

    @nn.compact
    def _declare(
        self, shape: Sequence[int], mask: Mask, bias: Array | None, deterministic: bool
    ) -> tuple[Weights, AttentionArguments]:
        """In place of a call of self-attention, for a layer that computes it in its own plan."""
        first, others = self._make_projections(is_self=True)
        norm, linears = first._declare(shape)
        for each in others:
            linears += each._declare(shape).linears
        mixed = *shape[:-1], self.num_attention_heads * self.head_dim
        linears += self._make_output_projection(shape[-1])._declare(mixed).linears
        arguments = self._make_arguments(mask, bias, deterministic)
        spec = arguments.spec._replace(
            heads=self.num_attention_heads,
            kv_heads=self._count_groups(),
            batch_first=not self.transpose_batch_sequence,
        )
        return Weights(norm, linears), arguments._replace(spec=spec)

    def _arrange(self, x: Array) -> Array:
        """Between the module's layout and that with the batch first, either way."""
        return x.swapaxes(0, 1) if self.transpose_batch_sequence else x

    def _use_cache(
        self, qkv: list[Array], arguments: AttentionArguments
    ) -> tuple[list[Array], AttentionArguments]:
        """Appends the new keys and values. The call that makes the cache leaves it empty."""
        *apart, joined = qkv
        query, *new = [*apart, *jnp.unstack(joined, axis=2)] if len(qkv) < 3 else qkv
        is_made = self.has_variable("cache", "cache_index")
        caches = [
            self.variable("cache", name, jnp.zeros_like, self._arrange(each))
            for name, each in zip(("cached_key", "cached_value"), new, strict=True)
        ]
        index = self.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
        if not is_made:
            return qkv, arguments
        first, count = jnp.asarray(index.value), query.shape[1]
        if arguments.rope:
            query, new[0] = (rotate(each, arguments.rope, first) for each in (query, new[0]))
        for cache, each in zip(caches, new, strict=True):
            old = self._arrange(jnp.asarray(cache.value))
            if old.shape[0] != len(each):
                raise ValueError(f"the cache has a batch of {len(old)}, and the input {len(each)}")
            if any((sharding := jax.typeof(each).sharding).spec):
                old = jax.reshard(old, sharding)
            cache.value = self._arrange(lax.dynamic_update_slice_in_dim(old, each, first, axis=1))
        index.value = first + count
        bias, room = arguments.bias, old.shape[1]
        if bias is not None:
            if bias.shape[-2:] != (room, room):
                raise ValueError(
                    f"the bias is {bias.shape}, but decoding needs one for all {room} positions "
                    "of the cache; a TransformerLayer takes that number as max_decode_length"
                )
            bias = lax.dynamic_slice_in_dim(bias, first, count, axis=2)
        spec = arguments.spec._replace(bottom_right=True)
        arguments = arguments._replace(spec=spec, bias=bias, rope=None, cached=first + count)
        return [query, *(self._arrange(cache.value) for cache in caches)], arguments

    @nn.compact
    def __call__(
        self,
        inputs_q: Array,
        inputs_kv: Array,
        mask: Mask = None,
        bias: Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
        query_offset: Array | int | None = None,
    ) -> tuple[Array, Array | None]:
        """It is self-attention if both inputs are one object. Else only the first is normalized.

        `query_offset` is the first query's position for RoPE, in cross-attention that decodes.
        """
        self._check_inputs(inputs_q)
        self._check_inputs(inputs_kv)
        is_self = inputs_q is inputs_kv
        first, others = self._make_projections(is_self)
        query, normed = first(inputs_q)
        source = normed if is_self and normed is not None else inputs_kv
        qkv = []
        for module, y in zip([first, *others], [query, *(f(source) for f in others)], strict=True):
            named = checkpoint_name(
                y, _CHECKPOINT_NAMES.get(str(module.name), f"{module.name}_proj")
            )
            heads = y.shape[-1] // self.head_dim
            qkv.append(self._arrange(named.reshape(*y.shape[:-1], heads, self.head_dim)))
        arguments = self._make_arguments(mask, bias, deterministic)
        if query_offset is not None:
            if decode or arguments.spec.causal or arguments.spec.window != (-1, -1):
                raise NotImplementedError(
                    "cross-attention that decodes takes no cache, causal mask or window_size"
                )
            arguments = arguments._replace(query_offset=jnp.asarray(query_offset, jnp.int32))
        if decode:
            qkv, arguments = self._use_cache(qkv, arguments)
        mixed = self._arrange(attend(qkv, arguments, "context"))
        y = self._make_output_projection(inputs_q.shape[-1])(lax.collapse(mixed, 2))
        y = checkpoint_name(constrain(y, self._get_axes(outside=True)), "out_proj")
        return y, normed if self.return_layernorm_output else None
