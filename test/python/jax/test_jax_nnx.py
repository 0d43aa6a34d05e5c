"""The Flax modules in NNX."""

from jax_support import RECIPES, assert_trees, draw  # isort: skip

import jax
import numpy as np
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import te_mlir.jax as te
from jax_meshes import get_resource, make_mesh
from te_mlir.jax.flax import DenseGeneral, TransformerLayer
from te_mlir.jax.sharding import W_FSDP_AXES

nnx = pytest.importorskip(
    "flax.nnx", exc_type=ImportError, reason="this Flax's NNX cannot be imported with this JAX"
)

X = draw("x", 4, 16, 32)


def wrap_in_nnx(module):
    @nnx.jit
    def make():
        return nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(X)

    return make()


def test_nnx_brings_back_gradients_and_state():
    module = DenseGeneral(8, kernel_init=nn.initializers.ones, kernel_axes=(W_FSDP_AXES, None))
    with te.autocast(True, RECIPES["delayed"]):
        model = wrap_in_nnx(module)
        metas = nnx.variable_type_from_name("fp8_metas")
        wanted = nnx.DiffState(0, (nnx.Param, metas))
        gradients = nnx.jit(nnx.grad(lambda each: each(X).sum(), argnums=wanted))(model)
    nnx.update(model, nnx.filter_state(gradients, metas))
    assert model.x_amax_history[-1] == np.abs(X).max()
    assert_trees(gradients["kernel"][...][:, 0], np.float32(X).sum((0, 1)), 5e-2)


def test_nnx_shards_a_layer_by_the_mesh_resource():
    mesh, zeros = make_mesh({"fsdp": 2, "tp": 2}), nn.initializers.zeros
    with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
        layer = TransformerLayer(32, 32, 2, mha_kernel_init=zeros, mlp_kernel_init=zeros)
        model = wrap_in_nnx(layer.clone(enable_relative_embedding=False))
        assert_trees(nnx.jit(lambda each: each(X))(model), X)
    assert model.mlp["wo_kernel"].sharding.spec == P("tp", "fsdp")
