"""What JAX users save and load: parameters, the collection `fp8_metas`, and quantizer sets."""

from jax_support import RECIPES, assert_trees, create_set, draw, on_device  # isort: skip  # noqa: F401

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization

import te_mlir.jax as te
from harness import ROOT, load
from te_mlir.jax.dense import dense, grouped_dense
from te_mlir.jax.flax import DenseGeneral, LayerNormMLP, TransformerLayer

# Three steps of `advance` under each release, on 3 X, 2 X and X. They are never written again.
STORED = ROOT / "test" / "compatibility"
SAVED = {"0.1": "jax-state.safetensors", "0.2": "0.2/state/jax.safetensors"}
KEY, X = jax.random.key(0), np.linspace(-1, 1, 16 * 32, dtype=np.float32).reshape(16, 32)
MLP = LayerNormMLP(32, enable_layernorm=False)
LAYER = TransformerLayer(16, 16, 2, hidden_dropout=0.0, attention_dropout=0.0)


def autocast():
    return te.autocast(True, RECIPES["delayed"])


def by_path(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def make_state():
    with autocast():
        metas = MLP.init(KEY, X)["fp8_metas"]
    sets = {name: create_set(name) for name in ("delayed", "nvfp4")}
    return sets | {"grouped": create_set("delayed", n_groups=2), "fp8_metas": metas}


@jax.jit
def advance(state, x):
    w = jnp.eye(32)

    def loss(state):
        parameters = {"wi_kernel": w[:, None], "wo_kernel": w}
        with autocast():
            y, _ = MLP.apply({"params": parameters, "fp8_metas": state["fp8_metas"]}, x)
        y += sum(dense(x, w, quantizer_set=state[name]) for name in ("delayed", "nvfp4"))
        y += grouped_dense(x, jnp.stack([w, w]), np.int32([8, 8]), quantizer_set=state["grouped"])
        return y.sum()

    return jax.grad(loss)(state)


def restore(fresh, saved):
    names = by_path(fresh)
    assert {key: (each.shape, each.dtype) for key, each in names.items()} == {
        key: (each.shape, each.dtype) for key, each in saved.items()
    }
    return jax.tree.unflatten(jax.tree.structure(fresh), [saved[name] for name in names])


@pytest.mark.parametrize("release", SAVED)
def test_the_state_of_a_release_loads_and_goes_on(release):
    saved = load(STORED / SAVED[release])
    after = by_path(advance(restore(make_state(), saved), X / 2))
    for stem in "delayed/x/", "grouped/x/", "fp8_metas/x_0_":
        assert (after[f"{stem}amax_history"][..., 1:] == [2, 1, 0.5]).all(), stem
        assert (after[f"{stem}scale"] == np.float32(448 / 3)).all(), stem
    name = "nvfp4/dgrad/stochastic_rounding_rng_state"
    assert after[name].tolist() == [*saved[name][:3], 4]


def test_a_layer_of_the_second_release_gives_its_recorded_result():
    saved = load(STORED / "0.2" / "state" / "flax-layer.safetensors")
    x, y = saved.pop("x"), saved.pop("y")
    with autocast():
        variables = restore(nn.unbox(jax.jit(LAYER.init)(KEY, x)), saved)
        assert_trees(jax.jit(LAYER.apply)(variables, x), y, 0.02)


def test_a_pickled_set_names_only_public_modules():
    quantizers = create_set("delayed")
    pickled = pickle.dumps(quantizers)
    assert b"te_mlir.jax.quantize" in pickled
    assert b"te_mlir.jax._" not in pickled
    assert_trees(pickle.loads(pickled), quantizers)


def test_an_ordinary_dense_layer_loads():
    x = draw("x", 3, 10, dtype=np.float32)
    ordinary, ours = nn.Dense(5, bias_init=nn.initializers.ones), DenseGeneral(5)
    theirs = ordinary.init(jax.random.key(1), x)
    with autocast():
        variables = ours.init(KEY, x)
        saved = serialization.to_bytes(theirs["params"])
        variables["params"] = serialization.from_bytes(variables["params"], saved)
        assert_trees(ours.apply(variables, x), ordinary.apply(theirs, x), 8e-2)
    assert variables["fp8_metas"]["x_scale"] == 1


@pytest.mark.usefixtures("on_device")
def test_neither_resuming_nor_validation_changes_a_run():
    model = DenseGeneral(32)

    @jax.jit
    def descend(variables, x):
        gradients = jax.grad(lambda each: (model.apply(each, x) ** 2).mean())(variables)
        moved = jax.tree.map(lambda p, g: p - 0.1 * g, variables["params"], gradients["params"])
        return gradients | {"params": moved}

    with autocast():
        unbroken = resumed = model.init(KEY, X)
        for index in range(5):
            if index == 3:
                fresh = model.init(jax.random.key(1), X)
                resumed = serialization.from_bytes(fresh, serialization.to_bytes(resumed))
            model.apply(resumed, 100 * X)
            unbroken, resumed = (descend(each, (index + 1) * X) for each in (unbroken, resumed))
    assert unbroken["fp8_metas"]["x_amax_history"][1:].tolist() == [3, 4, 5]
    assert_trees(resumed, unbroken)
