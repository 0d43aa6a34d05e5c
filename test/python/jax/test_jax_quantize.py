"""Quantizers by their modes, recipes by their names, and GEMMs for other libraries' modules."""

from jax_support import RECIPES, assert_trees, create_set, draw, step  # isort: skip

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.core import FrozenDict

import te_mlir.jax as te
from te_mlir.common import recipe
from te_mlir.jax import quantize
from te_mlir.jax.dense import dense
from te_mlir.jax.layernorm import layernorm
from te_mlir.jax.quantize import QuantizerFactory, QuantizerSet, ScalingMode

X, KERNEL = draw("x", 16, 32), draw("w", 32, 16)
E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
DELAYED = ScalingMode.DELAYED_TENSOR_SCALING


def multiply(x, kernel, quantizers):
    return dense(x, kernel, quantizer_set=quantizers)


def create(mode, *types):
    return QuantizerSet(
        *(QuantizerFactory.create(scaling_mode=mode, q_dtype=each) for each in types)
    )


def test_quantizers_that_are_made_alone_form_a_set():
    quantizers = create(DELAYED, E4M3, E4M3, E5M2)
    ours = step(multiply, X, KERNEL, quantizers)
    usual = QuantizerFactory.create_set(fp8_recipe=recipe.DelayedScaling())
    assert_trees(jax.tree.leaves(ours), jax.tree.leaves(step(multiply, X, KERNEL, usual)))
    assert jax.tree.structure(ours[-1]) == jax.tree.structure(quantizers)


def test_modes_and_types_give_the_recipe():
    assert create(DELAYED, E4M3, E4M3, E4M3).recipe.fp8_format == recipe.Format.E4M3
    made = QuantizerFactory.create_set(scaling_mode=ScalingMode.MXFP8_1D_SCALING, bwd_dtype=E5M2)
    assert made.recipe == recipe.MXFP8BlockScaling(fp8_format=recipe.Format.HYBRID)
    assert create(ScalingMode.NO_SCALING, None, None, None) == quantize.noop_quantizer_set
    flat, square = (QuantizerFactory.create(1, ScalingMode[f"NVFP4_{n}D_SCALING"]) for n in (1, 2))
    assert not QuantizerSet(flat, square, flat).recipe.disable_2d_quantization
    for bad in create(DELAYED, E5M2, E4M3, E5M2), QuantizerSet(square, flat, flat):
        with pytest.raises(NotImplementedError, match="no recipe has the modes"):
            multiply(X, KERNEL, bad)
    with pytest.raises(ValueError, match="either a scaling_mode or an fp8_recipe"):
        QuantizerFactory.create_set(scaling_mode=DELAYED, fp8_recipe=RECIPES["current"])


def test_a_checkpoint_policy_can_keep_the_codes():
    quantizers = create_set("current", checkpoint_name="codes")

    def count_calls(name):
        policy = jax.checkpoint_policies.save_only_these_names(name)
        layer = jax.checkpoint(lambda x: multiply(x, KERNEL, quantizers).sum(), policy=policy)
        return jax.jit(jax.value_and_grad(layer)).lower(X).as_text().count("@te_mlir_run")

    assert (count_calls("codes"), count_calls("other")) == (2, 3)


def test_recipes_by_name(monkeypatch):
    assert quantize.get_quantization_recipe("NVFP4BlockScaling") == recipe.NVFP4BlockScaling()
    assert quantize.is_quantize_recipe_supported("MXFP8BlockScaling") == (True, None)
    with pytest.raises(ValueError, match="is no recipe"):
        quantize.is_quantize_recipe_supported("Recipe")
    monkeypatch.setattr("te_mlir.jax._devices._find_platform", lambda arrays: "tpu")
    is_supported, reason = quantize.is_quantize_recipe_supported("DelayedScaling")
    assert not is_supported
    assert "not on tpu" in reason
    assert quantize.get_supported_quantization_recipes() == []


def test_update_collections():
    original = {"params": {"a": 1}, "fp8_metas": {"b": 2}}
    expected = {"params": {"a": 1}, "fp8_metas": {"c": 3}}
    assert te.update_collections({"fp8_metas": {"c": 3}}, original) == expected != original
    assert isinstance(te.update_collections({}, FrozenDict(original)), FrozenDict)


def test_a_layer_of_flax_takes_our_dot_general():
    product = te.flax.make_dot_general_cls(RECIPES["delayed"])
    module = nn.DenseGeneral(16, axis=0, use_bias=False, dot_general_cls=product)
    state = "_overwrite_with_gradient"
    variables = jax.jit(module.init)(jax.random.key(0), X.T)
    variables["params"]["kernel"] = KERNEL
    y, gradients = step(lambda each: module.apply(each, X.T), variables)
    expected, _, kernel, quantizers = step(multiply, X, KERNEL, create_set("delayed"))
    assert_trees([y, gradients["params"]["kernel"]], [expected, kernel])
    assert_trees(gradients[state]["TEWrapper_dot_general_0"]["grad_scale"], quantizers.dgrad.scale)


def test_layernorm():
    x, gamma, beta = np.float32(X), draw("gamma", 32, dtype=np.float32), np.float32(X[0])
    ours = step(lambda *each: layernorm(*each, "layernorm", True, 1e-3), x, gamma, beta)
    expected = step(
        lambda x, g, b: jax.nn.standardize(x, epsilon=1e-3) * (1 + g) + b, x, gamma, beta
    )
    assert_trees(ours, expected, 1e-5)
    module = te.flax.LayerNorm(1e-3, zero_centered_gamma=True)
    assert_trees(module.apply({"params": {"scale": gamma, "ln_bias": beta}}, x), ours[0], 1e-6)
    with pytest.raises(NotImplementedError, match="takes no quantizer"):
        layernorm(x, gamma, None, "rmsnorm", quantizer=create_set("current").x)
