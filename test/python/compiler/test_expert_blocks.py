"""Imported blocks with experts, against transformers."""

import numpy as np
import pytest

from expert_programs import EXPERTS, MIXTRAL, QWEN, WIDTH
from harness import Backend, assert_identical, normal

BATCH, SEQ = 2, 24
BOUNDS = ("--batch", BATCH, "--seq", SEQ)
CONFIGS = {
    "qwen3_moe": QWEN,
    "qwen3_moe-renormalized": QWEN
    | {"norm_topk_prob": True, "head_dim": 32, "use_sliding_window": True, "sliding_window": 5},
    "mixtral": MIXTRAL,
    "mixtral-window": MIXTRAL | {"sliding_window": 5},
}


def as_in_checkpoint(tensors, model_type):
    module = "block_sparse_moe." if model_type == "mixtral" else "mlp."
    return {name.replace("mlp.", module): tensor for name, tensor in tensors.items()}


def compare_with_transformers(backend, rng, monkeypatch, config, recipe):
    reference = pytest.importorskip("harness.reference")
    torch = reference.torch
    block = reference.ReferenceBlock(config)
    widths = {"x": WIDTH, "grad.y": WIDTH, "grad.router_logits": EXPERTS}
    inputs = {key: normal(rng, (BATCH, SEQ, width)) for key, width in widths.items()}
    parameters = as_in_checkpoint(block.get_parameters(), config["model_type"])
    actual = backend.run(config, inputs | parameters, *BOUNDS, *reference.recipe_flags(recipe))

    # Rounding decides between experts that nearly tie, so the reference takes our choice there.
    def choose_as_we_did(scores, count, dim):
        logits = actual["router_logits"].astype(np.float32).reshape(-1, EXPERTS)
        experts = torch.from_numpy(np.argsort(-logits, kind="stable")[:, :count])
        ours = scores.gather(dim, experts)
        best = scores.topk(count).values
        assert (
            torch.allclose(ours, best, rtol=0.05)
            if recipe == "bf16"
            else ours.sum() > 0.9 * best.sum()
        )
        return ours, experts

    monkeypatch.setattr(torch, "topk", choose_as_we_did)
    expected = as_in_checkpoint(block.step(*inputs.values()), config["model_type"])
    assert actual.keys() - {"scale", "amax_history"} == expected.keys()
    assert not reference.find_disagreements(actual, expected, recipe)


@pytest.mark.parametrize("name", CONFIGS)
def test_families(cpu, rng, monkeypatch, name):
    compare_with_transformers(cpu, rng, monkeypatch, CONFIGS[name], "bf16")


@pytest.mark.parametrize("recipe", ["delayed", "current", "block", "mxfp8", "nvfp4"])
def test_recipes(device, tmp_path, rng, monkeypatch, recipe):
    # The gradient of a head's norm needs so many elements for its slope to outlast FP4's noise.
    config = CONFIGS["qwen3_moe"] | {"head_dim": 128}
    compare_with_transformers(Backend(device, tmp_path), rng, monkeypatch, config, recipe)


def test_kernels(kernel_backend, rng, monkeypatch):
    config = CONFIGS["qwen3_moe-renormalized"]
    compare_with_transformers(kernel_backend, rng, monkeypatch, config, "bf16")


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_checkpoint_as_transformers_writes_it(cpu, tmp_path, name):
    block = pytest.importorskip("harness.reference").ReferenceBlock(CONFIGS[name])
    block.model.save_pretrained(tmp_path)
    flags = (*BOUNDS, "--fill-missing")
    expected = cpu.run(CONFIGS[name], as_in_checkpoint(block.get_parameters(), name), *flags)
    weights = ("--weights", tmp_path / "model.safetensors", "--layer", 0)
    assert_identical(cpu.run(tmp_path / "config.json", None, *flags, *weights)["y"], expected["y"])


@pytest.mark.parametrize("flags", [("--inference",), ("--save", "minimal"), ("--reuse-weights",)])
def test_options_change_no_result(cpu, flags):
    expected, actual = cpu.run(QWEN, None, *BOUNDS), cpu.run(QWEN, None, *BOUNDS, *flags)
    names = ["y", "router_logits"] if "--inference" in flags else expected
    for name in names:
        assert_identical(actual[name], expected[name])


def test_no_tokens(cpu):
    actual = cpu.run(QWEN, None, *BOUNDS, "--size", "seq=0")
    assert actual["y"].shape == (BATCH, 0, WIDTH)
    assert actual["grad.mlp.experts.gate_up_proj"].shape == (EXPERTS, 80, WIDTH)
    assert not any(tensor.any() for tensor in actual.values())
