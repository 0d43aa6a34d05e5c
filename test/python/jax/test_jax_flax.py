"""The Flax modules."""

from jax_support import RECIPES, assert_trees, create_set, draw, on_device, step  # isort: skip  # noqa: F401

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import te_mlir.jax as te
from harness.programs import run_example
from te_mlir.common._activations import ACTIVATION_PAIRS
from te_mlir.jax.flax import DenseGeneral, LayerNormDenseGeneral, LayerNormMLP
from te_mlir.jax.layernorm_mlp import layernorm_mlp

KEY, X = jax.random.key(0), draw("x", 2, 16, 32)


def autocast(name):
    return te.autocast(enabled=name != "bf16", recipe=RECIPES[name])


def get_shapes(module):
    return jax.tree.map(lambda leaf: leaf.shape, jax.eval_shape(module.init, KEY, X))


def test_names_and_shapes():
    def state(*suffixes):
        return {
            f"{tensor}{suffix}_{part}": shape
            for tensor in ("x", "kernel", "grad")
            for suffix in suffixes
            for part, shape in (("scale", (1,)), ("amax_history", (4,)))
        }

    norm = {"scale": (32,), "ln_bias": (32,)}
    mlp = {"wi_kernel": (32, 2, 48), "wi_bias": (2, 48), "wo_kernel": (48, 32), "wo_bias": (32,)}
    with autocast("delayed"):
        assert get_shapes(DenseGeneral((4, 8), axis=(-2, -1))) == {
            "params": {"kernel": (16, 32, 4, 8), "bias": (4, 8)},
            "fp8_metas": state(""),
        }
        assert get_shapes(LayerNormMLP(48, activations=("silu", "linear"), use_bias=True)) == {
            "params": norm | mlp,
            "fp8_metas": state("_0", "_1"),
        }
    assert get_shapes(LayerNormDenseGeneral(8)) == {"params": norm | {"kernel": (32, 8)}}


@pytest.mark.usefixtures("on_device")
def test_a_module_is_its_function():
    module = LayerNormMLP(64, layernorm_type="rmsnorm", activations=("silu", "linear"))
    with autocast("delayed"):
        variables = jax.jit(module.init)(KEY, X)
        y, ours = step(lambda each: module.apply(each, X)[0], variables)
    assert 0.9 < variables["params"]["wi_kernel"].std() * 32**0.5 < 1.1

    def function(p, sets):
        kernels = [p["wi_kernel"], p["wo_kernel"]]
        options = {"activation_type": ("silu", "linear"), "quantizer_sets": sets}
        return layernorm_mlp(X, p["scale"], None, kernels, None, "rmsnorm", **options)

    *expected, sets = step(function, variables["params"], create_set("delayed", 2))
    assert_trees([y, ours["params"]], expected)
    assert_trees(ours["fp8_metas"]["grad_1_scale"], sets[1].dgrad.scale)
    assert_trees(ours["fp8_metas"]["x_0_amax_history"], sets[0].x.amax_history)


def test_a_module_that_is_applied_twice_records_the_larger_amax():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x):
            layer = DenseGeneral(32)
            return layer(x) + layer(2 * x)

    with autocast("delayed"):
        _, new = step(lambda each: Twice().apply(each, X), Twice().init(KEY, X))
    history = new["fp8_metas"]["DenseGeneral_0"]["x_amax_history"]
    assert history[1:].tolist() == [0, 0, 2 * np.abs(X).max()]


def test_the_states_of_microbatches_merge():
    model = nn.Sequential([DenseGeneral(32), LayerNormMLP(64)])
    with autocast("delayed"):
        variables = jax.jit(model.init)(KEY, X)
        run = jax.jit(jax.grad(lambda each, x: model.apply(each, x)[0].sum()))
        # Cold slots would give each microbatch other scales.
        variables["fp8_metas"] = run(variables, X / 2)["fp8_metas"]
        states = [run(variables, x)["fp8_metas"] for x in (X[:1], X[1:], X)]
    assert_trees(te.flax.merge_fp8_metas(states[:2], RECIPES["delayed"]), states[2], 1e-6)
    with pytest.raises(ValueError, match="is not a variable of fp8_metas"):
        te.flax.merge_fp8_metas([variables] * 2, RECIPES["delayed"])


def test_jit_traces_again_under_another_recipe():
    module = DenseGeneral(32)
    variables, run = module.init(KEY, X), jax.jit(module.apply)
    exact = run(variables, X)
    with autocast("current"):
        assert 0.01 < jnp.abs(run(variables, X) - exact).mean() < 0.1
    with te.fp8_autocast(fp8_recipe=RECIPES["current"]):
        assert_trees(run(variables, X), exact)


def test_options():
    module = LayerNormDenseGeneral(8, return_layernorm_output=True, zero_centered_gamma=True)
    (y, normed), variables = module.init_with_output(KEY, X)
    assert_trees(normed, jax.nn.standardize(np.float32(X)), 1e-2)
    assert_trees(module.clone(depth_scaling=4.0).apply(variables, X)[0], y / 4)
    assert_trees(module.clone(enable_layernorm=False).apply(variables, normed)[0], y)


def test_each_part_of_an_mlp_has_the_fans_of_a_matrix():
    init = nn.initializers.lecun_normal()
    module = LayerNormMLP(256, activations=("silu", "linear"), kernel_init=init)
    kernel = jax.jit(module.init)(KEY, X)["params"]["wi_kernel"]
    assert 0.95 < kernel.std() * 32**0.5 < 1.05
    assert (kernel[:, 0] != kernel[:, 1]).all()


@pytest.mark.parametrize(
    "module",
    [
        DenseGeneral((3, 8), axis=(-2, -1)),
        LayerNormDenseGeneral(8),
        LayerNormMLP(16, activations=("silu", "linear"), use_bias=True),
    ],
    ids=lambda module: type(module).__name__,
)
def test_low_rank_adaptation_is_a_term_of_each_kernel(module):
    x, rank, alpha = np.float32(X), 4, 2.0
    adapted = module.clone(
        enable_low_rank_adaptation=True,
        low_rank_adaptation_dim=rank,
        low_rank_adaptation_alpha=alpha,
    )
    first = jax.eval_shape(adapted.init, KEY, x)["params"]
    parameters = {n: draw(n, *p.shape, dtype=np.float32, scale=0.3) for n, p in first.items()}

    def apply(layer, parameters):
        return jax.tree.leaves(layer.apply({"params": parameters}, x))[0]

    def fold(parameters):
        folded = {name: each for name, each in parameters.items() if "lora" not in name}
        for name in [name for name in folded if name.endswith("kernel")]:
            a, b = (parameters[name.replace("kernel", f"lora_{each}_kernel")] for each in "ab")
            folded[name] += jnp.einsum("...r,...rn->...n", a, b) * (alpha / rank)
        return apply(module, folded)

    with jax.default_device(jax.devices("cpu")[0]):
        assert_trees(step(lambda p: apply(adapted, p), parameters), step(fold, parameters), 1e-5)


def test_a_new_adapter_changes_nothing():
    module = LayerNormMLP(16, activations=("silu", "linear"))
    adapted = module.clone(enable_low_rank_adaptation=True)
    with autocast("delayed"):
        variables = jax.jit(adapted.init)(KEY, X)
        ours, expected = (
            step(lambda v, m=each: m.apply(v, X)[0], variables) for each in (adapted, module)
        )
    assert variables["params"]["wi_lora_a_kernel"].shape == (32, 2, 32)
    assert_trees([ours[0], ours[1]["fp8_metas"]], [expected[0], expected[1]["fp8_metas"]], 1e-2)


def test_an_adapted_mlp_has_every_activation():
    x, eye = 4 * np.float32(X[0, :4, :8]), np.eye(8, dtype=np.float32)
    plain = "gelu", "relu", "quick_gelu", "squared_relu", *ACTIVATION_PAIRS

    def apply(names, is_adapted):
        module = LayerNormMLP(
            8,
            activations=names,
            activation_params={"limit": 0.5} if "clamped_silu" in names else None,
            enable_layernorm=False,
            enable_low_rank_adaptation=is_adapted,
        )
        shapes = jax.eval_shape(module.init, KEY, x)["params"]
        parameters = {name: np.zeros(each.shape, np.float32) for name, each in shapes.items()}
        parameters["wi_kernel"] = draw("up", 8, len(names), 8, dtype=np.float32, scale=0.2)
        return module.apply({"params": parameters | {"wo_kernel": eye}}, x)[0]

    cases = [*zip(plain), ("sigmoid", "linear"), ("clamped_silu", "clamped_linear")]
    with jax.default_device(jax.devices("cpu")[0]):
        ours, expected = jax.jit(lambda: [[apply(n, each) for n in cases] for each in (1, 0)])()
    assert_trees(ours, expected, 1e-5)


def test_a_dropout_mask_can_be_shared():
    module = LayerNormMLP(32, intermediate_dropout_rate=0.5, intermediate_hidden_dropout_dims=(1,))
    module = module.clone(kernel_init=lambda key, shape, dtype: jnp.eye(32))
    dropped = jax.jit(module.init_with_output)({"params": KEY, "dropout": KEY}, X)[0][0] == 0
    assert 0.3 < dropped.mean() < 0.7
    assert (dropped == dropped[:, :1]).all()


@pytest.mark.usefixtures("on_device")
def test_dropout():
    module = LayerNormMLP(32, intermediate_dropout_rate=0.5)
    variables = module.init(KEY, X, deterministic=True)
    variables["params"]["wo_kernel"] = jnp.eye(32)
    whole = module.apply(variables, X, deterministic=True)[0]
    first, second = (
        module.apply(variables, X, rngs={"dropout": jax.random.key(seed)})[0] for seed in (1, 2)
    )
    assert 0.4 < (first == 0).mean() < 0.6
    assert 0.4 < ((first == 0) == (second == 0)).mean() < 0.6
    assert_trees(first, jnp.where(first == 0, 0, 2 * whole), 1e-2)


def test_nvfp4_draws_from_its_stream():
    module = DenseGeneral(32)
    with autocast("nvfp4"):
        variables = module.init(KEY, X)
        run = jax.jit(jax.grad(lambda v, rngs: (module.apply(v, X, rngs=rngs) * X).sum()))
        first, again, second = (
            run(variables, {"sr_rng": jax.random.key(seed)})["params"]["kernel"]
            for seed in (1, 1, 2)
        )
    assert (first == again).all()
    assert (first != second).any()


@pytest.mark.slow
@pytest.mark.usefixtures("on_device")
def test_the_example_trains(device):
    output = run_example("train_flax.py", "--device", device, "--steps=40")
    (first, exact), (_, quantized) = re.findall(r"loss ([\d.]+) to ([\d.]+)", output)
    assert float(exact) < 0.7 * float(first)
    assert 0 < abs(float(quantized) / float(exact) - 1) < 0.03
