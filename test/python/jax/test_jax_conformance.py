"""JAX against PyTorch's frontend, and against Transformer Engine's recorded outputs."""

from jax_support import (  # isort: skip
    RECIPES,
    WITHOUT_DRAWS,
    assert_trees,
    create_set,
    draw,
    on_device,  # noqa: F401
)

import jax
import numpy as np
import pytest
import torch

import te_mlir.pytorch as te_torch
from frontend_recipes import exact_recipe, recorded_recipe
from harness import BF16, assert_close, assert_identical
from harness.golden import assert_layer_as_recorded, select
from te_mlir.jax.dense import dense
from te_mlir.jax.layernorm_mlp import layernorm_mlp
from te_mlir.jax.quantize import QuantizerFactory

pytestmark = pytest.mark.usefixtures("on_device")


@jax.jit
def run_dense(x, weight, dy, quantizers):
    """On a weight as PyTorch has it. Gives y, dx, the weight's gradient and the new state."""
    y, pull = jax.vjp(lambda x, w, q: dense(x, w.T, quantizer_set=q), x, weight, quantizers)
    return y, *pull(dy)


def join(quantizers, part):
    each = quantizers.x, quantizers.kernel, quantizers.dgrad
    return np.stack([getattr(quantizer, part) for quantizer in each])


@pytest.mark.parametrize("name", WITHOUT_DRAWS)
def test_jax_and_pytorch_agree(device, name):
    size = 160
    model = te_torch.Linear(size, size, bias=False, params_dtype=torch.bfloat16, device=device)
    quantizers = create_set(name)

    def to_torch(array):
        return torch.tensor(array.view("int16")).view(torch.bfloat16).to(device)

    def run_torch(x, weight, dy):
        model.weight.data, model.weight.grad = to_torch(weight), None
        x = to_torch(x).requires_grad_()
        with te_torch.autocast(enabled=name != "bf16", recipe=RECIPES[name]):
            y = model(x)
        y.backward(to_torch(dy))
        results = y.detach(), x.grad, model.weight.grad
        return [each.cpu().view(torch.int16).numpy().view(BF16) for each in results]

    # A product with the identity is the other operand, decoded: it shows each code and scale of
    # one copy. The keys are the places of y, dx and the weight's gradient.
    random, one = [draw(key, size, size) for key in "xwg"], np.eye(size, dtype=BF16)
    for identity, exact in (None, ()), (0, (0, 2)), (1, (0, 1)), (2, (1, 2)):
        operands = [one if at == identity else each for at, each in enumerate(random)]
        *ours, quantizers = run_dense(*operands, quantizers)
        theirs = run_torch(*operands)
        assert_trees(ours, theirs, 2e-3)
        for at in exact:
            np.testing.assert_array_equal(np.float32(ours[at]), np.float32(theirs[at]))
        if name == "delayed":
            assert_identical(join(quantizers, "scale")[:, 0], model.fp8_scale[:3].cpu().numpy())
            history = model.fp8_amax_history[:3].cpu().numpy()
            # JAX keeps a marker in the pending amax.
            assert_identical(join(quantizers, "amax_history")[:, 1:], history[:, 1:])


@pytest.mark.golden("delayed")
def test_delayed_scaling(file, golden, case):
    inputs, recorded = select(golden, "inputs"), select(golden, case)
    scaling = recorded_recipe(case, recorded)
    quantizers = QuantizerFactory.create_set(fp8_recipe=scaling)
    for step, (x, dy) in enumerate(zip(inputs["x"], inputs["dy"], strict=True)):
        *products, quantizers = run_dense(x, inputs["weight"], dy, quantizers)
        assert_identical(join(quantizers, "scale")[:, 0], recorded["scale"][step])
        assert_identical(join(quantizers, "amax_history").T, recorded["amax_history"][step])
        for ours, key in zip(products, ("y", "dx", "dweight"), strict=True):
            assert_close(ours, recorded[key][step], 2e-3, key)


@pytest.mark.golden("gelu_mlp")
def test_gelu_mlp(file, golden, case):
    inputs, recorded, exact = (select(golden, key) for key in ("inputs", case, "bf16"))
    x, dy = inputs.pop("x"), inputs.pop("dy")

    def layer(x, p, sets):
        return layernorm_mlp(
            x,
            p["layer_norm_weight"],
            p["layer_norm_bias"],
            [p["fc1_weight"].T[:, None], p["fc2_weight"].T],
            [p["fc1_bias"][None], p["fc2_bias"]],
            "layernorm",
            epsilon=1e-5,
            quantizer_sets=sets,
        )

    @jax.jit
    def run(sets):
        y, pull = jax.vjp(layer, x, inputs, sets)
        dx, gradients, sets = pull(dy)
        return {"y": y, "dx": dx} | {f"grad.{key}": each for key, each in gradients.items()}, sets

    sets = QuantizerFactory.create_set(2, fp8_recipe=exact_recipe(case))
    for _ in range(3 if case == "delayed" else 1):
        ours, sets = run(sets)
    assert ours.keys() == recorded.keys()
    assert_layer_as_recorded(file, case, ours, recorded, exact)
