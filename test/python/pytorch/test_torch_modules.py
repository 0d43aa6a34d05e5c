"""Each PyTorch module against PyTorch's own ops, and its options."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import te_mlir.pytorch as te
from te_mlir.common import recipe
from te_mlir.common._activations import ACTIVATION_PAIRS
from te_mlir.pytorch.modules._rope import read_angles
from torch_support import (
    MODULES,
    TOLERANCES,
    assert_identical,
    autocast,
    build,
    draw,
    error,
    every_recipe,
    few_on_gpu,
    step,
)

ANGLES = te.RotaryPositionEmbedding(8)(4)


def randomize(model):
    with torch.no_grad():
        for seed, parameter in enumerate(model.parameters()):
            parameter.copy_(0.2 * draw(*parameter.shape, device="cpu", seed=10 + seed))
    return model


def compare(model, inputs, reference, tolerance=1e-4, name="bf16", **options):
    """Outputs and gradients, with `reference(parameters, *inputs)` run in FP64 on the CPU."""
    inputs = [x.requires_grad_() for x in inputs]
    ours = dict(model.named_parameters())
    exact = {key: p.detach().cpu().double().requires_grad_() for key, p in ours.items()}
    exact_inputs = [x.detach().cpu().double().requires_grad_() for x in inputs]
    with autocast(name):
        outputs = model(*inputs, **options)
    results = []
    for ys, leaves in (
        (outputs, [*inputs, *ours.values()]),
        (reference(exact, *exact_inputs), [*exact_inputs, *exact.values()]),
    ):
        ys = ys if isinstance(ys, tuple) else (ys,)
        dys = [draw(*y.shape, device=y.device, seed=3).to(y.dtype) for y in ys]
        results.append([*ys, *torch.autograd.grad(ys, leaves, dys)])
    for index, (actual, expected) in enumerate(zip(*results, strict=True)):
        # Softmax ignores a key's bias, whose gradient is only rounding.
        if expected.norm() > 1e-9:
            assert error(actual, expected) < tolerance, index


def linear(parameters, x, prefix=""):
    return F.linear(x, parameters[f"{prefix}weight"], parameters.get(f"{prefix}bias"))


def norm(parameters, x, prefix="", offset=0, eps=1e-5):
    gamma, beta = parameters[f"{prefix}weight"] + offset, parameters.get(f"{prefix}bias")
    if beta is None:
        return F.rms_norm(x, gamma.shape, gamma, eps)
    return F.layer_norm(x, gamma.shape, gamma, beta, eps)


def test_quick_start(device):
    model = te.Linear(768, 3072, bias=True, device=device)
    x = torch.randn(2048, 768, device=device)
    scaling = recipe.DelayedScaling(margin=0, fp8_format=recipe.Format.E4M3)
    with te.autocast(enabled=True, recipe=scaling):
        out = model(x)
    out.sum().backward()
    assert error(out, F.linear(x, model.weight)) < 8e-2
    assert error(model.weight.grad, x.sum(0).expand(3072, -1)) < 8e-2
    amaxes = torch.stack([x.abs().max(), model.weight.abs().max(), x.new_ones(())])
    torch.testing.assert_close(model.fp8_scale[:3], 448 / amaxes.detach())


@every_recipe
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 256, 520), (50, 712, 896), (129, 10, 5)]
)
def test_awkward_shapes(device, name, rows, inputs, outputs):
    model = randomize(te.Linear(inputs, outputs, device=device, params_dtype=torch.bfloat16))
    compare(model, [draw(rows, inputs, device=device)], linear, TOLERANCES[name], name)


@pytest.mark.gpu
def test_beyond_32_bits():
    model = te.Linear(128, 16, bias=False, params_dtype=torch.bfloat16)
    torch.nn.init.ones_(model.weight)
    x = torch.zeros(19345706, 128, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 3
    with autocast("delayed"):
        y = model(x)
    y.backward(torch.ones_like(y))
    assert model.fp8_amax_history[0, -1] == 3
    assert (y.count_nonzero(), y[-1].tolist()) == (16, [3] * 16)
    assert model.weight.grad.sum(0).tolist() == [0] * 127 + [48]


@every_recipe
def test_no_tokens(device, name):
    results = step(build("LayerNormMLP", device), draw(0, 64, device=device), name)
    assert results["y"].shape == (0, 64)
    assert_identical(results["grad.fc1_weight"], torch.zeros_like(results["fc1_weight"]))


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
@pytest.mark.parametrize("shape", [(24,), (4, 6)])
def test_norms(device, kind, shape):
    model = randomize(kind(shape, 0.5, zero_centered_gamma=True, device=device))
    assert model.eps == 0.5
    model.eps = 1e-3
    x = draw(3, 5, *shape, device=device, dtype=torch.float32)
    compare(model, [x], lambda parameters, x: norm(parameters, x, offset=1, eps=1e-3))


def test_split_parameters_and_extra_results(device):
    model = te.LayerNormLinear(
        16,
        24,
        parameters_split={"query": 16, "key": 8},
        return_bias=True,
        return_layernorm_output=True,
        device=device,
    )

    def reference(p, x):
        normed = norm(p, x, "layer_norm_")
        y = F.linear(normed, torch.cat([p["query_weight"], p["key_weight"]]))
        return y, torch.cat([p["query_bias"], p["key_bias"]]), normed

    compare(randomize(model), [draw(2, 5, 16, device=device, dtype=torch.float32)], reference)


def clamped_swiglu(a, b):
    a = a.clamp(max=0.5)
    return a * torch.sigmoid(1.702 * a) * (b.clamp(-0.5, 0.5) + 1)


@pytest.mark.parametrize(
    ("options", "function"),
    [
        ({}, lambda h: F.gelu(h, approximate="tanh")),
        ({"activation": "srelu", "checkpoint": True}, lambda h: F.relu(h) ** 2),
        ({"activation": "glu", "bias": False}, lambda h: F.glu(h.roll(24, -1))),
        (
            {"activation": "clamped_swiglu", "activation_params": {"limit": 0.5}},
            lambda h: clamped_swiglu(*h.chunk(2, -1)),
        ),
        *(({"activation": name}, getattr(F, name)) for name in ACTIVATION_PAIRS),
    ],
)
def test_mlp(device, options, function):
    def reference(p, x):
        return linear(p, function(linear(p, norm(p, x, "layer_norm_"), "fc1_")), "fc2_")

    model = randomize(te.LayerNormMLP(16, 24, device=device, **options))
    compare(model, [draw(9, 16, device=device, dtype=torch.float32)], reference)


def attend(q, k, v, visible, scale=None):
    """On [batch, length, heads, size]. A query that sees nothing gives zeros."""
    heads = (each.transpose(1, 2) for each in (q, k, v))
    mixed = F.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("mask_type", ["causal", "causal_bottom_right", "padding"])
def test_attention(device, layout, mask_type):
    i, j = torch.arange(6)[:, None], torch.arange(9)
    # After, before and between the tokens.
    rows = ("111100", "001111"), ("101101100", "000011111")
    padding = tuple(
        torch.tensor([[mark == "0" for mark in row] for row in side]).view(2, 1, 1, -1)
        for side in rows
    )
    visible, options = {
        "causal": ((j <= i) & (j >= i - 2), {"window_size": (2, 0)}),
        "causal_bottom_right": (j <= i + 3, {}),
        "padding": (
            ~(padding[0].mT | padding[1]),
            {"attention_mask": tuple(mask.to(device) for mask in padding)},
        ),
    }[mask_type]

    def order(x):
        return x if layout == "bshd" else x.transpose(0, 1)

    shapes = (2, 6, 4, 16), (2, 9, 2, 16), (2, 9, 2, 8)
    inputs = [order(draw(*shape, device=device, seed=n)) for n, shape in enumerate(shapes)]
    model = te.DotProductAttention(
        4, (16, 8), 2, qkv_format=layout, attn_mask_type=mask_type, softmax_scale=0.2
    )

    def reference(_, *qkv):
        return order(attend(*map(order, qkv), visible, 0.2))

    compare(model, inputs, reference, 1e-2, **options)


def rotate(x, angles, interleaved):
    angles = angles[: x.shape[1], 0].double()
    turned, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if interleaved:
        partner = torch.stack([-turned[..., 1::2], turned[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-turned.chunk(2, -1)[1], turned.chunk(2, -1)[0]], -1)
    return torch.cat([turned * angles.cos() + partner * angles.sin(), rest], -1)


LAYERS = [
    {},
    {"fuse_qkv_params": True, "attn_input_format": "bshd", "rotary_pos_interleaved": True},
    {"fuse_qkv_params": True, "qkv_weight_interleaved": False, "parallel_attention_mlp": True},
    {"output_layernorm": True, "qk_norm_type": "RMSNorm", "bias": False},
    {"apply_residual_connection_post_layernorm": True, "normalization": "RMSNorm"},
    {"qk_norm_type": "LayerNorm", "qk_norm_before_rope": True},
    {"qk_norm_type": "L2Normalization", "qk_norm_eps": 0.5},
]


@few_on_gpu(
    "options",
    LAYERS,
    LAYERS[:2],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else None,
)
def test_transformer_layer(device, options):
    has = options.get
    interleaved = has("rotary_pos_interleaved", False)
    # A copy, so that the layer has to read the frequencies from it.
    angles = te.RotaryPositionEmbedding(8, 0.5, interleaved=interleaved)(12).clone()
    # Keys at other positions and frequencies, which no shift of both could stand for.
    tables = {"q_norm": angles, "k_norm": angles[3:] / 2 if has("qk_norm_type") else angles}

    def project(p, x):
        at = "self_attention.qkv." if has("output_layernorm") else "self_attention.layernorm_qkv."
        normed = x if has("output_layernorm") else norm(p, x, f"{at}layer_norm_")
        if not has("fuse_qkv_params"):
            parts = [linear(p, normed, f"{at}{name}_") for name in ("query", "key", "value")]
        elif has("qkv_weight_interleaved", True):
            groups = linear(p, normed, at).unflatten(-1, (2, 32)).split([16, 8, 8], -1)
            parts = [part.flatten(-2) for part in groups]
        else:
            parts = linear(p, normed, at).split([32, 16, 16], -1)
        return normed, *(part.unflatten(-1, (-1, 8)) for part in parts)

    def position(p, x, name):
        steps = [lambda x: rotate(x, tables[name], interleaved)]
        if has("qk_norm_type") == "L2Normalization":
            steps.append(lambda x: x * (x.square().sum(-1, keepdim=True) + 0.5).rsqrt())
        elif has("qk_norm_type"):
            steps.append(lambda x: norm(p, x, f"self_attention.{name}.", eps=1e-6))
        for apply in steps[:: -1 if has("qk_norm_before_rope") else 1]:
            x = apply(x)
        return x

    def reference(p, x):
        x = x if has("attn_input_format") else x.transpose(0, 1)
        after_norm = has("apply_residual_connection_post_layernorm")
        normed, q, k, v = project(p, x)
        causal = torch.ones(7, 7, dtype=torch.bool).tril()
        mixed = attend(position(p, q, "q_norm"), position(p, k, "k_norm"), v, causal)
        h = (normed if after_norm else x) + linear(p, mixed, "self_attention.proj.")
        normed = norm(p, x if has("parallel_attention_mlp") else h, "layernorm_mlp.layer_norm_")
        active = F.gelu(linear(p, normed, "layernorm_mlp.fc1_"), approximate="tanh")
        y = (normed if after_norm else h) + linear(p, active, "layernorm_mlp.fc2_")
        y = norm(p, y, "layernorm.") if has("output_layernorm") else y
        return y if has("attn_input_format") else y.transpose(0, 1)

    model = te.TransformerLayer(32, 48, 4, num_gqa_groups=2, device=device, **options).eval()
    shape = (3, 7, 32) if has("attn_input_format") else (7, 3, 32)
    x = draw(*shape, device=device, dtype=torch.float32)
    compare(randomize(model), [x], reference, rotary_pos_emb=tuple(tables.values()))


def test_left_padding_changes_no_token(device):
    options = {"self_attn_mask_type": "padding_causal", "device": device}
    model = randomize(te.TransformerLayer(32, 48, 2, **options)).eval()
    x, angles = (
        draw(7, 2, 32, device=device, dtype=torch.float32),
        te.RotaryPositionEmbedding(16)(7),
    )
    mask = torch.arange(7, device=device) < torch.tensor([3, 0], device=device).view(2, 1, 1, 1)
    padded = model(x, mask, rotary_pos_emb=angles)
    offsets = torch.tensor([0, 4, 8], device=device)
    alone = model(x[3:], cu_seqlens_q=offsets, rotary_pos_emb=angles[3:])
    assert error(padded[3:, 0], alone[:, 0]) < 1e-4


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_tables_are_read_as_they_were_made(interleaved):
    """No result shows the first position, since attention sees only differences of positions."""
    rope = te.RotaryPositionEmbedding(8, 1.0, 2.0, 64, 500.0, interleaved)
    made = read_angles(rope(20, offset=5), 20, interleaved)
    assert made.start == 5
    assert made.rope.frequencies == pytest.approx([0.5 / 500 ** (i / 4) for i in range(4)])
    assert read_angles(rope(256), 1, interleaved).rope.frequencies[0] == 0.25
    for table in (rope(30)[5:], rope(30).clone()[5:], rope(30)[5:].clone()):
        rope_read, start = read_angles(table, 20, interleaved)
        assert (start, rope_read.frequencies) == (5, pytest.approx(made.rope.frequencies))


def test_dropout_follows_the_generator(device):
    model, x = build("TransformerLayer", device), draw(2, 8, 64, device=device)
    torch.manual_seed(5)
    first, second = model(x), model(x)
    torch.manual_seed(5)
    assert_identical(model(x), first)
    assert not torch.equal(first, second)


@few_on_gpu("kind", list(MODULES), ["LayerNormMLP"])
def test_under_torch_autocast(device, kind):
    narrow, x = build(kind, device).eval(), draw(2, 8, 64, device=device)
    wide = copy.deepcopy(narrow).float()
    expected = step(narrow, x, "delayed")
    ours = step(wide, x.float(), "delayed", torch.autocast(device, torch.bfloat16)(wide))
    assert ours["y"].dtype == torch.bfloat16
    assert all(parameter.grad.dtype == torch.float32 for parameter in wide.parameters())
    assert_identical({key: ours[key].to(each.dtype) for key, each in expected.items()}, expected)


@pytest.mark.parametrize("kind", [te.LayerNorm, lambda n, device: te.Linear(n, 32, device=device)])
def test_strided_inputs(device, kind):
    wide, tall = (draw(*s, device=device, dtype=torch.float32) for s in ((128, 512), (256, 128)))
    misaligned = wide.flatten()[1:257].view(1, 256)
    for x in (wide[:, ::2], tall.T, misaligned):
        model = kind(256, device=device)
        expected = step(
            copy.deepcopy(model), x.clone(memory_format=torch.contiguous_format), "current"
        )
        assert_identical(step(model, x, "current"), expected)


def test_frozen_tensors_get_no_gradient():
    model = build("LayerNormLinear", "cpu")
    model.weight.requires_grad_(False)
    expected = step(build("LayerNormLinear", "cpu"), draw(8, 64, device="cpu"), "current")
    del expected["grad.weight"]
    assert_identical(step(model, draw(8, 64, device="cpu"), "current"), expected)


def test_deferred_initialization_and_pickling():
    model = te.LayerNormMLP(64, 256, device="meta").to_empty(device="cpu")
    model.reset_parameters()
    assert model.fc1_weight.std().item() == pytest.approx(0.023, rel=0.05)
    x = draw(8, 64, device="cpu", dtype=torch.float32)
    step(model, x, "delayed")
    model.zero_grad()
    twin = pickle.loads(pickle.dumps(model))
    assert_identical(step(twin, x, "delayed"), step(model, x, "delayed"))


@pytest.mark.parametrize("assign", [False, True])
def test_loading_completes_a_deferred_layer(assign):
    model, deferred = (
        build("TransformerLayer", device, qk_norm_type="L2Normalization").eval()
        for device in ("cpu", "meta")
    )
    loaded = deferred if assign else deferred.to_empty(device="cpu")
    loaded.load_state_dict(model.state_dict(), assign=assign)
    x = draw(2, 4, 64, device="cpu")
    assert_identical(loaded(x), model(x))


def test_resetting_leaves_the_meta_device():
    model = te.TransformerLayer(64, 64, 2, device="meta")
    model.load_state_dict(model.state_dict(), assign=True)
    model.reset_parameters()
    assert model.self_attention.proj.weight.std().item() == pytest.approx(0.023, rel=0.1)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_saved_state_is_on_one_device_before_the_first_call(device):
    """torch.distributed.checkpoint loads a full state_dict into no other."""
    entries = te.LayerNormMLP(8, 8, device=device).state_dict().values()
    assert {each.device.type for each in entries if each.dim()} == {device}


def test_new_parameters_keep_their_marks():
    options = {"tp_size": 2, "parallel_mode": "column", "sequence_parallel": True}
    moved, loaded = (te.LayerNormLinear(8, 8, device="meta", **options) for _ in range(2))
    loaded.load_state_dict(moved.to_empty(device="cpu").state_dict(), assign=True)
    for model in (moved, loaded, copy.deepcopy(moved)):
        assert model.layer_norm_weight.sequence_parallel
        assert (model.weight.tensor_model_parallel, model.weight.partition_dim) == (True, 0)


def call_attention(mask_type="causal", **options):
    x = torch.zeros(4, 1, 2, 8)
    return te.DotProductAttention(2, 8, attn_mask_type=mask_type)(x, x, x, **options)


def call_layer(**options):
    return te.TransformerLayer(16, 16, 2, device="cpu")(torch.zeros(4, 1, 16), **options)


REFUSALS = {
    "CustomRecipe": lambda: recipe.CustomRecipe(qfactory=None),
    "callable amax_compute_algo": lambda: recipe.DelayedScaling(amax_compute_algo=max),
    "scaling_factor_compute_algo": lambda: recipe.DelayedScaling(scaling_factor_compute_algo=max),
    "nvfp4_4over6": lambda: recipe.NVFP4BlockScaling(nvfp4_4over6="all"),
    "takes no backward_override": lambda: recipe.DelayedScaling(backward_override="dequantized"),
    "one of them 2": lambda: recipe.Float8BlockScaling(x_block_scaling_dim=2),
    "use_split_accumulator": lambda: recipe.Float8BlockScaling(
        fp8_gemm_dgrad=recipe.MMParams(False)
    ),
    "E5M2": lambda: recipe.MXFP8BlockScaling(fp8_format=recipe.Format.E5M2),
    "recipe by keyword": lambda: te.autocast(recipe.MXFP8BlockScaling()),
    "needs a tp_group": lambda: te.Linear(8, 8, tp_size=2, parallel_mode="row", device="cpu")(
        torch.zeros(1, 4)
    ),
    "3 ranks cannot share": lambda: te.Linear(8, 8, tp_size=3, parallel_mode="column"),
    "needs set_parallel_mode": lambda: te.TransformerLayer(8, 8, 2, tp_size=2),
    "delay_wgrad_compute": lambda: te.TransformerLayer(8, 8, 1, delay_wgrad_compute=True),
    "no option 'biass'": lambda: te.Linear(8, 8, biass=True),
    "their sizes must be equal": lambda: te.Linear(8, 8, device="cpu")(torch.zeros(1, 9)),
    "torch.float64": lambda: te.Linear(8, 8, device="cpu")(torch.zeros(1, 8).double()),
    "not a floating-point": lambda: te.Linear(8, 8, device="cpu")(torch.zeros(1, 8).int()),
    "'weight' is on meta": lambda: te.Linear(8, 8, device="meta")(torch.zeros(1, 8)),
    "'arbitrary' needs attention_mask": lambda: call_layer(self_attn_mask_type="arbitrary"),
    "takes no core_attention_bias": lambda: call_attention(core_attention_bias=torch.zeros(1)),
    "inference_params": lambda: call_layer(inference_params=object()),
    "not in the order": lambda: call_layer(rotary_pos_emb=ANGLES[..., :2].repeat_interleave(2, 3)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_their_cause(message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        REFUSALS[message]()


WITHOUT_EFFECT = {
    "ends at its query": lambda: call_attention(window_size=(2, 2)),
    "is not applied": lambda: call_attention("no_mask", window_size=(-1, 0)),
    "overrides bottom_right_diagonal": lambda: call_attention(bottom_right_diagonal=True),
    "nothing to learn": lambda: te.autocast(False, True, recipe.MXFP8BlockScaling()),
    "overlap only": lambda: te.Linear(8, 8, tp_size=2, parallel_mode="row", ub_overlap_rs=True),
    "symmetric_ar_type": lambda: te.Linear(8, 8, tp_size=2, symmetric_ar_type="two_shot"),
    "sm_margin": lambda: te.RMSNorm(8, sm_margin=4),
}


@pytest.mark.parametrize("message", WITHOUT_EFFECT)
def test_an_option_without_effect_gives_a_warning(message):
    with pytest.warns(UserWarning, match=message):
        WITHOUT_EFFECT[message]()
