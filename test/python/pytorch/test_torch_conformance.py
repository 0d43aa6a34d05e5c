"""Transformer Engine's recorded outputs, through the modules that stand for its own."""

import pytest
import torch

import te_mlir.pytorch as te
from frontend_recipes import exact_recipe, recorded_recipe
from harness import BF16
from harness.golden import assert_layer_as_recorded, select
from torch_support import assert_identical, error


def get_tensors(golden, prefix, device):
    def convert(array):
        if array.dtype != BF16:
            return torch.tensor(array)
        return torch.tensor(array.view("int16")).view(torch.bfloat16)

    return {key: convert(array).to(device) for key, array in select(golden, prefix).items()}


def run(model, scaling, x, dy, **options):
    model.zero_grad()
    x = x.clone().requires_grad_()
    with te.autocast(enabled=scaling is not None, recipe=scaling):
        y = model(x, **options)
    y.backward(dy)
    return {"y": y, "dx": x.grad} | {f"grad.{key}": p.grad for key, p in model.named_parameters()}


@pytest.mark.golden("delayed")
def test_delayed_scaling(device, file, golden, case):
    inputs, recorded = (get_tensors(golden, prefix, device) for prefix in ("inputs", case))
    scaling = recorded_recipe(case, recorded)
    weight = inputs["weight"]
    model = te.Linear(*weight.shape[::-1], bias=False, params_dtype=weight.dtype, device=device)
    model.load_state_dict({"weight": weight})
    for step, (x, dy) in enumerate(zip(inputs["x"], inputs["dy"], strict=True)):
        ours = run(model, scaling, x, dy)
        assert_identical(model.fp8_scale[:3], recorded["scale"][step])
        assert_identical(model.fp8_amax_history[:3].T, recorded["amax_history"][step])
        for name, key in (("y", "y"), ("dx", "dx"), ("grad.weight", "dweight")):
            assert error(ours[name], recorded[key][step]) < 2e-3, (name, step)


def build_layer(file, parameters, x):
    """The module, and the options of its call."""
    placement = {"params_dtype": x.dtype, "device": x.device}
    if file == "gelu_mlp":
        return te.LayerNormMLP(*parameters["fc2_weight"].shape, **placement), {}
    size = len(parameters["self_attention.layernorm_qkv.key_weight"])
    layer = te.TransformerLayer(
        *parameters["layernorm_mlp.fc2_weight"].shape,
        len(parameters["self_attention.layernorm_qkv.query_weight"]) // size,
        num_gqa_groups=1,
        normalization="RMSNorm",
        activation="swiglu",
        attn_input_format="bshd",
        bias=False,
        hidden_dropout=0,
        attention_dropout=0,
        **placement,
    )
    return layer, {"rotary_pos_emb": te.RotaryPositionEmbedding(size)(x.shape[1])}


@pytest.mark.golden("gelu_mlp", "llama_block")
def test_layer(device, file, golden, case):
    inputs, recorded, exact = (get_tensors(golden, key, device) for key in ("inputs", case, "bf16"))
    x, dy = inputs.pop("x"), inputs.pop("dy")
    model, options = build_layer(file, inputs, x)
    model.load_state_dict(inputs)
    for _ in range(3 if case == "delayed" else 1):
        ours = run(model, exact_recipe(case), x, dy, **options)
    assert ours.keys() == recorded.keys()
    assert_layer_as_recorded(file, case, ours, recorded, exact)
