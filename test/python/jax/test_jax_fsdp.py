"""Kernels that FSDP gathers as codes."""

from jax_support import RECIPES, assert_trees, create_set, draw, make_step  # isort: skip

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import te_mlir.jax as te
from jax_meshes import make_mesh, place
from te_mlir.common import recipe
from te_mlir.jax.dense import dense, grouped_dense
from te_mlir.jax.quantize import QuantizerFactory

X, SIZES = draw("x", 32, 16), np.array([5, 0, 20, 7])
KERNELS = draw("w", 4, 16, 8) * np.array([1, 2, 0.25, 9], X.dtype)[:, None, None]


def list_gathers(function, *arguments):
    lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    return [line.split("-> tensor<")[-1].rstrip(">") for line in lines if "all_gather" in line]


def clip_kernel(quantizers):
    """A warm scale that is too large for the kernel."""
    kernel = dataclasses.replace(quantizers.kernel, scale=jnp.full(1, 300.0))
    return dataclasses.replace(quantizers, kernel=kernel)


@pytest.mark.parametrize(
    ("chosen", "dtype", "outlier"),
    [
        (RECIPES["delayed"], jnp.bfloat16, 1),
        (RECIPES["delayed"], jnp.bfloat16, np.inf),
        (RECIPES["current"], jnp.float32, 1),
        (recipe.Float8CurrentScaling(use_power_2_scales=True), jnp.bfloat16, 7.1),
    ],
    ids=["clipped", "infinity", "wide", "power of two"],
)
def test_codes_give_the_bits_of_an_unquantized_gather(chosen, dtype, outlier, monkeypatch):
    mesh, quantizers = make_mesh({"fsdp": 2}), QuantizerFactory.create_set(fp8_recipe=chosen)
    kernel = draw("w", 16, 8, dtype=dtype)
    kernel[-1, -1] = outlier
    arguments = X, kernel, clip_kernel(quantizers) if chosen.delayed() else quantizers
    results = []
    for expected in "16x8xui8", f"16x8x{'f32' if dtype == jnp.float32 else 'bf16'}":
        run = make_step(lambda x, w, q: dense(x, w, kernel_axes=("fsdp", None), quantizer_set=q))
        with jax.set_mesh(mesh), te.autocast(mesh_resource=te.MeshResource(fsdp_resource="fsdp")):
            assert list_gathers(run, *arguments) == [expected]
            results.append(jax.tree.map(np.float32, jax.jit(run)(*arguments)))
        monkeypatch.setattr("te_mlir.jax._partition.can_gather_codes", lambda recipe: False)
    jax.tree.map(np.testing.assert_array_equal, *results)


@pytest.mark.parametrize(
    ("name", "dimension", "is_manual"),
    [("current", 1, False), ("delayed", 0, True), ("bf16", -1, True)],
)
def test_grouped_dense_gathers_its_kernels(name, dimension, is_manual):
    mesh, spec = make_mesh({"w": 2}), P(*[None] * (dimension % 3), "w")
    # Both devices have the same rows, so a cold scale of a device's share is that of the whole.
    x = np.tile(X, (2, 1))

    def layer(x, kernel, quantizers, sizes=SIZES, info=("w", dimension)):
        return grouped_dense(x, kernel, sizes, quantizer_set=quantizers, kernel_fsdp_info=info)

    def whole(*arguments):
        if not is_manual:
            return layer(*arguments, 2 * SIZES, (None, -1))
        return jnp.concatenate(
            [layer(x, *arguments[1:], info=(None, -1)) for x in jnp.split(arguments[0], 2)]
        )

    def split(*arguments):
        if not is_manual:
            return layer(*arguments, 2 * SIZES)
        return jax.shard_map(layer, in_specs=(P("w"), spec, P()), out_specs=P("w"))(*arguments)

    arguments = x, KERNELS, create_set(name, n_groups=len(SIZES))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(make_step(whole))(*arguments)
    placed = place(mesh, arguments, (P("w"), spec, P()))
    with jax.set_mesh(mesh):
        assert f"4x16x8x{'bf16' if name == 'bf16' else 'ui8'}" in list_gathers(split, *placed)
        ours = jax.jit(make_step(split))(*placed)
    # The devices round their terms of the kernels' gradient.
    assert_trees(ours[2], expected[2], 1e-2)
    assert_trees(ours[:2] + ours[3:], expected[:2] + expected[3:])
