"""What the tests of the JAX frontend share. Import it before JAX makes any array."""

import os
import sys
import zlib

import numpy as np
import pytest

import frontend_recipes
from frontend_recipes import TOLERANCES  # noqa: F401
from harness import BF16, assert_close, assert_identical, normal

if sys.version_info < (3, 12):
    pytest.skip("JAX needs Python 3.12", allow_module_level=True)

# Other processes share the card.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
import jax.numpy as jnp

from te_mlir.common import recipe
from te_mlir.jax.quantize import QuantizerFactory

jax.config.update("jax_num_cpu_devices", 8)

RECIPES = frontend_recipes.RECIPES | {
    "nvfp4_nearest": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
}
WITHOUT_DRAWS = [name for name in RECIPES if name != "nvfp4"]
every_recipe = pytest.mark.parametrize("name", frontend_recipes.RECIPES)


def find_device(platform):
    try:
        return jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip("JAX has no CUDA device; install jax[cuda13]")


@pytest.fixture
def on_device(device):
    with jax.default_device(find_device(device)):
        yield


def create_set(name, count=1, **options):
    return QuantizerFactory.create_set(count, fp8_recipe=RECIPES[name], **options)


def draw(name, *shape, dtype=BF16, scale=1.0):
    """The same values for the same name."""
    return normal(np.random.default_rng(zlib.crc32(name.encode())), shape, dtype, scale)


def draw_mlp(hidden, inner, parts, dtype=BF16):
    """The operands of layernorm_mlp that follow x."""
    return (
        (1 + draw("gamma", hidden, dtype=np.float32, scale=0.1)).astype(dtype),
        draw("beta", hidden, dtype=dtype, scale=0.1),
        [
            draw("up", hidden, parts, inner, dtype=dtype, scale=hidden**-0.5),
            draw("down", inner, hidden, dtype=dtype, scale=inner**-0.5),
        ],
        [
            draw("up bias", parts, inner, dtype=dtype, scale=0.1),
            draw("down bias", hidden, dtype=dtype, scale=0.1),
        ],
    )


def make_step(function):
    """Gives the result of `function`, and the cotangent of each argument under a fixed one."""

    def step(*arguments):
        y, pull = jax.vjp(function, *arguments)
        return y, *pull(jnp.zeros_like(y) + draw("dy", *y.shape).astype(y.dtype))

    return step


def step(function, *arguments):
    return jax.jit(make_step(function))(*arguments)


def assert_trees(ours, expected, tolerance=0):
    """Without a tolerance, identical."""
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for (path, leaf), other in zip(
        jax.tree.leaves_with_path(ours), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        if tolerance:
            assert_close(leaf, other, tolerance, name)
        else:
            assert_identical(np.asarray(leaf), np.asarray(other), name)
