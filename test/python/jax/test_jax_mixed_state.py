"""Quantizer state that is summed, averaged or rescaled on its way to the next step."""

from jax_support import TOLERANCES, assert_trees, create_set, draw, on_device  # isort: skip  # noqa: F401

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax.sharding import PartitionSpec as P

import te_mlir.jax as te
from harness import assert_close
from jax_meshes import make_mesh
from te_mlir.common.recipe import DelayedScaling
from te_mlir.jax.dense import dense, grouped_dense
from te_mlir.jax.flax import DenseGeneral, merge_fp8_metas
from te_mlir.jax.quantize import QuantizerFactory, merge_quantizer_sets

STEPS = 30
FP8 = TOLERANCES["delayed"]
# The uses differ in size, so a mean of their scales or of their amaxes would clip the last one.
SIZES = np.float32([1, 3, 100])[:, None, None]
XS, DYS = (jnp.asarray(draw(name, 3, 16, 32, dtype=np.float32) * SIZES) for name in ("x", "dy"))
W = draw("w", 32, 32, dtype=np.float32)
EXPECTED = np.einsum("urk,urn->kn", XS, DYS)


def loss(w, quantizers, x, dy):
    return (dense(x, w, quantizer_set=quantizers) * dy).sum()


def differentiate(function):
    return jax.grad(function, (0, 1))


def called(wrap):
    return differentiate(lambda w, q: sum(map(functools.partial(wrap(loss), w, q), XS, DYS)))


def carried(w, q):
    return lax.scan(lambda q, each: (q, loss(w, q, *each)), q, (XS, DYS))[1].sum()


def looped(w, q):
    return lax.map(lambda each: jax.checkpoint(loss)(w, q, *each), (XS, DYS)).sum()


def microbatches(combine):
    def run(w, q):
        dws, states = jax.vmap(differentiate(loss), (None, None, 0, 0))(w, q, XS, DYS)
        return dws.sum(0), jax.tree.map(combine, states)

    return run


def devices(w, q):
    def run(w, q, x, dy):
        dw, state = differentiate(loss)(w, q, x[0], dy[0])
        return lax.psum(dw, "dp"), lax.pmean(state, "dp")

    specs = {"in_specs": (P(), P(), P("dp"), P("dp")), "out_specs": P()}
    return jax.shard_map(run, mesh=make_mesh({"dp": 3}), check_vma=False, **specs)(w, q, XS, DYS)


def replicated(w, q):
    def run(w, q, x, dy):
        return loss(w, q, x[0], dy[0])[None]

    specs = {"in_specs": (P(), P(), P("dp"), P("dp")), "out_specs": P("dp")}
    mesh = make_mesh({"dp": 3})
    return jax.shard_map(run, mesh=mesh, check_vma=False, **specs)(w, q, XS, DYS).sum()


MIXTURES = {
    "jit": called(jax.jit),
    "checkpoint": called(jax.checkpoint),
    "carry": differentiate(carried),
    "checkpoint_in_loop": differentiate(looped),
    "shard_map": differentiate(replicated),
    "accumulated": microbatches(lambda leaf: leaf.sum(0)),
    "averaged": microbatches(lambda leaf: leaf.mean(0)),
    "unscaled": microbatches(lambda leaf: leaf.sum(0) / 2**15),
    "averaged_over_devices": devices,
}


def assert_every_step_is_right(run, state):
    run = jax.jit(run)
    for index in range(STEPS):
        dw, state = run(W, state)
        assert_close(dw, EXPECTED, FP8, f"the gradient of step {index}")
    return state


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(
    ("device", "mixture"),
    [
        *(("cpu", mixture) for mixture in MIXTURES),
        *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in ("jit", "averaged")),
    ],
)
def test_training_and_evaluation_stay_right(mixture):
    state = assert_every_step_is_right(MIXTURES[mixture], create_set("delayed"))
    assert_close(dense(XS[2], W, quantizer_set=state), XS[2] @ W, FP8)
    assert state.x.amax_history.max() < 4 * np.abs(XS).max()


@pytest.mark.parametrize("mixture", ["accumulated", "averaged"])
@pytest.mark.parametrize(
    "options", [{"amax_history_len": 1}, {"amax_compute_algo": "most_recent"}], ids=str
)
def test_other_recipes(mixture, options):
    state = QuantizerFactory.create_set(fp8_recipe=DelayedScaling(**options))
    assert_every_step_is_right(MIXTURES[mixture], state)


def test_a_shared_flax_layer_under_remat():
    class Shared(nn.Module):
        @nn.compact
        def __call__(self):
            layer = nn.remat(DenseGeneral)(32, use_bias=False, name="layer")
            return sum((layer(x) * dy).sum() for x, dy in zip(XS, DYS, strict=True))

    def run(w, state):
        variables = {"params": {"layer": {"kernel": w}}, "fp8_metas": state}
        gradients = jax.grad(Shared().apply)(variables)
        return gradients["params"]["layer"]["kernel"], gradients["fp8_metas"]

    with te.autocast(True, DelayedScaling()):
        assert_every_step_is_right(run, Shared().init(jax.random.key(0))["fp8_metas"])


def test_a_sum_keeps_its_history_and_a_mean_of_equal_states_its_scales():
    run = jax.jit(differentiate(loss))
    state = run(W, create_set("delayed"), XS[2], DYS[2])[1]
    expected = run(W, state, XS[0], DYS[0])
    summed = jax.tree.map(lambda leaf: 3 * leaf, state)
    assert_trees(run(W, summed, XS[0], DYS[0])[1], expected[1], 1e-6)
    # A cold cast would round these smaller tensors differently.
    assert_trees(run(W, jax.tree.map(lambda leaf: leaf / 3, summed), XS[0], DYS[0]), expected, 1e-6)


def test_sums_can_be_merged():
    state = create_set("delayed")
    summed = jax.jit(MIXTURES["jit"])(W, state)[1]
    merged = merge_quantizer_sets([differentiate(loss)(W, state, XS[0], DYS[0])[1], summed])
    assert_close(dense(XS[2], W, quantizer_set=merged), XS[2] @ W, FP8)


def test_one_collection_has_nothing_to_merge():
    with te.autocast(True, DelayedScaling()):
        state = DenseGeneral(32).init(jax.random.key(0), XS[0])["fp8_metas"]
    with pytest.raises(ValueError, match="nothing to merge"):
        merge_fp8_metas(state, DelayedScaling())


def test_a_group_that_was_idle_through_many_sums():
    @jax.jit
    def layer(q, sizes):
        return grouped_dense(XS[2], jnp.stack([W, W]), sizes, quantizer_set=q)

    run = jax.jit(jax.grad(lambda q, sizes: (layer(q, sizes) + layer(q, sizes)).sum()))
    state = create_set("delayed", n_groups=2)
    for _ in range(STEPS):
        state = run(state, jnp.array([16, 0]))
    assert_close(layer(state, jnp.array([0, 16])), XS[2] @ W, FP8)


@pytest.mark.parametrize("factor", [0, np.nan])
def test_a_state_that_was_lost_starts_again(factor):
    state = differentiate(loss)(W, create_set("delayed"), XS[0], DYS[0])[1]
    run = jax.jit(jax.value_and_grad(loss, (0, 1)))
    lost = jax.tree.map(lambda leaf: leaf * factor, state)
    assert_trees(run(W, lost, XS[2], DYS[2]), run(W, create_set("delayed"), XS[2], DYS[2]))


@pytest.mark.parametrize("factor", [2, 3, 64, 0.5, 2**-15])
def test_a_mixed_key_goes_on_to_round_with_other_bits(factor):
    run, state, seen = jax.jit(differentiate(loss)), create_set("nvfp4"), set()
    for _ in range(2 * STEPS):
        dw, state = run(W, state, XS[0], DYS[0])
        state = jax.tree.map(lambda leaf: leaf * factor, state)
        seen.add(dw.tobytes())
    assert len(seen) == 2 * STEPS


def test_a_layer_without_a_key_rounds_by_its_data():
    """The input's gradient depends on the input only through the rounding."""
    keyless = jax.tree.map(jnp.zeros_like, create_set("nvfp4"))
    variables = {"params": {"kernel": W}}
    with te.autocast(True, keyless.recipe):
        for layer in (
            lambda x: dense(x, W, quantizer_set=keyless),
            lambda x: DenseGeneral(32, use_bias=False).apply(variables, x),
        ):
            run = jax.jit(jax.grad(lambda x, layer=layer: (layer(x) * DYS[0]).sum()))
            assert (run(XS[0]) == run(XS[0])).all()
            assert (run(XS[0]) != run(XS[1])).any()
