"""Quantizers: a recipe, and the state that it keeps for one tensor of a layer."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import FrozenDict, freeze
from jax import Array

from te_mlir.common.recipe import (
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
    Recipe,
)
from te_mlir.jax._context import autocast, check_recipe, fp8_autocast, get_recipe
from te_mlir.jax._devices import find_obstacle
from te_mlir.jax._quantizers import (
    Quantizer,
    QuantizerSet,
    convert,
    make_set,
    merge_stacked,
    noop_quantizer_set,
    replace_fields,
)
from te_mlir.jax._scaling_modes import (
    Cast,
    QuantizeLayout,
    ScalingMode,
    find_own_recipe,
    find_recipe,
)

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "QuantizeLayout",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScalingMode",
    "autocast",
    "convert_quantizer_set",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "get_quantization_recipe",
    "get_supported_quantization_recipes",
    "is_quantize_recipe_supported",
    "is_scaling_mode_supported",
    "merge_quantizer_sets",
    "noop_quantizer_set",
    "update_collections",
]

NVTE_FP8_COLLECTION_NAME = "fp8_metas"
_RECIPES = {
    each.__name__: each
    for each in (
        DelayedScaling,
        Float8CurrentScaling,
        Float8BlockScaling,
        MXFP8BlockScaling,
        NVFP4BlockScaling,
    )
}

# Pickles name this module, which stays.
Quantizer.__module__ = QuantizerSet.__module__ = __name__


def _check_counts(count: int, groups: int | None) -> None:
    if count < 1 or (groups is not None and groups < 1):
        raise ValueError("the number of quantizers or sets, and n_groups, must be positive")


class QuantizerFactory:
    @staticmethod
    def create(
        n_quantizers: int = 1,
        scaling_mode: ScalingMode | None = None,
        q_dtype: Any = None,
        q_layout: QuantizeLayout | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
    ) -> Quantizer | tuple[Quantizer | None, ...] | None:
        """A quantizer for a QuantizerSet of three such, or a tuple of several."""
        _check_counts(n_quantizers, n_groups)
        cast = Cast(ScalingMode(scaling_mode), q_dtype and jnp.dtype(q_dtype))
        if q_layout is not None:
            QuantizeLayout(q_layout)
        recipe = None if cast.mode == ScalingMode.NO_SCALING else find_own_recipe(cast)
        fields = {"checkpoint_name": checkpoint_name, "_cast": cast}
        made = tuple(
            replace_fields(make_set(recipe, n_groups, None), **fields).x
            for _ in range(n_quantizers)
        )
        return made if n_quantizers > 1 else made[0]

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        *,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: Any = None,
        bwd_dtype: Any = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        key: Array | None = None,
    ) -> QuantizerSet | tuple[QuantizerSet, ...]:
        """A set in its first state, or a tuple of several.

        It has `fp8_recipe`, or else `scaling_mode` with the two types, or else the recipe of
        `autocast`. Where that is off, it does not quantize. Like a QuantizeLayout, `is_2x2x` is
        always met. `n_groups` is for `grouped_dense`, and `key` seeds NVFP4's stochastic rounding.
        """
        _check_counts(n_quantizer_sets, n_groups)
        if scaling_mode is None:
            if fwd_dtype is not None or bwd_dtype is not None:
                raise ValueError("fwd_dtype and bwd_dtype need a scaling_mode")
            recipe = get_recipe() if fp8_recipe is None else check_recipe(fp8_recipe)
        elif fp8_recipe is not None:
            raise ValueError("give either a scaling_mode or an fp8_recipe")
        elif (mode := ScalingMode(scaling_mode)) == ScalingMode.NO_SCALING:
            recipe = None
        else:
            recipe = find_recipe([Cast(mode, each) for each in (fwd_dtype, fwd_dtype, bwd_dtype)])
        sets = tuple(
            replace_fields(make_set(recipe, n_groups, key, at), checkpoint_name=checkpoint_name)
            for at in range(n_quantizer_sets)
        )
        return sets if n_quantizer_sets > 1 else sets[0]


def get_global_quantize_recipe() -> Recipe | None:
    """That of `autocast`, or None where it is off."""
    return get_recipe()


def get_quantization_recipe(name: str) -> Recipe:
    """A recipe with its defaults, by the name of its class."""
    if name not in _RECIPES:
        raise ValueError(f"{name!r} is no recipe; those are {', '.join(_RECIPES)}")
    return _RECIPES[name]()


def is_quantize_recipe_supported(recipe_name: str) -> tuple[bool, str | None]:
    """Whether it can run on the default device, even if emulated, and if not, why."""
    get_quantization_recipe(recipe_name)
    return (obstacle := find_obstacle()) is None, obstacle


def is_scaling_mode_supported(
    scaling_mode: ScalingMode = ScalingMode.NO_SCALING,
) -> tuple[bool, str]:
    """As `is_quantize_recipe_supported`."""
    ScalingMode(scaling_mode)
    return (obstacle := find_obstacle()) is None, obstacle or ""


def get_supported_quantization_recipes() -> list[Recipe]:
    return [] if find_obstacle() else [each() for each in _RECIPES.values()]


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """A copy of the variables `original`, in which each collection of `new` replaces its own."""
    updated = {**original, **new}
    return freeze(updated) if isinstance(original, FrozenDict) else updated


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
