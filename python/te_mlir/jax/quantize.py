"""Quantizers: a recipe, and the state that it keeps for one tensor of a layer."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from te_mlir.common.recipe import DelayedScaling, Recipe
from te_mlir.jax._context import check_recipe, get_recipe
from te_mlir.jax._quantizers import (
    Quantizer,
    QuantizerSet,
    convert,
    make_set,
    merge_stacked,
    noop_quantizer_set,
)

__all__ = [
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "convert_quantizer_set",
    "merge_quantizer_sets",
    "noop_quantizer_set",
]

# Pickles name this module, which stays.
Quantizer.__module__ = QuantizerSet.__module__ = __name__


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
        sets = tuple(make_set(recipe, n_groups, key, at) for at in range(n_quantizer_sets))
        return sets if n_quantizer_sets > 1 else sets[0]


def convert_quantizer_set(quantizers: QuantizerSet, recipe: DelayedScaling) -> QuantizerSet:
    """A delayed set for another format, margin or history length. It keeps its newest amaxes."""
    if not isinstance(quantizers, QuantizerSet):
        raise TypeError(f"a QuantizerSet is needed, not {quantizers!r}")
    for each in quantizers.recipe, check_recipe(recipe):
        if not isinstance(each, DelayedScaling):
            raise TypeError(f"only DelayedScaling has amaxes to keep, not {each!r}")
    return convert(quantizers, recipe)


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
        return merge_stacked(sets)
    # Either mistake would merge the sets of different layers.
    if not sets or not all(isinstance(each, QuantizerSet) for each in sets):
        raise TypeError("give one QuantizerSet for each microbatch, and merge each layer's apart")
    if jax.tree.leaves(sets) and is_stacked(sets[0]):
        raise ValueError("these sets are stacked already; merge each of them by itself")
    return merge_stacked(jax.tree.map(lambda *leaves: jnp.stack(leaves), *sets))
