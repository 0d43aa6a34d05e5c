"""Delayed scaling in JAX where it has no history to go by, meets an infinity, or changes recipe."""

from jax_support import (  # isort: skip
    RECIPES,
    TOLERANCES,
    assert_trees,
    create_set,
    draw,
    make_step,
    on_device,  # noqa: F401
)

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import te_mlir.jax as te
from harness import assert_close, relative_error
from jax_meshes import GATHER, NONE, SCATTER, get_resource, make_mesh, mlp_case, place
from te_mlir.common.recipe import DelayedScaling, Format
from te_mlir.jax.dense import dense, grouped_dense
from te_mlir.jax.flax import DenseGeneral, LayerNormMLP, convert_fp8_metas
from te_mlir.jax.quantize import QuantizerFactory, convert_quantizer_set

both_devices = pytest.mark.usefixtures("on_device")

KEY, FP8 = jax.random.key(0), TOLERANCES["delayed"]
# At the scale 1 this input clips, and this gradient is flushed to zero.
X, DY, W = draw("x", 32, 32, scale=1e3), draw("dy", 32, 32, scale=1e-8), draw("w", 32, 32)


@functools.partial(jax.jit, static_argnums=0)
def train(layer, *arguments, dy=DY):
    """The result, and the cotangent of each argument."""
    y, pull = jax.vjp(layer, *arguments)
    return y, *pull(dy)


def linear(x, w, quantizers):
    return dense(x, w, quantizer_set=quantizers)


def assert_as_good_as_current(run):
    """`run(name)` gives tensors under that recipe."""
    results = (jax.tree.leaves(run(name)) for name in ("delayed", "current", "bf16"))
    for ours, current, exact in zip(*results, strict=True):
        assert_close(ours, exact, 1.1 * relative_error(current, exact) + 1e-3)


@both_devices
def test_a_new_set():
    def run(name):
        return linear(X, W, create_set(name)), train(linear, X, W, create_set(name))[:-1]

    assert_as_good_as_current(run)


@both_devices
def test_new_groups():
    def run(name):
        def layer(x, w):
            return grouped_dense(x, w, np.int32([9, 23]), quantizer_set=quantizers)

        quantizers = create_set(name, n_groups=2)
        return train(layer, X, np.stack([W, W / 4096]))

    assert_as_good_as_current(run)


@pytest.mark.slow
@both_devices
def test_a_new_flax_module():
    module = LayerNormMLP(64, enable_layernorm=False, activations=("silu", "linear"))

    def run(name):
        with te.autocast(name != "bf16", RECIPES[name]):
            variables = module.init(KEY, X)
            _, gradients, dx = train(lambda *each: module.apply(*each)[0], variables, X)
            return module.apply(variables, X)[0], gradients["params"], dx

    assert_as_good_as_current(run)


@pytest.mark.parametrize("ops", [(NONE, NONE), (GATHER, SCATTER)], ids=["plain", "collective"])
def test_a_new_set_on_a_mesh(ops):
    mesh = make_mesh({"dp": 2, "tpsp": 2})

    def run(name):
        layer, arguments, specs = mlp_case(mesh, name, *ops, batch=2, seq=32)
        placed = place(mesh, arguments, specs)
        with jax.set_mesh(mesh), te.autocast(mesh_resource=get_resource(mesh)):
            step = jax.jit(make_step(lambda *each: layer(*each) * 2**-24))
            return jax.jit(layer)(*placed), step(*placed)[:-1]

    assert_as_good_as_current(run)


@pytest.mark.parametrize("scale", [1, 64])
def test_a_scale_that_the_caller_sets_is_used(scale):
    state = train(linear, X, W, create_set("delayed"))[-1]
    x = dataclasses.replace(state.x, scale=jnp.full(1, scale, jnp.float32))
    y = linear(X, np.eye(32, dtype=X.dtype), dataclasses.replace(state, x=x))
    assert float(y.max()) == pytest.approx(448 / scale, rel=2**-7)


@both_devices
@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8", "nvfp4"])
def test_an_infinity_shows_in_the_results(name):
    def spoil(tensor):
        return jnp.asarray(tensor).at[3, 5].set(jnp.inf)

    def run(x, dy, quantizers):
        return train(linear, x, W, quantizers, dy=dy)

    new = create_set(name)
    for state in new, run(X, DY, new)[-1]:
        y, _, dw, after_x = run(spoil(X), DY, state)
        _, dx, other_dw, after_dy = run(X, spoil(DY), state)
        assert not any(jnp.isfinite(each).all() for each in (y, dw, dx, other_dw))
        if name == "delayed":
            for after, before in (after_x.x, state.x), (after_dy.dgrad, state.dgrad):
                assert after.scale == before.scale
                assert (after.amax_history[1:] == before.amax_history[1:]).all()


def learn(recipe):
    """A state whose input's amaxes are 3, 2 and 1 times that of X."""
    state = QuantizerFactory.create_set(fp8_recipe=recipe)
    for factor in 3, 2, 1:
        state = train(linear, np.float32(X) * factor, W, state, dy=np.float32(DY))[-1]
    return state


def list_factors(history):
    return np.float64(history[..., 1:] / np.abs(np.float32(X)).max()).round(3).tolist()


@pytest.mark.parametrize(("length", "kept"), [(1, []), (3, [2, 1]), (6, [0, 0, 3, 2, 1])])
def test_converting_keeps_the_scales_and_the_newest_amaxes(length, kept):
    before, recipe = learn(RECIPES["delayed"]), DelayedScaling(amax_history_len=length)
    after = convert_quantizer_set(before, recipe)
    assert (after.recipe, list_factors(after.x.amax_history)) == (recipe, kept)
    assert_trees(train(linear, X, W, after)[:-1], train(linear, X, W, before)[:-1])


def test_a_layer_that_trains_only_its_bias_learns_the_forward_scales():
    def layer(bias, quantizers):
        return dense(X, W, bias, quantizer_set=quantizers)

    bias = jnp.zeros(W.shape[1], W.dtype)
    gradient, state = jax.vjp(layer, bias, create_set("delayed"))[1](jnp.asarray(DY))
    assert_close(gradient, np.float32(DY).sum(0), 2**-7)
    expected = train(linear, X, W, create_set("delayed"))[-1]
    assert_trees((state.x, state.kernel), (expected.x, expected.kernel))


def test_only_delayed_sets_are_converted():
    for old, new in ("current", "delayed"), ("delayed", "current"):
        with pytest.raises(TypeError, match="only DelayedScaling"):
            convert_quantizer_set(create_set(old), RECIPES[new])


def run_flax(recipe, state):
    with te.autocast(True, recipe):
        variables = {"params": {"kernel": W}, "fp8_metas": state}
        gradients = train(DenseGeneral(32, use_bias=False).apply, variables, X)[1]
    assert_close(gradients["params"]["kernel"], np.float32(X).T @ np.float32(DY), FP8)
    return gradients["fp8_metas"]


def learn_metas(recipe):
    names = [f"{a}_{b}" for a in ("x", "kernel", "grad") for b in ("scale", "amax_history")]
    return dict(zip(names, jax.tree.leaves(learn(recipe)), strict=True))


@pytest.mark.parametrize("formats", [(Format.HYBRID, Format.E4M3), (Format.E4M3, Format.HYBRID)])
def test_flax_state_goes_on_in_another_format(formats):
    old, new = (DelayedScaling(fp8_format=each, amax_history_len=6) for each in formats)
    assert_trees(run_flax(new, learn_metas(old)), run_flax(new, learn_metas(new)))


def test_flax_state_goes_on_with_another_length():
    state = learn_metas(RECIPES["delayed"])
    shorter, longer = (DelayedScaling(amax_history_len=length) for length in (3, 6))
    assert list_factors(run_flax(shorter, state)["x_amax_history"]) == [0, 1, 1]
    with pytest.warns(UserWarning, match="convert_fp8_metas"):
        assert list_factors(run_flax(longer, state)["x_amax_history"]) == [2, 1, 1]
    converted = convert_fp8_metas(state, longer)
    assert list_factors(run_flax(longer, converted)["x_amax_history"]) == [0, 3, 2, 1, 1]
    # As nn.scan stacks the layers.
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), state, state)
    assert_trees(jax.tree.map(lambda leaf: leaf[1], convert_fp8_metas(stacked, longer)), converted)
