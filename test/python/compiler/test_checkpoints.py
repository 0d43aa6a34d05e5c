"""Imported blocks against the same blocks in transformers."""

import copy
import functools
import json

import numpy as np
import pytest

from harness import Backend, assert_identical, normal
from harness.checkpoints import LAYER, MODEL_NAMES, find_checkpoint, read_layer

RECIPES = ("bf16", "delayed", "current", "block", "mxfp8", "nvfp4")
BATCH, SEQ = 2, 48
BOUNDS = ("--batch", BATCH, "--seq", SEQ)

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 176,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
SMALL_GPT2 = {"model_type": "gpt2", "n_embd": 128, "n_head": 2, "n_layer": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "mistral": SMALL | {"model_type": "mistral", "sliding_window": 7, "rope_theta": 100.0},
    "qwen2": SMALL | {"model_type": "qwen2"},
    "qwen3": SMALL | {"model_type": "qwen3", "head_dim": 64},
    "llama3": SMALL | {"model_type": "llama", "rope_scaling": LLAMA3_ROPE},
}
SETTINGS = {
    "llama-biases": SMALL | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-linear-rope": SMALL
    | {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": 16},
    "qwen2-yarn": CONFIGS["qwen2"] | {"rope_scaling": YARN},
    "llama-yarn-tuned": SMALL
    | {
        "model_type": "llama",
        "rope_theta": 100.0,
        "rope_scaling": YARN
        | {"beta_fast": 6, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "llama-yarn-implied-factor": SMALL
    | {
        "model_type": "llama",
        "max_position_embeddings": 256,
        "rope_scaling": YARN | {"factor": None, "attention_factor": 0.8},
    },
    "llama-erf-geglu": SMALL | {"model_type": "llama", "hidden_act": "gelu", "rms_norm_eps": 0.5},
    "qwen2-second-block-slides": CONFIGS["qwen2"]
    | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen2-window-unused": CONFIGS["qwen2"] | {"sliding_window": 5, "max_window_layers": 0},
    "qwen3-biases": CONFIGS["qwen3"] | {"attention_bias": True},
    "gpt2-scaled-by-layer": SMALL_GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 200},
    "gpt2-unscaled": SMALL_GPT2
    | {"scale_attn_weights": False, "n_head": 16, "activation_function": "quick_gelu"},
}


@pytest.fixture(scope="module")
def reference():
    return pytest.importorskip("harness.reference")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path):
    return Backend(request.param, tmp_path)


def draw_inputs(width):
    rng = np.random.default_rng(0)
    return {name: normal(rng, (BATCH, SEQ, width)) for name in ("x", "grad.y")}


def run_random_block(reference, device, config, recipe, imported=None):
    """Our results, and those of transformers."""
    block = reference.ReferenceBlock(config, layer=1)
    inputs = draw_inputs(block.model.config.hidden_size)
    flags = (*BOUNDS, "--layer", 1, "--dropout", 0, *reference.recipe_flags(recipe))
    actual = device.run(imported or config, inputs | block.get_parameters(), *flags)
    return actual, block.step(*inputs.values())


def check_random_block(reference, device, config, recipe, imported=None):
    results = run_random_block(reference, device, config, recipe, imported)
    assert not reference.find_disagreements(*results, recipe)


@functools.cache
def real_layer(reference, name):
    """The checkpoint's folder, inputs for its layer, and what transformers makes of them."""
    folder = find_checkpoint(name)
    block = reference.ReferenceBlock(json.loads((folder / "config.json").read_text()), LAYER)
    block.set_parameters(
        {key.partition(f".{LAYER}.")[2]: tensor for key, tensor in read_layer(folder).items()}
    )
    inputs = draw_inputs(block.model.config.hidden_size)
    flags = (*BOUNDS, "--dropout", 0, "--weights", folder / "model.safetensors", "--layer", LAYER)
    return folder / "config.json", inputs, flags, block.step(*inputs.values())


def get_own_slopes(name, recipe):
    """Some of GPT-2's gradients hang on a few outliers, which round one way as a whole."""
    if "gpt2" not in name or recipe == "bf16":
        return {}
    parameters = "ln_1.bias attn.c_attn.bias attn.c_proj.bias ln_2.weight ln_2.bias"
    slopes = (0.66, 0.88) if recipe == "nvfp4" else (0.93, 1.18)
    return {f"grad.{parameter}": slopes for parameter in parameters.split()}


def run_real_layer(reference, device, name, recipe):
    config, inputs, flags, expected = real_layer(reference, name)
    # From one draw of stochastic rounding, GPT-2's worst gradient is off by 0.5 to 0.8. The
    # rounding has no bias, so the mean of a few draws shows what the format itself loses.
    seeds = (
        [{"rounding_seed": np.array([seed, 0])} for seed in range(4)] if recipe == "nvfp4" else [{}]
    )
    draws = [
        device.run(config, inputs | seed, *flags, *reference.recipe_flags(recipe)) for seed in seeds
    ]
    actual = {key: np.mean([draw[key] for draw in draws], 0, np.float32) for key in expected}
    return actual, expected


@pytest.mark.download
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_real_layer(reference, device, name, recipe):
    results = run_real_layer(reference, device, name, recipe)
    assert not reference.find_disagreements(*results, recipe, get_own_slopes(name, recipe))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_random_layer(reference, device, name, recipe):
    check_random_block(reference, device, CONFIGS[name], recipe)


@pytest.mark.parametrize("name", SETTINGS)
def test_setting(reference, cpu, name):
    check_random_block(reference, cpu, SETTINGS[name], "bf16")


@pytest.mark.parametrize("name", ["llama3", "qwen2-second-block-slides", "gpt2-scaled-by-layer"])
def test_config_as_transformers_writes_it(reference, cpu, tmp_path, name):
    config = (CONFIGS | SETTINGS)[name]
    reference.transformers.AutoConfig.for_model(**copy.deepcopy(config)).save_pretrained(tmp_path)
    check_random_block(reference, cpu, config, "bf16", imported=tmp_path / "config.json")


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("config", [CONFIGS["qwen3"], SMALL_GPT2], ids=["qwen3", "gpt2"])
def test_inference_equals_training_forward(device, config, recipe):
    """Under delayed scaling both take the state that two steps of training left."""
    flags = (*BOUNDS, "--dropout", 0, "--recipe", recipe, "--fill-missing")
    x = {"x": draw_inputs(128)["x"]}
    trained = device.run(config, x, *flags, "--steps", 2)
    state = {name: trained[name] for name in ("scale", "amax_history") if name in trained}
    training = device.run(config, x | state, *flags, "--entries", "forward")
    inference = device.run(config, x | state, *flags, "--inference")
    assert not any(name.startswith("grad.") for name in inference)
    assert_identical(inference["y"], training["y"])
