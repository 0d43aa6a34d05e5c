"""A transformer layer, and the modules of attention."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from te_mlir.jax._devices import find_mesh
from te_mlir.jax._layout import constrain, find_axes
from te_mlir.jax._partition import run_partitioned
from te_mlir.jax._transformer import TransformerArguments, describe_transformer
from te_mlir.jax.flax._base import drop
from te_mlir.jax.flax._dot_product import DotProductAttention, Mask, RelativePositionBiases
from te_mlir.jax.flax._multihead import AttentionFields, MultiHeadAttention
from te_mlir.jax.flax._parameters import Initializer, extend_logical_axis_rules
from te_mlir.jax.flax.module import LayerNorm, LayerNormMLP
from te_mlir.jax.sharding import (
    BATCH_AXES,
    HEAD_AXES,
    HIDDEN_TP_AXES,
    W_FSDP_AXES,
    W_JOINED_AXES,
    W_NO_SHARD_AXES,
    W_TP_AXES,
)

__all__ = [
    "DotProductAttention",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
]


class TransformerLayerType(enum.Enum):
    """A decoder has cross-attention too. A language model's layers are causal encoders."""

    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(AttentionFields):
    """Attention and an MLP, each with a norm, dropout and a residual."""

    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    _: KW_ONLY
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[str] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    apply_residual_connection_post_layernorm: bool = False
    # The norm of self-attention's input moves to the layer's output.
    output_layernorm: bool = False
    float32_attention_logits: bool = False
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: str = "causal"
    self_attn_bias_type: str | None = None
    enable_relative_embedding: bool = True
    relative_embedding: nn.Module | None = None
    drop_path: float = 0.0
    # False calls each submodule, so that checkpoint policies and interceptors see its result.
    one_plan: bool = True

    def _is_decoder(self) -> bool:
        return TransformerLayerType(self.layer_type) == TransformerLayerType.DECODER

    def _make_bias(self, length: int) -> Array | None:
        if not self.enable_relative_embedding:
            return None
        module = self.relative_embedding or RelativePositionBiases(
            32,
            128,
            self.num_attention_heads,
            embedding_init=nn.initializers.variance_scaling(1.0, "fan_avg", "uniform"),
            dtype=self.dtype,
            name="relpos_bias",
        )
        bias: Array = module(length, length, not self._is_decoder())
        return bias

    def _make_attention(self, name: str, **own: Any) -> MultiHeadAttention:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")
        names = {field.name for field in dataclasses.fields(AttentionFields)} - {"name", "parent"}
        return MultiHeadAttention(
            self.hidden_size // self.num_attention_heads,
            self.num_attention_heads,
            attention_dropout=self.attention_dropout,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            kernel_init=self.mha_kernel_init,
            name=name,
            **{each: getattr(self, each) for each in names},
            **own,
        )

    def _make_mlp(self) -> LayerNormMLP:
        return LayerNormMLP(
            self.mlp_hidden_size,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_hidden_dropout_dims=self.intermediate_dropout_dims,
            kernel_init=self.mlp_kernel_init,
            ln_bias_axes=(W_NO_SHARD_AXES,),
            kernel_axes_1=(W_FSDP_AXES, W_JOINED_AXES, W_TP_AXES),
            kernel_axes_2=(W_TP_AXES, W_FSDP_AXES),
            bias_axes_1=(W_JOINED_AXES, W_TP_AXES),
            bias_axes_2=(W_NO_SHARD_AXES,),
            layernorm_input_axes=self._get_axes(outside=True),
            dot_1_input_axes=self._get_axes(),
            dot_2_input_axes=self._get_axes(HIDDEN_TP_AXES),
            name="mlp",
            **self._get_norm_fields(),
            **self._get_linear_fields("mlp"),
        )

    def _make_output_norm(self) -> LayerNorm | None:
        if not self.output_layernorm:
            return None
        own: dict[str, Any] = {"bias_axes": (W_NO_SHARD_AXES,), "dtype": self.dtype}
        return LayerNorm(name="output_layernorm", **own, **self._get_norm_fields())

    def _fits_one_plan(self, inputs: Array, deterministic: bool) -> bool:
        """The plan has no cross-attention, adapters or shared masks, and splits only the batch."""
        shares_masks = (
            self.drop_path
            or (self.hidden_dropout and self.hidden_dropout_dims)
            or (self.intermediate_dropout and self.intermediate_dropout_dims)
        )
        names = {*self._get_axes(outside=True), *self._get_axes(), HEAD_AXES, W_TP_AXES}
        mesh = find_mesh([inputs])
        return not (
            self._is_decoder()
            or self._list_adapted()
            or (shares_masks and not deterministic)
            or not inputs.size
            or any(find_axes(name, mesh) for name in names - {BATCH_AXES})
        )

    def _run_one_plan(
        self,
        inputs: Array,
        attention: MultiHeadAttention,
        mask: Mask,
        bias: Array | None,
        deterministic: bool,
    ) -> Array:
        weights, arguments = attention._declare(inputs.shape, mask, bias, deterministic)
        hidden, intermediate = (
            0.0 if deterministic else float(rate)
            for rate in (self.hidden_dropout, self.intermediate_dropout)
        )
        if (hidden or intermediate) and arguments.key is None:
            arguments = arguments._replace(key=self.make_rng(self.dropout_rng_name))
        norm = self._make_output_norm()
        given = TransformerArguments(
            weights,
            arguments,
            attention.head_dim,
            self._make_mlp()._declare(inputs.shape),
            (self.mlp_activations, self.mlp_activation_params),
            norm._declare(inputs.shape) if norm else None,
            hidden,
            intermediate,
            self.apply_residual_connection_post_layernorm,
        )
        return run_partitioned(describe_transformer(inputs, self._get_axes(), given))

    def _add_branch(
        self, x: Array, branch: tuple[Array, Array | None], drop_path: float, deterministic: bool
    ) -> Array:
        """`branch` is a result and, if that is the residual, the result of its norm."""
        y, normed = branch
        in_sample = 0 if self.transpose_batch_sequence else 1, 2
        for rate, dims in (self.hidden_dropout, self.hidden_dropout_dims), (drop_path, in_sample):
            y = drop(self, y, 0.0 if deterministic else rate, dims, self.dropout_rng_name)
        axes = self._get_axes(outside=True)
        return constrain(x if normed is None else normed, axes) + constrain(y, axes)

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        encoded: Array | None = None,
        attention_mask: Mask = None,
        encoder_decoder_mask: Mask = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
    ) -> Array:
        """With `decode`, self-attention keeps its keys and values in the collection `cache`."""
        x, is_decoder = jnp.asarray(inputs), self._is_decoder()
        self._check_inputs(x)
        if (encoded is None) == is_decoder or (encoder_decoder_mask is not None and not is_decoder):
            raise ValueError(
                "a decoder needs `encoded`, and an encoder takes neither that nor its mask; "
                "the layer's own mask is attention_mask"
            )
        length = x.shape[0 if self.transpose_batch_sequence else 1]
        bias = self._make_bias(max_decode_length if decode and max_decode_length else length)
        attention = self._make_attention(
            "self_attention" if is_decoder else "attention",
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
        )
        if self.one_plan and not decode and self._fits_one_plan(x, deterministic):
            return self._run_one_plan(x, attention, attention_mask, bias, deterministic)
        position = attention.get_variable("cache", "cache_index") if decode else None
        branch = attention(x, x, attention_mask, bias, decode=decode, deterministic=deterministic)
        x = self._add_branch(x, branch, self.drop_path, deterministic)
        if encoded is not None:
            cross = self._make_attention("encoder_decoder_attention", attn_mask_type="padding")
            branch = cross(
                x, encoded, encoder_decoder_mask, deterministic=deterministic, query_offset=position
            )
            x = self._add_branch(x, branch, 0.0, deterministic)
        x = self._add_branch(x, self._make_mlp()(x, deterministic), self.drop_path, deterministic)
        norm = self._make_output_norm()
        return constrain(norm(x), self._get_axes(outside=True)) if norm else x
