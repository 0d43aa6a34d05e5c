"""Gathers a kernel as FP8 codes, under the recipes that have one scale for it.

Each device casts its shard with the scale that the plan will use. What the gathered codes stand for
then goes to the plan, whose own cast gives the same codes again. So the plan, its results and its
state are those of an unquantized gather.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from te_mlir.common.recipe import Float8CurrentScaling, Format, QParams, Recipe
from te_mlir.jax._layout import Splits

_LIMIT = Format.E4M3.value.max_fwd
_EXPONENT_BITS = 0x7F800000


def gather(array: Array, splits: Splits) -> Array:
    for dimension, axes in enumerate(splits):
        if axes:
            array = lax.all_gather(array, axes, axis=dimension, tiled=True)
    return array


def can_gather_codes(recipe: Recipe | None) -> bool:
    """Block scaling casts a kernel twice, and the two copies are no smaller than a BF16 one."""
    if recipe is None or recipe.te_exact or not recipe.float8_per_tensor_scaling():
        return False
    return getattr(recipe, "backward_override", None) != "high_precision"


def _round(shard: Array, dtype: DTypeLike) -> Array:
    """As the plan reads it."""
    return shard.astype(dtype).astype(jnp.float32)


def _compute_scales(amaxes: Array, options: QParams) -> Array:
    """As te.compute_scale."""
    amaxes = jnp.maximum(amaxes, options.amax_epsilon)
    scales = jnp.minimum(_LIMIT / amaxes, np.finfo(np.float32).max)
    if options.power_2_scale:
        scales = (scales.view(jnp.int32) & _EXPONENT_BITS).view(jnp.float32)
    return jnp.where((amaxes > 0) & jnp.isfinite(amaxes), scales, 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _gather_codes(shard: Array, scales: Array, splits: Splits, dtype: DTypeLike) -> Array:
    """There is one scale, or one for each index of the whole kernel's first dimension."""
    own = scales = scales.reshape(-1, *(1,) * (shard.ndim - 1))
    if len(scales) > 1 and splits[0]:
        own = lax.dynamic_slice_in_dim(scales, len(shard) * lax.axis_index(splits[0]), len(shard))
    values = _round(shard, dtype)
    values = jnp.where(jnp.isinf(values), jnp.nan, (values * own).clip(-_LIMIT, _LIMIT))
    # As bytes, so that XLA neither widens the codes nor drops their rounding.
    codes = gather(values.astype(jnp.float8_e4m3fn).view(jnp.uint8), splits)
    return (codes.view(jnp.float8_e4m3fn).astype(jnp.float32) / scales).astype(shard.dtype)


def _scatter(splits: Splits, _dtype: DTypeLike, _: None, gradient: Array) -> tuple[Array, None]:
    for dimension, axes in enumerate(splits):
        if axes:
            gradient = lax.psum_scatter(gradient, axes, scatter_dimension=dimension, tiled=True)
    return gradient, None


_gather_codes.defvjp(lambda *arguments: (_gather_codes(*arguments), None), _scatter)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _take_slots(state: Array, scales: Array, amaxes: Array, first: int) -> Array:
    """The plan sees clipped values, so these slots get their amaxes from here."""
    return lax.dynamic_update_slice(state, scales, (first,))


_take_slots.defvjp(
    lambda state, scales, amaxes, first: (_take_slots(state, scales, amaxes, first), amaxes),
    lambda first, amaxes, seen: (lax.dynamic_update_slice(seen, amaxes, (first,)), None, None),
)


def gather_quantized(
    shard: Array,
    splits: Splits,
    *,
    recipe: Recipe,
    dtype: DTypeLike,
    state: Array | None,
    slots: range,
    amax_axes: tuple[str, ...],
    given_amaxes: Array | None,
) -> tuple[Array, Array | None]:
    """Returns the kernel and the state for the plan. The kernel has a slot for each group."""
    is_grouped = len(slots) > 1
    sizes = jnp.abs(_round(lax.stop_gradient(shard), dtype))
    sizes = sizes.reshape(len(shard) if is_grouped else 1, -1)
    # A maximum over devices need not keep a NaN, so it travels as a flag.
    finite = jnp.where(jnp.isfinite(sizes), sizes, 0).max(1)
    found = jnp.stack([finite, jnp.isinf(sizes).any(1), jnp.isnan(sizes).any(1)], axis=1)
    finite, has_infinity, has_nan = lax.pmax(gather(found, splits[:is_grouped]), amax_axes).T
    amaxes = jnp.where(has_nan, jnp.nan, jnp.where(has_infinity, jnp.inf, finite))
    if isinstance(recipe, Float8CurrentScaling):
        amaxes = amaxes if given_amaxes is None else given_amaxes
        scales = _compute_scales(amaxes, recipe.fp8_quant_fwd_weight or QParams())
    elif state is not None:
        kept = lax.stop_gradient(state)[slots.start : slots.stop]
        is_warm = (kept > 0) & jnp.isfinite(kept)
        scales = jnp.where(is_warm, kept, _compute_scales(finite, QParams()))
        state = _take_slots(state, scales, amaxes, slots.start)
    return _gather_codes(shard, scales, splits, dtype), state
