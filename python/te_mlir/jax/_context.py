"""The recipe under which Flax modules are traced."""

import contextlib
from collections.abc import Iterator

import jax

from te_mlir.common.recipe import DelayedScaling, Recipe
from te_mlir.jax.sharding import MeshResource, global_mesh_resource, global_shard_guard

# It is part of the key of jax.jit's cache.
_recipe = jax.make_user_context(None)


def get_recipe() -> Recipe | None:
    recipe: Recipe | None = _recipe.value
    return recipe


def check_recipe(recipe: Recipe) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"a recipe of te_mlir.common.recipe is needed, not {recipe!r}")
    if isinstance(recipe, DelayedScaling) and not recipe.reduce_amax:
        raise NotImplementedError("reduce_amax=False is not supported: all devices share a state")
    return recipe


@contextlib.contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Sets the recipe of Flax modules and of QuantizerFactory, by default DelayedScaling().

    `mesh_resource` applies whether or not it is `enabled`. None keeps the one around it.
    """
    if isinstance(enabled, Recipe):
        raise TypeError("the first argument is `enabled`; write autocast(True, recipe)")
    chosen = check_recipe(DelayedScaling() if recipe is None else recipe)
    with (
        _recipe(chosen if enabled else None),
        global_shard_guard(mesh_resource or global_mesh_resource()),
    ):
        yield


def fp8_autocast(
    enabled: bool = False,
    fp8_recipe: Recipe | None = None,
    mesh_resource: MeshResource | None = None,
) -> contextlib.AbstractContextManager[None]:
    """`autocast` under its old names."""
    return autocast(enabled, fp8_recipe, mesh_resource)
