"""What the modules with kernels share: their fields, and how they make their parameters."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from te_mlir.jax._context import get_recipe
from te_mlir.jax._describe import Linear, NormArguments, Weights, describe_dense, describe_norm
from te_mlir.jax._layout import LogicalAxes
from te_mlir.jax._partition import run_partitioned
from te_mlir.jax.cpp_extensions.gemm import CollectiveOp
from te_mlir.jax.flax._collections import make_quantizers
from te_mlir.jax.flax._parameters import Initializer, make_parameter

_FAN_IN = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def drop(module: nn.Module, x: Array, rate: float, shared: Sequence[int], stream: str) -> Array:
    """Dropout with one mask along the axes `shared`. nn.Dropout fails on explicit mesh axes."""
    if not 0 <= rate < 1:
        raise ValueError(f"a dropout rate is {rate}, but must be in [0, 1)")
    if not rate:
        return x
    sharding = jax.typeof(x).sharding
    shape, spec = list(x.shape), list(sharding.spec)
    for axis in shared:
        shape[axis], spec[axis] = 1, None
    placed = sharding.update(spec=jax.P(*spec)) if any(spec) else None
    is_kept = jax.random.bernoulli(module.make_rng(stream), 1 - rate, shape, out_sharding=placed)
    return jnp.where(is_kept, x / (1 - rate), 0)


def make_norm(
    module: Any, width: int, bias_init: Initializer, bias_axes: LogicalAxes
) -> NormArguments:
    """From the fields that all modules with a norm have."""
    kind, is_centered, dtype = module.layernorm_type, module.zero_centered_gamma, module.dtype
    init = module.scale_init or (nn.initializers.zeros if is_centered else nn.initializers.ones)
    gamma, beta = make_parameter(module, "scale", init, [width], module.scale_axes, dtype), None
    if not kind.lower().startswith("rms"):
        beta = make_parameter(module, "ln_bias", bias_init, [width], bias_axes, dtype)
    return NormArguments(kind, gamma, beta, is_centered, module.epsilon)


class LinearBase(nn.Module, kw_only=True):
    axis: int | Sequence[int] = -1
    # That of the parameters. A module computes in the type of its input.
    dtype: Any = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros
    transpose_batch_sequence: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None

    def _count_contracted(self, rank: int, most: int | None = None) -> int:
        axes = [axis + rank if axis < 0 else axis for axis in as_tuple(self.axis)]
        if not axes or axes != list(range(rank - (most or len(axes)), rank)):
            raise ValueError(f"axis is {self.axis}, but only the input's last can be contracted")
        return len(axes)

    def _make_parameter(
        self, name: str, init: Initializer, shape: Sequence[int], axes: LogicalAxes
    ) -> Array:
        return make_parameter(self, name, init, shape, axes, self.dtype)

    def _get_kernel_init(self) -> Initializer | None:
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

    def _make_linear(
        self,
        inputs: Sequence[int],
        features: int | Sequence[int],
        kernel_axes: LogicalAxes,
        bias_axes: LogicalAxes,
        use_bias: bool,
    ) -> Linear:
        outputs = as_tuple(features)
        kernel = self._make_kernel("kernel", inputs, outputs, kernel_axes)
        bias = self._make_bias("bias", outputs, bias_axes) if use_bias else None
        return Linear((kernel, kernel_axes), bias, make_quantizers(self, get_recipe()))

    def _make_weights(self, shape: Sequence[int]) -> Weights:
        """For an input of that shape."""
        raise NotImplementedError

    @nn.compact
    def _declare(self, shape: Sequence[int]) -> Weights:
        """In place of a call, for a larger module that computes this one in its own plan."""
        return self._make_weights(shape)

    def _multiply(
        self,
        inputs: tuple[Array, LogicalAxes],
        linear: Linear,
        *,
        contracted: int = 1,
        norm: NormArguments | None = None,
        prefix: str = "",
    ) -> Array:
        description = describe_dense(
            inputs,
            linear.kernel,
            linear.bias,
            contracted=contracted,
            norm=norm,
            sequence_first=self.transpose_batch_sequence,
            collective=CollectiveOp.NONE,
            quantizers=linear.quantizers,
        )
        y = run_partitioned(description)
        if not self.enable_low_rank_adaptation:
            return y
        return self._adapt(y, self._normalize(inputs, norm), contracted, prefix)

    def _normalize(self, inputs: tuple[Array, LogicalAxes], norm: NormArguments | None) -> Array:
        if norm is None:
            return inputs[0]
        return run_partitioned(describe_norm(inputs, norm, self.transpose_batch_sequence))


class NormBase(LinearBase, kw_only=True):
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: LogicalAxes = None
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: LogicalAxes = None
    use_bias: bool = False
    return_layernorm_output: bool = False
    layernorm_input_axes: LogicalAxes = None

    def _make_norm(self, shape: Sequence[int]) -> NormArguments | None:
        self._count_contracted(len(shape), most=1)
        if not self.enable_layernorm:
            return None
        return make_norm(self, shape[-1], self.ln_bias_init, self.ln_bias_axes)

    def _get_norm_output(self, inputs: Array, norm: NormArguments | None) -> Array | None:
        if not self.return_layernorm_output:
            return None
        return self._normalize((inputs, self.layernorm_input_axes), norm)
