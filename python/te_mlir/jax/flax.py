"""Transformer Engine's Flax modules. They quantize under the recipe of `autocast`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from te_mlir.common.recipe import DelayedScaling
from te_mlir.jax._context import get_recipe
from te_mlir.jax._describe import (
    NormArguments,
    describe_dense,
    describe_mlp,
    describe_norm,
    find_activation,
)
from te_mlir.jax._layout import LogicalAxes, constrain
from te_mlir.jax._partition import run_partitioned
from te_mlir.jax._quantizers import (
    Quantizer,
    QuantizerSet,
    convert,
    make_set,
    merge_stacked,
    rounds_at_random,
)
from te_mlir.jax.cpp_extensions.gemm import CollectiveOp, noop_collective_op_set
from te_mlir.jax.sharding import global_mesh_resource

__all__ = [
    "DenseGeneral",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "convert_fp8_metas",
    "extend_logical_axis_rules",
    "merge_fp8_metas",
]

_STATE_COLLECTION = "fp8_metas"
_ROUNDING_STREAM = "sr_rng"
# The variables of a quantizer set are named TENSOR + suffix + _PART.
_TENSORS, _PARTS = ("x", "kernel", "grad"), ("scale", "amax_history")

_Initializer = Callable[..., Array]
_FAN_IN = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")

# For an MLP that is not one plan, those that jax.nn lacks. The clamped ones take their limit, alpha
# and offset.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "squared_relu": lambda x: nn.relu(x) ** 2,
    "linear": lambda x: x,
    "clamped_silu": lambda x, limit, alpha, _: (low := x.clip(max=limit)) * nn.sigmoid(alpha * low),
    "clamped_linear": lambda x, limit, _, offset: x.clip(-limit, limit) + offset,
}


def extend_logical_axis_rules(rules: Sequence[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """Adds rules for the names of te_mlir.jax.sharding, from the present MeshResource."""
    taken = {name for name, _ in rules}
    ours = global_mesh_resource()._rules
    return (*rules, *((name, axes or None) for name, axes in ours.items() if name not in taken))


def _map_sets(
    function: Callable[[QuantizerSet], QuantizerSet],
    collection: Mapping[str, Any],
    recipe: DelayedScaling,
) -> dict[str, Any]:
    """Applies `function` to the variables of each layer, as a set."""
    if not isinstance(recipe, DelayedScaling):
        raise TypeError(f"only DelayedScaling has {_STATE_COLLECTION}, not {recipe!r}")
    mapped: dict[str, Any] = {}
    for name, value in collection.items():
        if isinstance(value, Mapping):
            mapped[name] = _map_sets(function, value, recipe)
        elif name.startswith("x") and name.endswith("_scale"):
            suffix = name.removeprefix("x").removesuffix("_scale")
            names = [f"{tensor}{suffix}_{part}" for tensor in _TENSORS for part in _PARTS]
            structure = jax.tree.structure(make_set(recipe, None, None))
            quantizers = jax.tree.unflatten(structure, [collection[each] for each in names])
            mapped |= zip(names, jax.tree.leaves(function(quantizers)), strict=True)
    if unknown := set(collection) - set(mapped):
        raise ValueError(f"'{min(unknown)}' is not a variable of {_STATE_COLLECTION}")
    return mapped


def merge_fp8_metas(collections: Sequence[Any] | Mapping[str, Any], recipe: DelayedScaling) -> Any:
    """As `merge_quantizer_sets`, for values of the collection `fp8_metas`."""
    if isinstance(collections, Mapping):
        if any(leaf.ndim < 2 for leaf in jax.tree.leaves(collections)):
            raise ValueError("one collection has nothing to merge; give a list, or a stacked one")
        return _map_sets(merge_stacked, collections, recipe)
    if not collections:
        raise ValueError(f"there are no {_STATE_COLLECTION} to merge")
    return merge_fp8_metas(jax.tree.map(lambda *leaves: jnp.stack(leaves), *collections), recipe)


def convert_fp8_metas(collection: Mapping[str, Any], recipe: DelayedScaling) -> Any:
    """As `convert_quantizer_set`, for a value of the collection `fp8_metas`."""
    return _map_sets(lambda quantizers: convert(quantizers, recipe), collection, recipe)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


class _Base(nn.Module, kw_only=True):
    axis: int | Sequence[int] = -1
    # That of the parameters. A module computes in the type of its input.
    dtype: Any = jnp.float32
    kernel_init: _Initializer | None = None
    bias_init: _Initializer = nn.initializers.zeros
    transpose_batch_sequence: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None

    def _count_contracted(self, inputs: Array, most: int | None = None) -> int:
        axes = [axis + inputs.ndim if axis < 0 else axis for axis in _as_tuple(self.axis)]
        if not axes or axes != list(range(inputs.ndim - (most or len(axes)), inputs.ndim)):
            raise ValueError(f"axis is {self.axis}, but only the input's last can be contracted")
        return len(axes)

    def _make_parameter(
        self, name: str, init: _Initializer, shape: Sequence[int], axes: LogicalAxes
    ) -> Array:
        annotated: Any = nn.with_logical_partitioning(init, tuple(axes)) if axes else init
        parameter: Array = self.param(name, annotated, tuple(shape), self.dtype)
        return parameter

    def _get_kernel_init(self) -> _Initializer | None:
        return self.kernel_init

    def _make_kernel(
        self, name: str, inputs: Sequence[int], outputs: Sequence[int], axes: LogicalAxes = None
    ) -> Array:
        def init(key: Array, shape: Sequence[int], dtype: Any) -> Array:
            # As a matrix, whose fans are the layer's.
            matrix = math.prod(inputs), math.prod(outputs)
            return _FAN_IN(key, matrix, dtype).reshape(shape)

        return self._make_parameter(
            name, self._get_kernel_init() or init, (*inputs, *outputs), axes
        )

    def _adapt(self, y: Array, x: Array, contracted: int, prefix: str = "") -> Array:
        """Adds the low-rank term, which is never quantized, to the product `y` of `x`."""
        rank, alpha = self.low_rank_adaptation_dim, self.low_rank_adaptation_alpha
        if rank < 1:
            raise ValueError(f"low_rank_adaptation_dim is {rank}, but must be positive")
        *parts, width = y.shape[x.ndim - contracted :]
        down = self._make_kernel(f"{prefix}lora_a_kernel", x.shape[-contracted:], (*parts, rank))
        up = self._make_parameter(
            f"{prefix}lora_b_kernel", nn.initializers.zeros, (*parts, rank, width), None
        )
        narrow = jnp.tensordot(x, down.astype(x.dtype), contracted)
        term = jnp.einsum("...r,...rn->...n", narrow, up.astype(x.dtype))
        return y + (term if alpha is None else term * (alpha / rank))

    def _make_bias(self, name: str, shape: Sequence[int], axes: LogicalAxes) -> Array:
        # Fewer names than axes stand for the last ones.
        padded = (None,) * (len(shape) - len(axes)) + tuple(axes) if axes else None
        return self._make_parameter(name, self.bias_init, shape, padded)

    def _make_quantizers(self, suffix: str = "") -> QuantizerSet:
        recipe = get_recipe()
        if rounds_at_random(recipe):
            if self.has_rng(_ROUNDING_STREAM):
                return make_set(recipe, None, self.make_rng(_ROUNDING_STREAM))
            # A layer without a key takes one from its data.
            keyless: QuantizerSet = jax.tree.map(jnp.zeros_like, make_set(recipe, None, None))
            return keyless
        if not isinstance(recipe, DelayedScaling):
            return make_set(recipe, None, None)

        def make(tensor: str) -> Quantizer:
            def get(part: str) -> Array:
                def init() -> Any:
                    return getattr(make_set(recipe, None, None).x, part)

                value: Array = self.variable(
                    _STATE_COLLECTION, f"{tensor}{suffix}_{part}", init
                ).value
                return value

            return Quantizer(recipe, *map(get, _PARTS))

        return QuantizerSet(*map(make, _TENSORS))

    def _multiply(
        self,
        inputs: tuple[Array, LogicalAxes],
        kernel: tuple[Array, LogicalAxes],
        bias: Array | None,
        quantizers: QuantizerSet,
        *,
        contracted: int = 1,
        norm: NormArguments | None = None,
        prefix: str = "",
    ) -> Array:
        description = describe_dense(
            inputs,
            kernel,
            bias,
            contracted=contracted,
            norm=norm,
            sequence_first=self.transpose_batch_sequence,
            collective=CollectiveOp.NONE,
            quantizers=quantizers,
        )
        y = run_partitioned(description)
        if not self.enable_low_rank_adaptation:
            return y
        return self._adapt(y, self._normalize(inputs, norm), contracted, prefix)

    def _normalize(self, inputs: tuple[Array, LogicalAxes], norm: NormArguments | None) -> Array:
        if norm is None:
            return inputs[0]
        return run_partitioned(describe_norm(inputs, norm, self.transpose_batch_sequence))

    def _project(
        self,
        inputs: tuple[Array, LogicalAxes],
        features: int | Sequence[int],
        *,
        contracted: int,
        kernel_axes: LogicalAxes,
        bias_axes: LogicalAxes,
        use_bias: bool,
        norm: NormArguments | None = None,
    ) -> Array:
        outputs = _as_tuple(features)
        kernel = self._make_kernel("kernel", inputs[0].shape[-contracted:], outputs, kernel_axes)
        bias = self._make_bias("bias", outputs, bias_axes) if use_bias else None
        quantizers = self._make_quantizers()
        return self._multiply(
            inputs, (kernel, kernel_axes), bias, quantizers, contracted=contracted, norm=norm
        )


class DenseGeneral(_Base):
    """A linear layer over the input's last axes."""

    features: int | Sequence[int]
    _: KW_ONLY
    use_bias: bool = True
    input_axes: LogicalAxes = None
    kernel_axes: LogicalAxes = None
    bias_axes: LogicalAxes = None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        return self._project(
            (inputs, self.input_axes),
            self.features,
            contracted=self._count_contracted(inputs),
            kernel_axes=self.kernel_axes,
            bias_axes=self.bias_axes,
            use_bias=self.use_bias,
        )


class _NormBase(_Base, kw_only=True):
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: _Initializer | None = None
    scale_axes: LogicalAxes = None
    ln_bias_init: _Initializer = nn.initializers.zeros
    ln_bias_axes: LogicalAxes = None
    use_bias: bool = False
    return_layernorm_output: bool = False
    layernorm_input_axes: LogicalAxes = None

    def _make_norm(self, inputs: Array) -> NormArguments | None:
        self._count_contracted(inputs, most=1)
        if not self.enable_layernorm:
            return None
        neutral = nn.initializers.zeros if self.zero_centered_gamma else nn.initializers.ones
        shape = inputs.shape[-1:]
        gamma = self._make_parameter("scale", self.scale_init or neutral, shape, self.scale_axes)
        beta = None
        if not self.layernorm_type.lower().startswith("rms"):
            beta = self._make_parameter("ln_bias", self.ln_bias_init, shape, self.ln_bias_axes)
        return NormArguments(
            self.layernorm_type, gamma, beta, self.zero_centered_gamma, self.epsilon
        )

    def _get_norm_output(self, inputs: Array, norm: NormArguments | None) -> Array | None:
        if not self.return_layernorm_output:
            return None
        return self._normalize((inputs, self.layernorm_input_axes), norm)


class LayerNormDenseGeneral(_NormBase):
    """A norm and a linear layer. Returns the output, and the norm's or None."""

    features: int | Sequence[int]
    _: KW_ONLY
    dot_input_axes: LogicalAxes = None
    kernel_axes: LogicalAxes = None
    bias_axes: LogicalAxes = None
    # Divides the output.
    depth_scaling: float | None = None

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array | None]:
        inputs, norm = constrain(inputs, self.layernorm_input_axes), self._make_norm(inputs)
        y = self._project(
            (inputs, self.dot_input_axes or self.layernorm_input_axes),
            self.features,
            contracted=1,
            kernel_axes=self.kernel_axes,
            bias_axes=self.bias_axes,
            use_bias=self.use_bias,
            norm=norm,
        )
        if self.depth_scaling is not None:
            y = y / self.depth_scaling
        return y, self._get_norm_output(inputs, norm)


class LayerNormMLP(_NormBase):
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

    def _get_kernel_init(self) -> _Initializer | None:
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
            _as_tuple(self.activations), jnp.unstack(wide.astype(jnp.float32), axis=-2), strict=True
        )
        first, *gates = (
            (_ACTIVATIONS.get(name) or getattr(jax.nn, name))(part, *parameters)
            for name, part in parts
        )
        dropout = nn.Dropout(
            self.intermediate_dropout_rate,
            self.intermediate_hidden_dropout_dims,
            deterministic,
            self.intermediate_dropout_rng_name,
        )
        dropped: Array = dropout((first * gates[0] if gates else first).astype(wide.dtype))
        return dropped

    def _draw_dropout(self, deterministic: bool) -> tuple[float, Array] | None:
        if deterministic or not self.intermediate_dropout_rate:
            return None
        key = self.make_rng(self.intermediate_dropout_rng_name)
        return self.intermediate_dropout_rate, jax.random.bits(key, (4,), jnp.uint32)

    @nn.compact
    def __call__(self, inputs: Array, deterministic: bool = False) -> tuple[Array, Array | None]:
        inputs, norm = constrain(inputs, self.layernorm_input_axes), self._make_norm(inputs)
        outer, inner = inputs.shape[-1:], (len(_as_tuple(self.activations)), self.intermediate_dim)
        up = self._make_kernel("wi_kernel", outer, inner, self.kernel_axes_1)
        down = self._make_kernel("wo_kernel", inner[1:], outer, self.kernel_axes_2)
        biases: list[Array | None] = [None, None]
        if self.use_bias:
            biases[0] = self._make_bias("wi_bias", inner, self.bias_axes_1)
            biases[1] = self._make_bias("wo_bias", outer, self.bias_axes_2)
        x = inputs, self.dot_1_input_axes or self.layernorm_input_axes
        kernels = (up, self.kernel_axes_1), (down, self.kernel_axes_2)
        sets = self._make_quantizers("_0"), self._make_quantizers("_1")
        drops = self.intermediate_dropout_rate and not deterministic
        if self.enable_low_rank_adaptation or (drops and self.intermediate_hidden_dropout_dims):
            wide = self._multiply(x, kernels[0], biases[0], sets[0], norm=norm, prefix="wi_")
            wide = checkpoint_name(wide, self.ffn1_ckpt_name)
            x = self._activate(wide, deterministic), self.dot_2_input_axes
            y = self._multiply(x, kernels[1], biases[1], sets[1], prefix="wo_")
        else:
            description = describe_mlp(
                x,
                kernels,
                biases,
                norm=norm,
                activation=(self.activations, self.activation_params),
                sequence_first=self.transpose_batch_sequence,
                collectives=(noop_collective_op_set,) * 2,
                quantizers=sets,
                checkpoint_name=self.ffn1_ckpt_name,
                hidden_axes=self.dot_2_input_axes,
                dropout=self._draw_dropout(deterministic),
            )
            y = run_partitioned(description)
        return checkpoint_name(y, self.ffn2_ckpt_name), self._get_norm_output(inputs, norm)
