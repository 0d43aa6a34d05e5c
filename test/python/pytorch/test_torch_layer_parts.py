"""A TransformerLayer's submodules: they initialize themselves, and run when hooked or replaced."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import te_mlir.pytorch as te
from test_torch_masks import LEFT, as_mask
from test_torch_modules import LAYERS, randomize
from torch_support import RECIPES, assert_identical, autocast, draw, error, few_on_gpu, step

PATHS = [
    "self_attention",
    *(f"self_attention.{name}" for name in ("layernorm_qkv", "q_norm", "k_norm", "core_attention")),
    "self_attention.proj",
    "layernorm_mlp",
]


def make_layer(device="cpu", **options):
    torch.manual_seed(0)
    rates = {"hidden_dropout": 0, "attention_dropout": 0}
    return te.TransformerLayer(64, 64, 4, num_gqa_groups=2, device=device, **rates | options)


def make_input(device="cpu"):
    return draw(8, 3, 64, device=device, dtype=torch.float32)


def unfuse(layer):
    """Returns the hook's handle."""
    return layer.layernorm_mlp.register_forward_hook(lambda *_: None)


def count_plans(y):
    nodes, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) and node not in nodes:
            nodes.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum(node.name() == "_StepBackward" for node in nodes)


def assert_alike(ours, expected, tolerance=1e-4):
    assert ours.keys() == expected.keys()
    # Softmax ignores a key's bias, whose gradient is only rounding.
    for key in (key for key in ours if not key.endswith(("key_bias", "k_norm.bias"))):
        assert error(ours[key], expected[key]) < tolerance, key


def test_the_parts_are_the_modules_of_transformer_engine():
    layer, x = randomize(make_layer(qk_norm_type="RMSNorm")), make_input()
    assert [path for path, _ in layer.named_modules()][1:] == PATHS
    kinds = te.LayerNormLinear, te.RMSNorm, te.RMSNorm, te.DotProductAttention, te.Linear
    assert all(map(isinstance, layer.self_attention.children(), kinds))
    hidden = x + layer.self_attention(x)
    assert error(hidden + layer.layernorm_mlp(hidden), layer(x)) < 1e-5
    assert count_plans(layer(x)) == 1
    with pytest.raises(NotImplementedError, match="fp8_output"):
        layer.self_attention.proj(x, fp8_output=True)


@few_on_gpu("index", range(len(LAYERS)), [0])
def test_calling_the_parts_computes_the_same(device, index):
    layer, x = randomize(make_layer(device, **LAYERS[index])), make_input(device)
    mask, twin = as_mask(LEFT).to(device), copy.deepcopy(layer)
    if layer.attn_input_format == "bshd":
        x = x.transpose(0, 1)
    angles = te.RotaryPositionEmbedding(8, interleaved=layer.rotary_pos_interleaved)(12)
    options = {
        "attention_mask": mask,
        "window_size": (3, 0),
        "rotary_pos_emb": (angles, angles[2:]),
    }
    unfuse(twin)
    assert_alike(*(step(each, x, "bf16", **options) for each in (twin, layer)))


@few_on_gpu("weights", ["ordinary", "quantized", "frozen"], ["ordinary", "quantized"])
def test_both_ways_share_scales_and_weights(device, weights):
    with (
        te.quantized_model_init(weights != "ordinary", RECIPES["delayed"]),
        torch.set_grad_enabled(weights != "frozen"),
    ):
        layer = make_layer(device)
    twin, x = copy.deepcopy(layer), make_input(device)
    for index in range(3):
        with unfuse(twin) if index != 1 else contextlib.nullcontext():
            assert_alike(*(step(each, 2**index * x, "delayed") for each in (twin, layer)), 1e-2)
    assert (layer.fp8_scale != 1).sum() >= 8
    assert_identical(twin.self_attention.proj.fp8_scale, twin.fp8_scale[3:6])


def test_both_ways_share_microbatches():
    layer, x = make_layer(fuse_qkv_params=True, fuse_wgrad_accumulation=True), make_input()
    twin, gradients = copy.deepcopy(layer), []
    for model in (layer, twin):
        weights = [each for each in model.parameters() if each.dim() == 2]
        for weight in weights:
            weight.main_grad = torch.ones_like(weight)
        for index in range(4):
            with unfuse(twin) if index in (1, 2) else contextlib.nullcontext():
                step(model, x, "current", is_first_microbatch=index % 2 == 0)
            for weight in weights if index == 1 else ():
                weight.data *= 2
        gradients.append(torch.cat([weight.main_grad for weight in weights]))
    assert error(*gradients) < 1e-4


def patch_forward(part, note):
    part.forward = lambda *args, inner=part.forward, **kwargs: note() or inner(*args, **kwargs)


HOOKS = {
    "forward": nn.Module.register_forward_hook,
    "before forward": nn.Module.register_forward_pre_hook,
    "backward": nn.Module.register_full_backward_hook,
    "before backward": nn.Module.register_full_backward_pre_hook,
    "patch": patch_forward,
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_on_any_part_runs(kind):
    calls = []
    for path in PATHS:
        layer = make_layer(qk_norm_type="RMSNorm")
        HOOKS[kind](layer.get_submodule(path), lambda *_, path=path: calls.append(path))
        step(layer, make_input(), "bf16")
    assert calls == PATHS


def test_a_hook_on_all_modules_runs_until_it_is_removed():
    layer, seen = make_layer(qk_norm_type="RMSNorm"), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        layer(make_input())
    assert seen == set(layer.modules())
    assert count_plans(layer(make_input())) == 1


def test_a_patched_class_runs(monkeypatch):
    before, x = make_layer(), make_input()
    monkeypatch.setattr(te.LayerNormMLP, "forward", lambda self, x: 0 * x)
    for layer in (before, make_layer()):
        assert_identical(layer(x), x + layer.self_attention(x))


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.change = base, nn.Parameter(0.1 * torch.randn(64, 64))

    def forward(self, x):
        return self.base(x) + x @ self.change.T


@pytest.mark.parametrize("quantized", [False, True])
def test_an_adapter_trains_saves_and_moves(quantized):
    def build():
        with te.quantized_model_init(quantized, RECIPES["delayed"]):
            layer = make_layer()
        layer.self_attention.proj = Adapter(layer.self_attention.proj)
        return layer

    layer, loaded, x = randomize(build()), build(), make_input()
    results = step(layer, x, "delayed")
    assert results["grad.self_attention.proj.change"].norm() > 0
    assert (layer.fp8_scale[[3, 5]] != 1).all()
    loaded.to(torch.bfloat16).float().reset_parameters()
    loaded.load_state_dict(layer.state_dict())
    layer.zero_grad()
    assert_identical(*(step(each, x, "delayed") for each in (loaded, layer)))


@pytest.mark.parametrize(("path", "cold"), [("self_attention", 0), ("layernorm_mlp", 6)])
def test_loading_a_part_resets_its_scales_alone(path, cold):
    layer = make_layer()
    step(layer, make_input(), "delayed")
    expected = layer.fp8_scale.clone()
    expected[cold : cold + 6] = 1
    layer.get_submodule(path).load_state_dict(make_layer().get_submodule(path).state_dict())
    assert_identical(layer.fp8_scale, expected)
    assert_identical(layer.fp8_amax_history[:, -1] == 0, expected == 1)


def make_quantized_layers(count):
    with te.quantized_model_init(recipe=RECIPES["current"]):
        layers = [make_layer() for _ in range(count)]
    for index, layer in enumerate(layers):
        for weight in layer.parameters():
            weight.detach().copy_(0.1 * draw(*weight.shape, device="cpu", seed=index))
    return layers


@pytest.mark.parametrize("path", ["self_attention", "layernorm_mlp"])
def test_a_quantized_part_saves_and_loads_alone(path):
    source, target = (each.get_submodule(path) for each in make_quantized_layers(2))
    assert source.state_dict().keys() == dict(source.named_parameters()).keys()
    target.load_state_dict(source.state_dict())
    assert error(target(make_input()), source(make_input())) < 1e-4
    missing = target.load_state_dict({}, strict=False).missing_keys
    assert missing == [*source.state_dict()]


def test_a_quantized_part_of_another_layer_is_saved_and_loaded():
    source, target, *donors = make_quantized_layers(4)
    source.layernorm_mlp, target.layernorm_mlp = (each.layernorm_mlp for each in donors)
    target.load_state_dict(source.state_dict())
    assert error(target(make_input()), source(make_input())) < 1e-4


def test_quantized_parts_load_inside_wrappers_that_rename_keys():
    source, target = make_quantized_layers(2)
    keys = source.state_dict().keys()
    for layer in (source, target):
        layer.self_attention = checkpoint_wrapper(layer.self_attention)
        layer.layernorm_mlp = checkpoint_wrapper(layer.layernorm_mlp)
    assert source.state_dict().keys() == keys
    target.load_state_dict(source.state_dict())
    assert_identical(target(make_input()), source(make_input()))


def test_a_replaced_part_gives_the_result():
    layer, x = randomize(make_layer()), make_input()
    merged, projection = copy.deepcopy(layer), layer.self_attention.proj
    layer.self_attention.proj = adapter = Adapter(projection)
    merged.self_attention.proj.weight.data += adapter.change
    assert error(layer(x), merged(x)) < 1e-5
    layer.self_attention.proj = merged.self_attention.proj
    assert error(layer(x), merged(x)) < 1e-5
    layer.self_attention.proj = projection
    assert count_plans(layer(x)) == 1


def test_settings_take_effect_both_ways():
    layer, x = randomize(make_layer(qk_norm_type="RMSNorm")), make_input()
    for module, name, value in (
        (layer.self_attention.q_norm, "eps", 1.0),
        (layer.self_attention.core_attention, "softmax_scale", 1.0),
        (layer, "attn_input_format", "bshd"),
    ):
        before = layer(x)
        setattr(module, name, value)
        fused = layer(x)
        with unfuse(layer):
            assert error(layer(x), fused) < 1e-5 < error(before, fused), name
    for name in ("hidden_dropout", "attention_dropout"):
        setattr(layer, name, 0.5)
        with unfuse(layer):
            assert not layer(x).equal(layer(x))
            assert layer.eval()(x).equal(layer(x))
        assert not layer.train()(x).equal(layer(x))
        setattr(layer, name, 0)


@pytest.mark.parametrize("weights", ["ordinary", "quantized", "frozen"])
def test_filling_one_module_at_a_time(weights):
    options = {
        "qk_norm_type": "LayerNorm",
        "zero_centered_gamma": True,
        "output_layer_init_method": nn.init.orthogonal_,
    }
    with (
        te.quantized_model_init(weights != "ordinary", RECIPES["current"]),
        torch.set_grad_enabled(weights != "frozen"),
    ):
        expected, layer = make_layer(**options), make_layer("meta", **options)
    torch.manual_seed(0)
    for module in layer.modules():
        if list(module.parameters(recurse=False)):
            module.to_empty(device="cpu", recurse=False)
            module.reset_parameters()
    assert_identical(layer.state_dict(), expected.state_dict())
    # A part draws its own weights again, and no others.
    layer.self_attention.proj.reset_parameters()
    pairs = zip(layer.state_dict().items(), expected.state_dict().values(), strict=True)
    changed = [key for (key, ours), theirs in pairs if not ours.equal(theirs)]
    assert changed
    assert all("proj" in key for key in changed)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_has_its_own_scales(duplicate):
    layer = make_layer()
    twin = duplicate(layer)
    assert count_plans(twin(make_input())) == 1
    unfuse(twin)
    step(twin, make_input(), "delayed")
    assert (twin.fp8_scale != 1).all()
    assert (layer.fp8_scale == 1).all()
    twin.layernorm_mlp.reset_parameters()
    assert (twin.fp8_scale == 1).tolist() == [False] * 6 + [True] * 6


def test_a_part_does_not_keep_its_layer_alive():
    layer = make_layer()
    part, reference = layer.layernorm_mlp, weakref.ref(layer)
    expected = part(make_input())
    del layer
    gc.collect()
    assert reference() is None
    assert_identical(part(make_input()), expected)


def test_checkpointing_and_compiling_the_parts():
    torch.compiler.reset()
    layer, x = make_layer(), make_input()
    layer.self_attention.proj = Adapter(layer.self_attention.proj)
    recomputed, compiled = copy.deepcopy(layer), copy.deepcopy(layer)
    compiled.compile(fullgraph=True, backend="aot_eager")
    angles = te.RotaryPositionEmbedding(16)(8)
    for _ in range(2):
        results = [
            step(model, x, "delayed", forward, rotary_pos_emb=angles)
            for model, forward in (
                (layer, None),
                (compiled, None),
                (recomputed, lambda x, **options: te.checkpoint(recomputed, x, **options)),
            )
        ]
        for each in results[1:]:
            assert_alike(each, results[0])


def test_mixed_precision_gives_one_type_both_ways():
    layer, x = randomize(make_layer()), make_input()
    with torch.autocast("cpu", torch.bfloat16), autocast("bf16"):
        fused = layer(x)
        unfuse(layer)
        assert_identical(layer(x), fused)


@pytest.mark.parametrize("path", ["self_attention.layernorm_qkv", "layernorm_mlp"])
def test_the_plan_follows_a_parts_new_epsilon(path):
    layer, x = te.TransformerLayer(16, 32, 2, device="cpu").eval(), torch.randn(4, 2, 16)
    before = layer(x)
    layer.get_submodule(path).eps = 5.0
    after = layer(x)
    assert not torch.equal(after, before)
    layer.layernorm_mlp.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(after, layer(x))
