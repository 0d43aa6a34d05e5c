"""Modules go whole through the libraries that save and load them."""

import contextlib
import copy
import io

import accelerate
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.utils.checkpoint import checkpoint

import te_mlir.pytorch as te
from torch_support import RECIPES, assert_identical, autocast, draw, error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
# Ordinary; quantized and never updated in place; quantized with masters; quantized and frozen.
WEIGHTS = ["ordinary", "codes", "masters", "frozen"]


@contextlib.contextmanager
def building(weights):
    with (
        torch.set_grad_enabled(weights != "frozen"),
        te.quantized_model_init(weights != "ordinary", RECIPES["delayed"]),
    ):
        yield


class Settings(transformers.PretrainedConfig):
    weights = "ordinary"


class Model(transformers.PreTrainedModel):
    config_class = Settings

    def __init__(self, config):
        super().__init__(config)
        with building(config.weights):
            options = {"device": torch.get_default_device()}
            self.layer = te.TransformerLayer(
                16, 16, 2, hidden_dropout=0, attention_dropout=0, **options
            )
            self.experts = te.GroupedLinear(3, 16, 16, **options)
            self.head = te.Linear(16, 16, **options)
        self.post_init()

    def forward(self, x):
        return self.head(self.experts(self.layer(x), [3, 1, 4]))


def create(weights, device="cpu"):
    with torch.device(device):
        return Model(Settings(weights=weights))


def call(model, device="cpu", gain=1):
    with autocast("delayed"):
        return model(gain * draw(4, 2, 16, device=device, dtype=torch.float32))


def train(model, weights, gains, device="cpu"):
    """The outputs. The largest input comes first, so that the history decides the scales."""
    outputs, optimizer = [], torch.optim.SGD(model.parameters(), lr=1e-3)
    for gain in gains:
        outputs.append(call(model, device, gain))
        outputs[-1].square().sum().backward()
        if weights != "codes":
            optimizer.step()
        optimizer.zero_grad()
    return outputs


def create_trained(weights, device="cpu"):
    model = create(weights, device)
    train(model, weights, [5, 1], device)
    return model


def get_state(model):
    return {key: each.detach().clone() for key, each in model.state_dict().items()}


def through_pretrained(model, new, folder, **options):
    model.save_pretrained(folder, **options)
    loaded, report = Model.from_pretrained(
        folder, device_map=model.device, output_loading_info=True
    )
    assert not any(report.values())
    return loaded


def through_accelerate_state(model, new, folder):
    for each, action in ((model, "save_state"), (new, "load_state")):
        accelerator = accelerate.Accelerator(device_placement=False)
        accelerator.prepare(each)
        getattr(accelerator, action)(folder)
    return new


def through_accelerate_shards(model, new, folder):
    accelerate.Accelerator().save_model(model, folder, max_shard_size=60_000)
    accelerate.load_checkpoint_in_model(new, folder)
    return new


def through_accelerate_dispatch(model, new, folder):
    accelerate.Accelerator().save_model(model, folder)
    with accelerate.init_empty_weights():
        new = Model(model.config)
    where = model.device.index if model.device.type == "cuda" else "cpu"
    return accelerate.load_checkpoint_and_dispatch(new, folder, {"": where}, force_hooks=True)


def through_safetensors_model(model, new, folder):
    safetensors.torch.save_model(model, folder / "model.safetensors")
    safetensors.torch.load_model(new, folder / "model.safetensors")
    return new


def through_safetensors_file(model, new, folder):
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    new, file = create(model.config.weights, "meta"), folder / "model.safetensors"
    new.load_state_dict(safetensors.torch.load_file(file, str(model.device)), assign=True)
    return new


def through_torch_save(model, new, folder):
    torch.save(model.state_dict(), file := io.BytesIO())
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return new


def through_single_keys(model, new, folder):
    for key, tensor in sorted(model.state_dict().items()):
        assert not new.load_state_dict({key: tensor}, strict=False).unexpected_keys
    return new


def through_dcp(model, new, folder, save=dcp.save):
    save(get_model_state_dict(model), checkpoint_id=folder)
    own = get_model_state_dict(new)
    dcp.load(own, checkpoint_id=folder)
    set_model_state_dict(new, own)
    return new


def through_async_dcp_into_a_trained_model(model, new, folder):
    new = create_trained(model.config.weights, model.device)
    return through_dcp(model, new, folder, lambda *a, **k: dcp.async_save(*a, **k).result())


ROUTES = [each for name, each in globals().items() if name.startswith("through_")]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_training_resumes_bit_for_bit(device, weights, route, tmp_path):
    model = create_trained(weights, device)
    loaded = route(model, create(weights, device), tmp_path)
    assert ("head.quantized_linear_master" in model.state_dict()) == (weights == "masters")
    assert_identical(get_state(loaded), get_state(model))
    assert [*dict(loaded.named_parameters())] == [*dict(model.named_parameters())]
    assert_identical(*(train(each, weights, [2, 1], device) for each in (loaded, model)))
    assert_identical(get_state(loaded), get_state(model))


@pytest.mark.parametrize("weights", ["ordinary", "masters", "frozen"])
@pytest.mark.parametrize("is_custom", [False, True])
@pytest.mark.parametrize("has_state", [False, True])
def test_from_pretrained_leaves_nothing_undefined(
    weights, is_custom, has_state, tmp_path, monkeypatch
):
    """Its own classes, unlike a user's, get uninitialized memory for all that a file lacks."""
    monkeypatch.setattr(Model, "is_custom_code", classmethod(lambda cls: is_custom))
    source = create_trained(weights if has_state else "ordinary")
    saved = get_state(source) if has_state else dict(source.named_parameters())
    source.save_pretrained(tmp_path, state_dict={k: v.clone() for k, v in saved.items()})
    expected = create(weights)
    expected.load_state_dict(saved)
    # This fills new tensors with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        loaded = Model.from_pretrained(tmp_path, weights=weights)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(get_state(loaded), get_state(expected))


def test_transformers_does_not_initialize_modules_by_their_names():
    class Norms(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.linear = te.LayerNormLinear(32, 32, device="cpu")
            self.norm = te.RMSNorm(32, zero_centered_gamma=True, device="cpu")
            self.post_init()

    model = Norms(Settings())
    assert model.linear.weight.std().item() == pytest.approx(0.023, abs=0.004)
    assert not model.norm.weight.any()


def test_a_writer_that_would_damage_its_file_is_refused(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path))
    with pytest.raises(dcp.CheckpointException, match="cannot save the masters"):
        dcp.save(create_trained("masters").state_dict(), storage_writer=writer)


def test_saving_and_loading_in_inference_mode():
    model, loaded = create_trained("masters"), create("masters")
    with torch.inference_mode():
        loaded.load_state_dict(model.state_dict())
    assert_identical(*(train(each, "masters", [2, 1]) for each in (loaded, model)))


def test_from_pretrained_in_another_type_keeps_the_state_exact(tmp_path):
    model = create_trained("masters")
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.head.weight.dtype == torch.bfloat16
    assert_identical(get_state(loaded), get_state(model.bfloat16()))


@pytest.mark.parametrize("weights", WEIGHTS)
def test_functional_call_of_a_whole_state_dict(device, weights):
    model, other = create_trained(weights, device), create(weights, device)
    train(other, weights, [100], device)
    given, before = get_state(model), get_state(other)
    with torch.no_grad():
        y = call(lambda x: torch.func.functional_call(other, given, x), device)
        assert_identical(y, call(model, device))
    assert_identical(get_state(other), before)
    assert_identical(given, get_state(model))


@pytest.mark.parametrize("weights", ["ordinary", "codes", "frozen"])
def test_gradients_through_functional_call(weights):
    with building(weights):
        model, other = (te.Linear(16, 16, device="cpu") for _ in range(2))
    x = draw(8, 16, device="cpu", dtype=torch.float32).requires_grad_()
    with autocast("delayed"):
        outputs = torch.func.functional_call(other, get_state(model), x), model(x)
    assert_identical(*(torch.autograd.grad(y, x, x.detach()) for y in outputs))


def test_loading_scales_leaves_those_of_a_checkpoint_in_flight():
    model, x = create_trained("ordinary").head, draw(8, 16, device="cpu").float() / 100
    twin = copy.deepcopy(model)
    with autocast("delayed"):
        y, expected = checkpoint(model, x, use_reentrant=False), twin(x)
        for each in (model, twin):
            each.fp8_scale = each.fp8_scale * torch.tensor([64, 1, 1, 1, 1])
    (y + expected).sum().backward()
    assert_identical(model.weight.grad, twin.weight.grad)


def test_the_experts_of_a_state_dict_are_the_live_weights(device):
    model = te.GroupedLinear(3, 16, 16, device=device)
    model.state_dict()["weight1"].fill_(2)
    assert model.weight1.eq(2).all()
    assert not model.weight0.eq(2).any()
    model.load_state_dict(get_state(model), assign=True)
    assert model.weight1.data_ptr() == model.weight0.data_ptr() + model.weight0.nbytes


def test_what_lists_buffers_does_not_reach_the_state():
    model = create_trained("masters")
    before = {key: each for key, each in get_state(model).items() if "fp8" in key or "quant" in key}
    assert not [*model.buffers()]
    after = get_state(model.half())
    assert_identical({key: after[key] for key in before}, before)


def test_new_weights_reset_the_scales_after_an_earlier_checkpoint():
    model, ordinary = create_trained("ordinary").head, nn.Linear(16, 16)
    model.load_state_dict(get_state(model))
    model.load_state_dict(ordinary.state_dict())
    assert model.fp8_scale.eq(1).all()
    assert not model.fp8_amax_history.any()


@pytest.mark.filterwarnings("ignore:.*ordinary weights")
@pytest.mark.parametrize("weights", ["codes", "masters"])
def test_tied_quantized_weights(weights, tmp_path):
    def build():
        with building(weights):
            model = nn.Sequential(*(te.Linear(16, 16, device="cpu") for _ in range(2)))
        model[1].weight = model[0].weight
        return model

    model = build()
    train(model, weights, [1])
    loaded = through_safetensors_model(model, build(), tmp_path)
    assert loaded[1].weight is loaded[0].weight
    assert_identical(get_state(loaded), get_state(model))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("fp8_scale", None, "Missing.*fp8_scale"),
        ("fp8_scale", lambda x: x.tolist(), "not a tensor"),
        ("fp8_history_length", lambda x: x + 5000, "must be from 0 to 1024"),
        ("quantized_linear_backward_data", None, "Missing.*backward_data"),
        ("quantized_linear_forward_data", lambda x: x[1:], "another shape or recipe"),
        ("quantized_linear_master", lambda x: x[1:], r"is \[255\], not \[256\]"),
    ],
)
def test_a_damaged_checkpoint_is_refused(key, change, message):
    model = create_trained("masters").head
    saved = get_state(model)
    entry = saved.pop(key)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(saved | ({key: change(entry)} if change else {}))


MODULES = {
    "Linear": lambda **options: te.Linear(16, 16, parameters_split="ab", **options),
    "LayerNormLinear": lambda **options: te.LayerNormLinear(16, 16, **options),
    "LayerNormMLP": lambda **options: te.LayerNormMLP(16, 16, **options),
    "GroupedLinear": lambda **options: te.GroupedLinear(3, 16, 16, **options),
    "one stack": lambda **options: te.GroupedLinear(
        3, 16, 16, single_grouped_weight=True, **options
    ),
    "LayerNorm": lambda **options: te.LayerNorm(16, **options),
    "RMSNorm": lambda **options: te.RMSNorm(16, zero_centered_gamma=True, **options),
}


@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.parametrize("weights", ["ordinary", "codes", "frozen"])
@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_initializing_as_fsdp_does(kind, weights, start):
    with building(weights):
        module = MODULES[kind](device=start)
        torch.manual_seed(0)
        expected = MODULES[kind](device="cpu")
    module.to_empty(device="cpu", recurse=False)
    for tensor in module.state_dict().values():
        tensor.fill_(77)
    torch.manual_seed(0)
    module.reset_parameters()
    assert_identical(get_state(module), get_state(expected))


def test_an_optimizer_that_was_made_before_the_weights_were_quantized_moves_them():
    with building("masters"):
        model = te.Linear(16, 16, device="meta").to_empty(device="cpu")
    optimizer, twin = torch.optim.SGD(model.parameters(), lr=1), copy.deepcopy(model)
    model.reset_parameters()
    twin.load_state_dict(model.state_dict())
    model.weight.grad = torch.ones(16, 16)
    optimizer.step()
    assert error(model.weight, twin.weight - 1) < 1e-6


@pytest.mark.parametrize("weights", ["ordinary", "frozen"])
def test_cpu_offload(weights):
    model = create(weights)
    with torch.no_grad():
        expected = call(model)
        assert_identical(call(accelerate.cpu_offload(model, "cpu")), expected)


def test_cpu_offload_of_trainable_quantized_weights_names_the_cause():
    with pytest.raises(NotImplementedError, match=r"quantized_model_init .* cpu_offload"):
        accelerate.cpu_offload(create("codes"), "cpu")
