"""The modules that are a norm, GEMMs or both. They quantize under the recipe of `autocast`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from te_mlir.jax._context import get_recipe
from te_mlir.jax._describe import (
    Linear,
    NormArguments,
    Weights,
    describe_mlp,
    describe_norm,
    find_activation,
)
from te_mlir.jax._layout import LogicalAxes, constrain
from te_mlir.jax._partition import run_partitioned
from te_mlir.jax.cpp_extensions.gemm import noop_collective_op_set
from te_mlir.jax.flax._base import LinearBase, NormBase, as_tuple, drop, make_norm
from te_mlir.jax.flax._collections import make_quantizers
from te_mlir.jax.flax._parameters import Initializer

__all__ = ["DenseGeneral", "LayerNorm", "LayerNormDenseGeneral", "LayerNormMLP"]

# For an MLP that is not one plan, those that jax.nn lacks. The clamped ones take their limit, alpha
# and offset.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "squared_relu": lambda x: nn.relu(x) ** 2,
    "linear": lambda x: x,
    "clamped_silu": lambda x, limit, alpha, _: (low := x.clip(max=limit)) * nn.sigmoid(alpha * low),
    "clamped_linear": lambda x, limit, _, offset: x.clip(-limit, limit) + offset,
}


class LayerNorm(nn.Module):
    """LayerNorm or RMSNorm over the input's last axis."""

    epsilon: float = 1e-6
    _: KW_ONLY
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: LogicalAxes = None
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: LogicalAxes = None
    dtype: Any = jnp.float32

    @nn.compact
    def _declare(self, shape: Sequence[int]) -> NormArguments:
        return make_norm(self, shape[-1], self.bias_init, self.bias_axes)

    def __call__(self, x: Array) -> Array:
        return run_partitioned(describe_norm((x, None), self._declare(x.shape), False))


class DenseGeneral(LinearBase):
    """A linear layer over the input's last axes."""

    features: int | Sequence[int]
    _: KW_ONLY
    use_bias: bool = True
    input_axes: LogicalAxes = None
    kernel_axes: LogicalAxes = None
    bias_axes: LogicalAxes = None

    def _make_weights(self, shape: Sequence[int]) -> Weights:
        inputs = shape[-self._count_contracted(len(shape)) :]
        options = self.kernel_axes, self.bias_axes, self.use_bias
        return Weights(None, (self._make_linear(inputs, self.features, *options),))

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        (linear,) = self._make_weights(inputs.shape).linears
        contracted = self._count_contracted(inputs.ndim)
        return self._multiply((inputs, self.input_axes), linear, contracted=contracted)


class LayerNormDenseGeneral(NormBase):
    """A norm and a linear layer. Returns the output, and the norm's or None."""

    features: int | Sequence[int]
    _: KW_ONLY
    dot_input_axes: LogicalAxes = None
    kernel_axes: LogicalAxes = None
    bias_axes: LogicalAxes = None
    # Divides the output.
    depth_scaling: float | None = None

    def _make_weights(self, shape: Sequence[int]) -> Weights:
        norm, options = self._make_norm(shape), (self.kernel_axes, self.bias_axes, self.use_bias)
        return Weights(norm, (self._make_linear(shape[-1:], self.features, *options),))

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array | None]:
        inputs = constrain(inputs, self.layernorm_input_axes)
        norm, (linear,) = self._make_weights(inputs.shape)
        x = inputs, self.dot_input_axes or self.layernorm_input_axes
        y = self._multiply(x, linear, norm=norm)
        if self.depth_scaling is not None:
            y = y / self.depth_scaling
        return y, self._get_norm_output(inputs, norm)


class LayerNormMLP(NormBase):
    """A norm and an MLP. Returns the output, and the norm's or None."""

    intermediate_dim: int = 2048
    _: KW_ONLY
    activations: Sequence[str] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rate: float = 0.0
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    dot_1_input_axes: LogicalAxes = None
    dot_2_input_axes: LogicalAxes = None
    kernel_axes_1: LogicalAxes = None
    kernel_axes_2: LogicalAxes = None
    bias_axes_1: LogicalAxes = None
    bias_axes_2: LogicalAxes = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"

    def _get_kernel_init(self) -> Initializer | None:
        if (given := self.kernel_init) is None:
            return None

        def init(key: Array, shape: Sequence[int], dtype: Any) -> Array:
            if len(shape) == 2:
                return given(key, shape, dtype)
            # Each part is a matrix, with the fans of one.
            keys = jax.random.split(key, shape[1])
            return jnp.stack([given(each, shape[::2], dtype) for each in keys], axis=1)

        return init

    def _activate(self, wide: Array, deterministic: bool) -> Array:
        """From [..., parts, width]."""
        parameters = find_activation(self.activations, self.activation_params)[1] or ()
        parts = zip(
            as_tuple(self.activations), jnp.unstack(wide.astype(jnp.float32), axis=-2), strict=True
        )
        first, *gates = (
            (_ACTIVATIONS.get(name) or getattr(jax.nn, name))(part, *parameters)
            for name, part in parts
        )
        return drop(
            self,
            (first * gates[0] if gates else first).astype(wide.dtype),
            0.0 if deterministic else self.intermediate_dropout_rate,
            self.intermediate_hidden_dropout_dims,
            self.intermediate_dropout_rng_name,
        )

    def _draw_dropout(self, deterministic: bool) -> tuple[float, Array] | None:
        if deterministic or not self.intermediate_dropout_rate:
            return None
        key = self.make_rng(self.intermediate_dropout_rng_name)
        return self.intermediate_dropout_rate, jax.random.bits(key, (4,), jnp.uint32)

    def _make_weights(self, shape: Sequence[int]) -> Weights:
        norm = self._make_norm(shape)
        outer, inner = shape[-1:], (len(as_tuple(self.activations)), self.intermediate_dim)
        up = self._make_kernel("wi_kernel", outer, inner, self.kernel_axes_1)
        down = self._make_kernel("wo_kernel", inner[1:], outer, self.kernel_axes_2)
        biases: list[Array | None] = [None, None]
        if self.use_bias:
            biases[0] = self._make_bias("wi_bias", inner, self.bias_axes_1)
            biases[1] = self._make_bias("wo_bias", outer, self.bias_axes_2)
        kernels = (up, self.kernel_axes_1), (down, self.kernel_axes_2)
        sets = [make_quantizers(self, get_recipe(), suffix) for suffix in ("_0", "_1")]
        return Weights(norm, tuple(map(Linear, kernels, biases, sets)))

    @nn.compact
    def __call__(self, inputs: Array, deterministic: bool = False) -> tuple[Array, Array | None]:
        inputs = constrain(inputs, self.layernorm_input_axes)
        norm, (up, down) = self._make_weights(inputs.shape)
        x = inputs, self.dot_1_input_axes or self.layernorm_input_axes
        drops = self.intermediate_dropout_rate and not deterministic
        if self.enable_low_rank_adaptation or (drops and self.intermediate_hidden_dropout_dims):
            wide = self._multiply(x, up, norm=norm, prefix="wi_")
            wide = checkpoint_name(wide, self.ffn1_ckpt_name)
            x = self._activate(wide, deterministic), self.dot_2_input_axes
            y = self._multiply(x, down, prefix="wo_")
        else:
            description = describe_mlp(
                x,
                [up.kernel, down.kernel],
                [up.bias, down.bias],
                norm=norm,
                activation=(self.activations, self.activation_params),
                sequence_first=self.transpose_batch_sequence,
                collectives=(noop_collective_op_set,) * 2,
                quantizers=[up.quantizers, down.quantizers],
                checkpoint_name=self.ffn1_ckpt_name,
                hidden_axes=self.dot_2_input_axes,
                dropout=self._draw_dropout(deterministic),
            )
            y = run_partitioned(description)
        return checkpoint_name(y, self.ffn2_ckpt_name), self._get_norm_output(inputs, norm)
