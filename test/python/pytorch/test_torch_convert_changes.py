"""convert keeps the function of a model that differs from what its classes say."""

import copy
import functools
import inspect
import pickle
import types
import warnings

import pytest
import torch
import transformers
from torch import nn

import te_mlir.pytorch as te
from test_torch_convert import build_pair, left_padded
from torch_support import autocast, error

INPUTS = left_padded("cpu")


def run(model, name="bf16"):
    with autocast(name):
        return model(**INPUTS, use_cache=False).logits[INPUTS["attention_mask"]]


def get_layer(model):
    return model.transformer.h[0] if hasattr(model, "transformer") else model.model.layers[0]


def scale_result(forward):
    """It passes for `forward` by its name and module."""

    @functools.wraps(forward)
    def patched(*args, **kwargs):
        y = forward(*args, **kwargs)
        return (4 * y[0], *y[1:]) if isinstance(y, tuple) else 4 * y

    return patched


def patch_class(part, monkeypatch):
    monkeypatch.setattr(type(part), "forward", scale_result(type(part).forward))


def patch_instance(part, monkeypatch):
    part.__dict__["forward"] = types.MethodType(scale_result(type(part).forward), part)


def subclass(part, monkeypatch):
    """Under the name of its base."""
    kind = type(part)
    part.__class__ = type(kind.__name__, (kind,), {"forward": scale_result(kind.forward)})


@pytest.mark.parametrize("patch", [patch_class, patch_instance, subclass])
@pytest.mark.parametrize(
    "path", ["", "input_layernorm", "self_attn", "self_attn.k_proj", "mlp", "mlp.act_fn"]
)
def test_patches_before_and_after(monkeypatch, patch, path):
    after, original = build_pair("llama", "cpu")
    before, unpatched = copy.deepcopy(original), run(original)
    for model in [original] if patch is patch_class else [original, before, after]:
        patch(get_layer(model).get_submodule(path), monkeypatch)
    assert error(run(original), unpatched) > 0.01
    for model in (te.convert(before), after):
        assert error(run(model), run(original)) < 1e-5


def give_bias(layer):
    layer.self_attn.o_proj.bias = nn.Parameter(torch.ones(64))


def drop_heads(layer):
    attention = layer.self_attn
    for linear, rows in ((attention.q_proj, 32), (attention.k_proj, 16), (attention.v_proj, 16)):
        linear.weight.data, linear.out_features = linear.weight.data[:rows], rows
    attention.o_proj.weight.data = attention.o_proj.weight.data[:, :32]


def parametrize(layer):
    nn.utils.parametrize.register_parametrization(layer.mlp.up_proj, "weight", nn.ReLU())


CHANGES = {
    "unused norms": lambda layer: layer.self_attn.add_module("q_norm", nn.LayerNorm(16)),
    "unused dropout": lambda layer: layer.mlp.add_module("dropout", nn.Tanh()),
    "epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "bias": give_bias,
    "fewer heads": drop_heads,
    "parametrized": parametrize,
    "float64": lambda layer: None,
}


@pytest.mark.filterwarnings("ignore:convert reaches")
@pytest.mark.parametrize("change", CHANGES)
def test_changes_before_and_after(change):
    dtype = torch.float64 if change == "float64" else torch.float32
    after, original = build_pair("llama", "cpu", dtype)
    before = copy.deepcopy(original)
    for model in (before, after, original):
        CHANGES[change](get_layer(model))
    for model in (te.convert(before), after):
        assert error(run(model), run(original)) < 1e-5


def test_an_activation_with_another_formula():
    _, original = build_pair("llama", "cpu")
    get_layer(original).mlp.act_fn = transformers.activations.GELUActivation()
    get_layer(original).mlp.act_fn.act = torch.tanh
    assert error(run(te.convert(copy.deepcopy(original))), run(original)) < 1e-5


@pytest.mark.parametrize("function", [torch.tanh, nn.Tanh()], ids=["function", "module"])
@pytest.mark.parametrize("name", ["gelu", "gelu_python", "gelu_pytorch_tanh", "mish"])
def test_an_activation_that_is_given_another_formula_later(name, function):
    _, original = build_pair("llama", "cpu")
    get_layer(original).mlp.act_fn = transformers.activations.ACT2FN[name]
    with warnings.catch_warnings(action="error", category=UserWarning):
        converted = pickle.loads(pickle.dumps(te.convert(copy.deepcopy(original))))
        run(converted)
    for model in converted, original:
        get_layer(model).mlp.act_fn.act = function
    assert error(run(converted), run(original)) < 1e-5


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh"])
def test_torch_compile_notices_another_formula(name):
    """Dynamo itself misses this change to "gelu_python", even in an unconverted model."""
    torch.compiler.reset()
    mlp, x = get_layer(build_pair("llama", "cpu")[1]).mlp, torch.randn(4, 64)
    mlp.act_fn = transformers.activations.ACT2FN[name]
    te.convert(mlp)
    assert error(torch.compile(mlp, fullgraph=True, backend="eager")(x), mlp(x)) < 1e-5
    mlp.act_fn.act = torch.tanh
    with warnings.catch_warnings(action="ignore"):
        expected = mlp.down_proj(mlp.gate_proj(x).tanh() * mlp.up_proj(x))
        assert error(torch.compile(mlp, backend="eager")(x), expected) < 1e-5


def test_dropout_rates_that_come_to_differ():
    models = build_pair("gpt2", "cpu")
    for model in models:
        get_layer(model).attn.resid_dropout.train().p = 1.0
    assert error(*map(run, models)) < 1e-5


def test_a_hook_on_all_modules():
    models = build_pair("llama", "cpu")
    norm = type(get_layer(models[0]).input_layernorm)
    with nn.modules.module.register_module_forward_hook(
        lambda module, _, y: 2 * y if isinstance(module, norm) else None
    ):
        assert error(*map(run, models)) < 1e-5


@pytest.mark.parametrize("path", ["input_layernorm", "mlp.up_proj"])
def test_accelerate_hooks_run_and_leave_no_trace(path):
    from accelerate import hooks

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    models = build_pair("llama", "cpu")
    for model in models:
        hooks.add_hook_to_module(get_layer(model).get_submodule(path), Doubling())
    assert error(*map(run, models)) < 1e-5
    for model in models:
        hooks.remove_hook_from_module(model, recurse=True)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert error(*map(run, models)) < 1e-5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_converted_and_has_its_own_weights(duplicate):
    converted, original = build_pair("gpt2", "cpu")
    run(converted, "delayed")
    twin = duplicate(converted)
    for parameter in converted.parameters():
        nn.init.zeros_(parameter)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert error(run(twin), run(original)) < 1e-5
        assert error(run(twin, "current"), run(original)) > 1e-3


@pytest.mark.parametrize("path", ["", "transformer.h.0.mlp"])
def test_loaded_weights_are_not_clipped_by_the_scales_of_the_old_ones(path):
    trained, fresh = (build_pair("gpt2", "cpu")[0] for _ in range(2))
    run(trained, "delayed").sum().backward()
    twin = copy.deepcopy(trained)
    with torch.no_grad():
        get_layer(fresh).mlp.c_fc.weight *= 16
        expected = run(fresh, "delayed")
        twin.get_submodule(path).load_state_dict(fresh.get_submodule(path).state_dict())
        assert error(run(twin, "delayed"), expected) < 0.2
        # Without weights, as when an adapter is loaded, the scales stay.
        get_layer(trained).mlp.c_fc.weight *= 16
        trained.load_state_dict({}, strict=False)
        assert error(run(trained, "delayed"), expected) > 0.4


def test_converting_again_does_not_warn():
    converted, original = build_pair("gpt2", "cpu")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert error(run(te.convert(converted)), run(original)) < 1e-5


def test_a_replica_reads_its_own_weights():
    linear, x = te.convert(nn.Linear(8, 8)), torch.randn(2, 8)
    replica = linear._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(8), torch.zeros(8)
    assert replica(x).equal(x)
    with autocast("current"):
        assert 1e-3 < error(replica(x), x) < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_is_still_checkpointed(reentrant):
    """Recent versions of transformers do that inside the `forward` of the class."""
    kept, gradients = [], []
    for model in build_pair("llama", "cpu"):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x.dtype) or x, lambda x: x
        ):
            logits = run(model)
        logits.square().mean().backward()
        # A plan saves one tensor of bytes, and the last norm and the head are not checkpointed.
        kept.append(saved.count(torch.uint8))
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert kept == [2, 0]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.gpu
def test_data_parallel():
    models, gradients = build_pair("llama", "cuda"), []
    for model in models:
        parallel = nn.DataParallel(model, device_ids=[0, 0])
        parallel(**left_padded("cuda"), use_cache=False).logits[:, 3:].sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_layer_takes_and_returns_what_its_class_does(family):
    """Both differ between the versions of transformers, so every argument goes by position."""
    results = []
    for model in build_pair(family, "cpu"):
        layer, calls = get_layer(model), []
        with layer.register_forward_pre_hook(
            lambda _, *call, calls=calls: calls.append(call), with_kwargs=True
        ):
            run(model)
        ((args, kwargs),) = calls
        bound = inspect.signature(type(layer).forward).bind(layer, *args, **kwargs)
        bound.apply_defaults()
        named = {key: value for key, value in bound.arguments.items() if key != "self"}
        named |= named.pop("kwargs", {})
        results.append([layer(*bound.args[1:], **bound.kwargs), layer(**named)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
