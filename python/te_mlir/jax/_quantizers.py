"""Quantizers, and how the state that they keep is made, advanced and merged."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from te_mlir.common._blocks import Block, Dense, GroupedDense, Projection
from te_mlir.common._graph import Operand
from te_mlir.common._plans import Request
from te_mlir.common.recipe import DelayedScaling, NVFP4BlockScaling, Recipe
from te_mlir.jax._devices import find_target
from te_mlir.jax._ffi import Site, plans

# The rounding state is FP32, so that it can come back as a cotangent. It holds integers below this.
_ROUNDING_MODULUS = 1 << 24


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizer:
    """Only the state that the recipe keeps is not None."""

    recipe: Recipe = field(metadata={"static": True})
    # Delayed scaling: [1] and [length], or [groups] and [groups, length].
    scale: Array | None = None
    amax_history: Array | None = None
    # NVFP4's gradient: three words of a key, and the number of steps.
    stochastic_rounding_rng_state: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """The quantizers of one GEMM layer. Its cotangent is its state after the step."""

    x: Quantizer | None
    kernel: Quantizer | None
    dgrad: Quantizer | None

    @property
    def recipe(self) -> Recipe | None:
        recipes = {each.recipe if each else None for each in (self.x, self.kernel, self.dgrad)}
        if len(recipes) > 1:
            raise ValueError("the quantizers of a set must have one recipe, or all be None")
        return recipes.pop()


noop_quantizer_set = QuantizerSet(None, None, None)


def rounds_at_random(recipe: Recipe | None) -> bool:
    return isinstance(recipe, NVFP4BlockScaling) and not recipe.disable_stochastic_rounding


def make_set(
    recipe: Recipe | None, groups: int | None, key: Array | None, index: int = 0
) -> QuantizerSet:
    if recipe is None:
        return noop_quantizer_set
    if isinstance(recipe, DelayedScaling):
        rows = () if groups is None else (groups,)
        # Each has arrays of its own, so that the set can be donated.
        return QuantizerSet(
            *(
                Quantizer(
                    recipe,
                    jnp.ones(groups or 1, jnp.float32),
                    jnp.zeros((*rows, recipe.amax_history_len), jnp.float32),
                )
                for _ in range(3)
            )
        )
    plain, state = Quantizer(recipe), None
    if rounds_at_random(recipe):
        key = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
        words = jax.random.bits(key, (4,), jnp.uint32) % _ROUNDING_MODULUS
        state = words.at[-1].set(0).astype(jnp.float32)
    return QuantizerSet(plain, plain, Quantizer(recipe, stochastic_rounding_rng_state=state))


def _update_scales(recipe: Recipe, scales: Array, histories: Array) -> tuple[Array, Array]:
    """Runs the compiler's update on a layer's slots, whose histories start with an amax."""
    groups, size = len(scales) // 3, 16
    # Any layer with as many slots has the same update.
    block: Block = Dense(Projection("layer", ("kernel",)))
    operands = [Operand("x", (size, size), "bf16"), Operand("kernel", (size, size), "bf16")]
    if groups > 1:
        block = GroupedDense("layer", transposed=True)
        operands[1:] = (
            Operand("kernel", (groups, size, size), "bf16"),
            Operand("group_sizes", (groups,), "i32"),
        )
    target, options = find_target([scales, histories]), (("inference", True),)
    request = Request(type(block), block, (*operands,), "bf16", recipe._attribute, target, options)
    state = {"scale": scales, "amax_history": histories}
    state = plans.get((request, False)).run("update_scales", state, Site())
    return state["scale"], state["amax_history"]


def join_state(quantizers: QuantizerSet) -> tuple[Array, Array]:
    """The scales and histories of a delayed set, in the order of a program's slots."""
    recipe = quantizers.recipe
    assert isinstance(recipe, DelayedScaling)
    leaves = jax.tree.leaves(quantizers)
    groups, length = leaves[0].size if leaves else 1, recipe.amax_history_len
    found = [(leaf.size, leaf.dtype) for leaf in leaves]
    if found != [(groups, jnp.float32), (groups * length, jnp.float32)] * 3:
        raise ValueError(
            f"each quantizer of this recipe has an FP32 scale and a history of {length}, "
            f"but the set holds {[jax.typeof(leaf) for leaf in leaves]}"
        )
    histories = [history.reshape(groups, length) for history in leaves[1::2]]
    scales = jnp.concatenate([scale.ravel() for scale in leaves[::2]])
    # The cotangent of a set that did not reach the loss is zeros. It stands for the first state.
    return jnp.where(scales == 0, 1, scales), jnp.concatenate(histories)


def _split_state(like: QuantizerSet, scales: Array, histories: Array) -> QuantizerSet:
    pairs = zip(jnp.split(scales, 3), jnp.split(histories, 3), strict=True)
    parts = iter([part for pair in pairs for part in pair])
    split: QuantizerSet = jax.tree.map(lambda leaf: next(parts).reshape(leaf.shape), like)
    return split


def advance(quantizers: QuantizerSet, amaxes: Array) -> QuantizerSet:
    """The set after a step whose casts saw `amaxes`."""
    recipe = quantizers.recipe
    if not isinstance(recipe, DelayedScaling):
        stepped: QuantizerSet = jax.tree.map(
            lambda state: state.at[-1].add(1) % _ROUNDING_MODULUS, quantizers
        )
        return stepped
    scales, histories = join_state(quantizers)
    histories = histories.at[:, 0].max(amaxes)
    return _split_state(quantizers, *_update_scales(recipe, scales, histories))


def merge_stacked(sets: QuantizerSet) -> QuantizerSet:
    merged: QuantizerSet = jax.tree.map(functools.partial(jnp.max, axis=0), sets)
    if not isinstance(merged.recipe, DelayedScaling):
        return merged

    def pick(quantizer: Any) -> Array:
        """The scale of the microbatch with the largest amax. An unused set has only zeros."""
        newest = quantizer.amax_history[..., -1].reshape(quantizer.scale.shape)
        newest = jnp.nan_to_num(newest, nan=jnp.inf)
        counts = (newest == newest.max(axis=0)) & (quantizer.scale > 0)
        scale = jnp.where(counts, quantizer.scale, jnp.inf).min(axis=0)
        return jnp.where(counts.any(axis=0), scale, 1).ravel()

    histories = join_state(merged)[1]
    picked = jnp.concatenate([pick(each) for each in (sets.x, sets.kernel, sets.dgrad)])
    # The update is run again, from histories in which the newest amax is still pending. They have
    # lost their oldest amax, which `picked` still allows for.
    derived, _ = _update_scales(merged.recipe, picked, jnp.roll(histories, 1, axis=1))
    return _split_state(merged, jnp.minimum(picked, derived), histories)
