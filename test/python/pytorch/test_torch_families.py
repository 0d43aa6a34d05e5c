"""Models of many families through convert, and the manual's table of what becomes of them."""

import copy
import re
from pathlib import Path

import pytest
import torch

import te_mlir.pytorch as te
from model_families import FAMILIES, build_model, differentiate, make_batch
from torch_support import RECIPES, error, few_on_gpu

MANUAL = Path(__file__).parents[3] / "docs" / "pytorch-models.md"
ON_GPU = ["qwen3_moe", "gemma2", "olmo2", "cohere"]


def join(results):
    return torch.cat([each.flatten() for name, each in results.items() if name != "logits"])


def describe(family, explanation):
    """A row of the table."""
    in_layers = [each for each in explanation.findings if re.search(r"\.\d+$", each.module)]
    plans = {}
    for each in in_layers:
        plans.setdefault(each.module, set()).update({each.plan} - {None})
    left = ", ".join(sorted({each.op for each in in_layers if each.plan is None})) or "nothing"
    return f"| `{family}` | {max(map(len, plans.values()))} | {left} |"


@few_on_gpu("family", list(FAMILIES), ["llama", "gpt_oss"])
def test_results_and_gradients_without_a_recipe(device, family):
    original, batch = build_model(family, device), make_batch(family, device)
    ours = differentiate(te.convert(copy.deepcopy(original)), batch)
    torch.testing.assert_close(ours, differentiate(original, batch), rtol=1e-3, atol=3e-5)


@few_on_gpu("family", list(FAMILIES), ON_GPU)
def test_a_recipe_reaches_every_layer(device, family):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    original, batch = build_model(family, device, dtype), make_batch(family, device)
    converted = te.convert(copy.deepcopy(original), recipe=RECIPES["delayed"])
    ours, exact = (differentiate(model, batch) for model in (converted, original))
    # PyTorch's kernels for a GPU do not agree on what padding gives.
    rows = batch.get("attention_mask", ...) if device == "cuda" else ...
    assert 0.01 < error(ours["logits"][rows], exact["logits"][rows]) < 0.25
    assert 0.01 < (join(ours) - join(exact)).norm() / join(exact).norm() < 0.5

    explanation = te.explain(converted)
    plain = {each.reason for each in explanation.findings if each.weight and not each.is_quantized}
    assert plain <= {"it is the output layer", "it is a router"}
    left = [each for each in explanation.left if each.reason != "it is the output layer"]
    assert not {"dense", "experts", "attention", "norm", "matmul"} & {each.op for each in left}
    assert device != "cpu" or describe(family, explanation) in MANUAL.read_text()


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss", "bert", "t5", "nanogpt"])
def test_mixed_precision(family):
    original, batch = build_model(family), make_batch(family)
    exact = differentiate(original, batch)
    with torch.autocast("cpu", torch.bfloat16):
        ours = differentiate(te.convert(copy.deepcopy(original)), batch)
        theirs = differentiate(original, batch)
    assert ours["logits"].dtype == theirs["logits"].dtype
    assert (join(ours) - join(exact)).norm() < 1.5 * (join(theirs) - join(exact)).norm()


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_moe", "t5"])
def test_cached_generation(family):
    original, batch = build_model(family), make_batch(family)
    del batch["labels"]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    models = te.convert(copy.deepcopy(original)), original
    ours, expected = (model.generate(**batch, **options).logits for model in models)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("masking", ["causal", "right", "left", "documents"])
def test_masks(implementation, masking):
    original = build_model("mistral", attn_implementation=implementation)
    batch = make_batch("mistral", padding=0 if masking in ("causal", "documents") else 3)
    if masking == "right":
        batch = {name: tensor.flip(1) for name, tensor in batch.items()}
    if masking == "documents":
        batch["position_ids"] = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2]] * 2)
    models = te.convert(copy.deepcopy(original)), original
    ours, expected = (differentiate(model, batch, use_cache=False) for model in models)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=3e-5)
