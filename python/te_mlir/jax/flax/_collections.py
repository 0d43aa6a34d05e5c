"""The variables that hold the state of delayed scaling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from te_mlir.common.recipe import DelayedScaling, Recipe
from te_mlir.jax._quantizers import QuantizerSet, convert, make_set, merge_stacked, rounds_at_random
from te_mlir.jax.quantize import NVTE_FP8_COLLECTION_NAME

_ROUNDING_STREAM = "sr_rng"


def _list_names(suffix: str) -> list[str]:
    """The variables of a quantizer set, in the order of its leaves."""
    parts = "scale", "amax_history"
    return [f"{tensor}{suffix}_{part}" for tensor in ("x", "kernel", "grad") for part in parts]


def make_quantizers(
    module: nn.Module,
    recipe: Recipe | None,
    suffix: str = "",
    groups: int | None = None,
    collection: str = NVTE_FP8_COLLECTION_NAME,
) -> QuantizerSet:
    """A set whose state is in the variables or the RNG stream of `module`."""
    if rounds_at_random(recipe):
        if module.has_rng(_ROUNDING_STREAM):
            return make_set(recipe, groups, module.make_rng(_ROUNDING_STREAM))
        # A layer without a key takes one from its data.
        keyless: QuantizerSet = jax.tree.map(jnp.zeros_like, make_set(recipe, groups, None))
        return keyless
    first = make_set(recipe, groups, None)
    if not isinstance(recipe, DelayedScaling):
        return first

    def get(name: str, leaf: Array) -> Any:
        return module.variable(collection, name, lambda: leaf).value

    leaves, structure = jax.tree.flatten(first)
    held: QuantizerSet = jax.tree.unflatten(structure, map(get, _list_names(suffix), leaves))
    return held


def _map_sets(
    function: Callable[[QuantizerSet], QuantizerSet],
    collection: Mapping[str, Any],
    recipe: DelayedScaling,
) -> dict[str, Any]:
    """Applies `function` to the variables of each layer, as a set."""
    if not isinstance(recipe, DelayedScaling):
        raise TypeError(f"only DelayedScaling has {NVTE_FP8_COLLECTION_NAME}, not {recipe!r}")
    mapped: dict[str, Any] = {}
    for name, value in collection.items():
        if isinstance(value, Mapping):
            mapped[name] = _map_sets(function, value, recipe)
        elif name.startswith("x") and name.endswith("_scale"):
            names = _list_names(name.removeprefix("x").removesuffix("_scale"))
            structure = jax.tree.structure(make_set(recipe, None, None))
            quantizers = jax.tree.unflatten(structure, [collection[each] for each in names])
            mapped |= zip(names, jax.tree.leaves(function(quantizers)), strict=True)
    if unknown := set(collection) - set(mapped):
        raise ValueError(f"'{min(unknown)}' is not a variable of {NVTE_FP8_COLLECTION_NAME}")
    return mapped


def merge_fp8_metas(collections: Sequence[Any] | Mapping[str, Any], recipe: DelayedScaling) -> Any:
    """As `merge_quantizer_sets`, for values of the collection `fp8_metas`."""
    if isinstance(collections, Mapping):
        if any(leaf.ndim < 2 for leaf in jax.tree.leaves(collections)):
            raise ValueError("one collection has nothing to merge; give a list, or a stacked one")
        return _map_sets(merge_stacked, collections, recipe)
    if not collections:
        raise ValueError(f"there are no {NVTE_FP8_COLLECTION_NAME} to merge")
    return merge_fp8_metas(jax.tree.map(lambda *leaves: jnp.stack(leaves), *collections), recipe)


def convert_fp8_metas(collection: Mapping[str, Any], recipe: DelayedScaling) -> Any:
    """As `convert_quantizer_set`, for a value of the collection `fp8_metas`."""
    return _map_sets(lambda quantizers: convert(quantizers, recipe), collection, recipe)
