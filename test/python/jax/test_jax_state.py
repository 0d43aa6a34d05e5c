"""Quantizer state under those of JAX's transformations that leave it exact."""

from jax_support import assert_trees, create_set, draw, on_device, step  # isort: skip  # noqa: F401

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import te_mlir.jax as te
from te_mlir.jax.dense import dense
from te_mlir.jax.layernorm import layernorm
from te_mlir.jax.layernorm_mlp import layernorm_mlp
from te_mlir.jax.quantize import QuantizerSet, merge_quantizer_sets

both_devices = pytest.mark.usefixtures("on_device")

XS, DYS, W = draw("x", 3, 16, 32), draw("dy", 3, 16, 32), draw("w", 32, 32)


def loss(w, quantizers, x, dy):
    return (dense(x, w, quantizer_set=quantizers) * dy).astype(jnp.float32).sum()


def get_second_state():
    return jax.grad(loss, 1)(W, create_set("delayed"), XS[0] / 2, DYS[0] / 2)


def unrolled(w, q):
    return sum(loss(w, q, x, dy) for x, dy in zip(XS, DYS, strict=True))


def scanned(body):
    return lax.scan(lambda total, each: (total + body(*each), None), 0.0, (XS, DYS))[0]


def mapped(body, w, q):
    return jax.vmap(body, (None, None, 0, 0))(w, q, jnp.asarray(XS), jnp.asarray(DYS)).sum()


USES = {
    "unrolled": unrolled,
    "rebuilt": lambda w, q: sum(
        loss(w, jax.tree.map(lambda leaf: leaf, q), x, dy) for x, dy in zip(XS, DYS, strict=True)
    ),
    "checkpoints": lambda w, q: sum(
        jax.checkpoint(lambda x, dy: loss(w, q, x, dy))(*each) for each in zip(XS, DYS, strict=True)
    ),
    "scan": lambda w, q: scanned(lambda x, dy: loss(w, q, x, dy)),
    "scan_of_checkpoint": lambda w, q: scanned(jax.checkpoint(lambda x, dy: loss(w, q, x, dy))),
    "cond": lambda w, q: lax.cond(w[0, 0] < 99, lambda: unrolled(w, q), lambda: 2 * unrolled(w, q)),
    "vmap": lambda w, q: mapped(loss, w, q),
    "vmap_of_jit": lambda w, q: mapped(jax.jit(loss), w, q),
}


@pytest.mark.slow
@both_devices
@pytest.mark.parametrize(
    ("device", "use"),
    [*(("cpu", use) for use in USES), pytest.param("cuda", "scan", marks=pytest.mark.gpu)],
)
def test_several_uses_give_the_state_of_one_use_on_all_rows(use):
    before = get_second_state()
    dw, state = jax.grad(loss, (0, 1))(W, before, XS.reshape(-1, 32), DYS.reshape(-1, 32))
    assert state.x.amax_history[-1] == np.abs(XS).max()
    function = USES[use]
    runs = [jax.jit(jax.grad(function, (0, 1))), jax.grad(jax.jit(function), (0, 1))]
    if use in ("unrolled", "scan", "vmap"):
        runs.append(jax.grad(function, (0, 1)))
    for run in runs:
        ours = run(W, before)
        assert_trees(ours[1], state)
        assert_trees(ours[0], dw, 1e-2)


@pytest.mark.slow
def test_no_tracer_leaks():
    for run in jax.grad(unrolled, 1), jax.grad(jax.jit(unrolled), 1):
        with jax.checking_leaks():
            assert jax.eval_shape(run, W, create_set("delayed")).x.scale.shape == (1,)


@both_devices
def test_microbatches_merge():
    before = get_second_state()
    expected = jax.grad(loss, 1)(W, before, XS.reshape(-1, 32), DYS.reshape(-1, 32))
    each = [jax.grad(loss, 1)(W, before, x, dy) for x, dy in zip(XS, DYS, strict=True)]
    assert len({float(state.x.scale[0]) for state in each}) == 3
    assert_trees(merge_quantizer_sets(each), expected)
    stacked = jax.jit(jax.vmap(jax.grad(loss, 1), (None, None, 0, 0)))(W, before, XS, DYS)
    assert_trees(jax.jit(merge_quantizer_sets)(stacked), expected)


def test_merging_allows_for_the_amax_that_leaves_the_history():
    run, state = jax.jit(jax.grad(loss, 1)), create_set("delayed")
    for x in 8 * XS[0], XS[0], XS[0]:
        state = run(W, state, x, DYS[0])
    each = [run(W, state, x, dy) for x, dy in zip(XS, DYS, strict=True)]
    unused = jax.tree.map(jnp.zeros_like, state)
    expected = run(W, state, XS.reshape(-1, 32), DYS.reshape(-1, 32))
    assert_trees(merge_quantizer_sets([*each, unused]), expected)
    assert_trees(merge_quantizer_sets([unused] * 2), merge_quantizer_sets([create_set("delayed")]))


def test_the_sets_of_different_layers_are_not_merged():
    pair = create_set("delayed", 2)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), pair)
    for message, sets in {
        "one QuantizerSet for each": [pair, pair],
        "stacked already": stacked,
        "nothing to merge": create_set("delayed", n_groups=2),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            merge_quantizer_sets(sets)


def test_the_zeros_of_a_frozen_layer_are_the_first_state():
    first = create_set("delayed")
    zeros = jax.grad(lambda q: lax.stop_gradient(loss(W, q, XS[0], DYS[0])))(first)
    run = jax.jit(jax.value_and_grad(loss, (0, 1)))
    assert_trees(run(W, zeros, XS[0], DYS[0]), run(W, first, XS[0], DYS[0]))


@both_devices
@pytest.mark.parametrize("name", ["delayed", "nvfp4"])
def test_scanned_layers_have_their_own_states_and_recomputing_changes_nothing(name):
    sets, kernels = create_set(name, 3), draw("kernels", 3, 32, 32, scale=0.2)

    def layer(x, each):
        return dense(x, each[0], quantizer_set=each[1]), None

    def stack(trees):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)

    def chain(x, kernels, sets):
        for each in zip(kernels, sets, strict=True):
            x, _ = layer(x, each)
        return x

    *expected, states = step(chain, XS[0], kernels, sets)
    for body in layer, jax.checkpoint(layer):
        ours = step(lambda x, *each, f=body: lax.scan(f, x, each)[0], XS[0], kernels, stack(sets))
        assert_trees(ours, (*expected, stack(states)))


@both_devices
def test_each_step_rounds_with_other_bits():
    run = jax.jit(jax.grad(loss, (0, 1)))
    first = create_set("nvfp4")
    dw, second = run(W, first, XS[0], DYS[0])
    assert_trees(run(W, first, XS[0], DYS[0]), (dw, second))
    assert (run(W, second, XS[0], DYS[0])[0] != dw).any()
    expected = run(W, second, XS[0], DYS[0])
    with jax.enable_x64():
        assert_trees(run(W, second, XS[0], DYS[0]), expected)
    words = [each.dgrad.stochastic_rounding_rng_state for each in (first, second)]
    assert (words[1] - words[0]).tolist() == [0, 0, 0, 1]


def test_a_policy_can_keep_what_an_mlp_saves():
    def count_calls(*names):
        def layer(x):
            return layernorm_mlp(x, W[0], None, [W[:, None], W], None, "rmsnorm")

        policy = jax.checkpoint_policies.save_only_these_names(*names)
        run = jax.value_and_grad(lambda x: jax.checkpoint(layer, policy=policy)(x).sum())
        return jax.jit(run).lower(XS[0]).as_text().count("@te_mlir_run")

    assert (count_calls(), count_calls("ffn1")) == (3, 2)


@pytest.mark.parametrize("name", te.checkpoint_policies.__all__)
def test_a_policy_can_keep_the_results_of_gemms(name):
    def layer(x, quantizers):
        y = dense(layernorm(x, W[0], None, "rmsnorm"), W, quantizer_set=quantizers)
        return (jnp.sin(y @ W) ** 2).sum()

    def differentiate(policy):
        return jax.jit(jax.value_and_grad(jax.checkpoint(layer, policy=policy), (0, 1)))

    ours, plain = map(differentiate, (getattr(te.checkpoint_policies, name), None))
    arguments = XS[0], create_set("delayed")
    texts = [each.lower(*arguments).as_text() for each in (ours, plain)]
    # Both passes of two plans, the update of the scales, and the forward passes that run again.
    assert [text.count("@te_mlir_run") for text in texts] == [6, 7]
    assert [text.count("dot_general") for text in texts] == [2 if "dots" in name else 3, 3]
    assert_trees(ours(*arguments), plain(*arguments), 1e-2)


def test_a_quantizer_in_two_sets_is_refused():
    def mixed(a, b):
        return loss(W, a, XS[0], DYS[0]) + loss(W, QuantizerSet(a.x, b.kernel, b.dgrad), XS[1], 1)

    with pytest.raises(ValueError, match="only one set"):
        jax.grad(mixed, (0, 1))(*create_set("delayed", 2))
