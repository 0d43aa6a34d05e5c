"""Quantizers: a recipe, and the state that it keeps for one tensor of a layer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from te_mlir.common._blocks import Block, Dense, GroupedDense, Projection
from te_mlir.common._graph import Operand
from te_mlir.common._plans import Request
from te_mlir.common.recipe import DelayedScaling, NVFP4BlockScaling, Recipe
from te_mlir.jax._context import autocast, check_recipe, fp8_autocast, get_recipe
from te_mlir.jax._devices import find_target
from te_mlir.jax._ffi import Site, plans

__all__ = [
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "autocast",
    "fp8_autocast",
    "merge_quantizer_sets",
    "noop_quantizer_set",
]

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


def _rounds_at_random(recipe: Recipe | None) -> bool:
    return isinstance(recipe, NVFP4BlockScaling) and not recipe.disable_stochastic_rounding


def _create_set(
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
    if _rounds_at_random(recipe):
        key = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
        words = jax.random.bits(key, (4,), jnp.uint32) % _ROUNDING_MODULUS
        state = words.at[-1].set(0).astype(jnp.float32)
    return QuantizerSet(plain, plain, Quantizer(recipe, stochastic_rounding_rng_state=state))


class QuantizerFactory:
    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        *,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
        key: Array | None = None,
    ) -> QuantizerSet | tuple[QuantizerSet, ...]:
        """A set in its first state, or a tuple of several.

        Without `fp8_recipe` it takes that of `autocast`, and where that is off, does not quantize.
        `n_groups` is for `grouped_dense`, and `key` seeds NVFP4's stochastic rounding.
        """
        if n_quantizer_sets < 1 or (n_groups is not None and n_groups < 1):
            raise ValueError("n_quantizer_sets and n_groups must be positive")
        recipe = get_recipe() if fp8_recipe is None else check_recipe(fp8_recipe)
        sets = tuple(_create_set(recipe, n_groups, key, at) for at in range(n_quantizer_sets))
        return sets if n_quantizer_sets > 1 else sets[0]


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


def _join_state(quantizers: QuantizerSet) -> tuple[Array, Array]:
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


def _advance(quantizers: QuantizerSet, amaxes: Array) -> QuantizerSet:
    """The set after a step whose casts saw `amaxes`."""
    recipe = quantizers.recipe
    if not isinstance(recipe, DelayedScaling):
        stepped: QuantizerSet = jax.tree.map(
            lambda state: state.at[-1].add(1) % _ROUNDING_MODULUS, quantizers
        )
        return stepped
    scales, histories = _join_state(quantizers)
    histories = histories.at[:, 0].max(amaxes)
    return _split_state(quantizers, *_update_scales(recipe, scales, histories))


def _merge_stacked(sets: QuantizerSet) -> QuantizerSet:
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

    histories = _join_state(merged)[1]
    picked = jnp.concatenate([pick(each) for each in (sets.x, sets.kernel, sets.dgrad)])
    # The update is run again, from histories in which the newest amax is still pending. They have
    # lost their oldest amax, which `picked` still allows for.
    derived, _ = _update_scales(merged.recipe, picked, jnp.roll(histories, 1, axis=1))
    return _split_state(merged, jnp.minimum(picked, derived), histories)


def merge_quantizer_sets(sets: Sequence[QuantizerSet] | QuantizerSet) -> QuantizerSet:
    """One state from those that several microbatches made of the same state.

    They come as a sequence, or stacked along a first axis, as `scan` and `vmap` give them.
    Histories are merged by their maximum, and the scales are derived from the result.
    """

    def is_stacked(each: QuantizerSet) -> bool:
        return all(leaf.ndim > 1 for leaf in jax.tree.leaves(each))

    if isinstance(sets, QuantizerSet):
        if not is_stacked(sets):
            raise ValueError("one set has nothing to merge; give a list, or a stacked set")
        return _merge_stacked(sets)
    # Either mistake would merge the sets of different layers.
    if not sets or not all(isinstance(each, QuantizerSet) for each in sets):
        raise TypeError("give one QuantizerSet for each microbatch, and merge each layer's apart")
    if jax.tree.leaves(sets) and is_stacked(sets[0]):
        raise ValueError("these sets are stacked already; merge each of them by itself")
    return _merge_stacked(jax.tree.map(lambda *leaves: jnp.stack(leaves), *sets))
