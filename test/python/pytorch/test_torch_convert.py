"""te_mlir.pytorch.convert on small Hugging Face models, against the same models unconverted."""

import copy

import pytest
import torch
import transformers

import te_mlir.pytorch as te
from torch_support import assert_identical, autocast, error, few_on_gpu

SIZES = {"vocab_size": 96, "num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
LLAMA = {"num_key_value_heads": 2, "intermediate_size": 96}
CONFIGS = {
    "llama": LLAMA | {"mlp_bias": True},
    "mistral": LLAMA | {"sliding_window": 4},
    "qwen2": LLAMA | {"hidden_act": "mish"},
    "qwen3": LLAMA | {"head_dim": 32},
    "gpt2": {},
}


def build_pair(family, device, dtype=torch.float32, **options):
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(
        family, **SIZES, **CONFIGS[family], **tokens, initializer_range=0.1
    )
    original = transformers.AutoModelForCausalLM.from_config(config).to(device, dtype).eval()
    return te.convert(copy.deepcopy(original), **options), original


def left_padded(device):
    ids = torch.randint(1, 96, (2, 9), generator=torch.Generator().manual_seed(1))
    ids[1, :3] = 0
    return {"input_ids": ids.to(device), "attention_mask": (ids != 0).to(device)}


def get_gradients(model, inputs, name="bf16"):
    model.zero_grad()
    labels = inputs["input_ids"].masked_fill(~inputs["attention_mask"].roll(1), -100)
    with autocast(name):
        loss = model(**inputs, labels=labels, use_cache=False).loss
    loss.backward()
    return {key: parameter.grad.clone() for key, parameter in model.named_parameters()}


@few_on_gpu("family", list(CONFIGS), ["llama"])
def test_padded_batch_trains_alike(device, family):
    models, inputs = build_pair(family, device), left_padded(device)
    assert_identical(*(model.state_dict() for model in models))
    ours, expected = (get_gradients(model, inputs) for model in models)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)
    # Had nothing been converted, a recipe would change nothing.
    quantized = get_gradients(models[0], inputs, "current")
    assert all(1e-3 < error(quantized[key], ours[key]) < 0.5 for key in ours if "mlp" in key)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@few_on_gpu("family", list(CONFIGS), ["qwen3"])
def test_cached_generation(device, family, dtype, tolerance):
    converted, original = build_pair(family, device, dtype)
    options = left_padded(device) | {
        "max_new_tokens": 6,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = original.generate(**options)
    # The same tokens, so that a near tie cannot send the two down different paths.
    ours = converted.generate(
        **options,
        prefix_allowed_tokens_fn=lambda row, ids: [expected.sequences[row, len(ids)].item()],
    )
    # In transformers 4.51, GPT-2's cache is a tuple.
    cache = ours.past_key_values
    assert (cache[0][0].shape[2] if isinstance(cache, tuple) else cache.get_seq_length()) == 14
    assert error(torch.stack(ours.logits), torch.stack(expected.logits)) < tolerance


def test_mixed_precision_and_checkpointing(device):
    converted, original = build_pair("llama", device)
    recomputed, inputs = copy.deepcopy(converted).train(), left_padded(device)
    recomputed.gradient_checkpointing_enable(
        {"use_reentrant": False, "context_fn": te.checkpoint_contexts}
    )
    exact = get_gradients(original, inputs)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        mixed = get_gradients(converted, inputs)
        for _ in range(2):
            results = [get_gradients(model, inputs, "delayed") for model in (recomputed, converted)]
            torch.testing.assert_close(*results)
    assert all(error(mixed[key], exact[key]) < 5e-2 for key in exact)


def test_filter_and_printing(capsys):
    kept = ("lm_head", "model.layers.1.self_attn.o_proj")
    converted, _ = build_pair("llama", "cpu", filter=lambda name, _: name not in kept, verbose=True)
    assert capsys.readouterr().out.splitlines() == [
        "model.layers.0: converted",
        "model.layers.1: converted",
        "model.layers.1.self_attn.o_proj: left: the filter refused it",
        "model.norm: converted",
        "lm_head: left: the filter refused it",
    ]
    x = torch.randn(3, 64)
    with autocast("current"):
        assert_identical(converted.lm_head(x), x @ converted.lm_head.weight.T)
    explanation = te.explain(converted, **left_padded("cpu"))
    left = {each.weight: each.reason for each in explanation.left if each.weight}
    assert left == {f"{name}.weight": "the filter refused it" for name in kept}


def test_a_filter_that_refuses_all_changes_no_bit():
    with pytest.warns(UserWarning, match="reaches only 0%"):
        models = build_pair("llama", "cpu", filter=lambda *_: False)
    assert_identical(*(get_gradients(model, left_padded("cpu"), "current") for model in models))


@pytest.mark.parametrize("change", ["hook", "forward", "adapter"])
def test_later_changes_take_effect(change):
    models, inputs = build_pair("llama", "cpu"), left_padded("cpu")
    for model in models:
        model(**inputs)
        mlp = model.model.layers[0].mlp
        if change == "hook":
            mlp.up_proj.register_forward_hook(lambda module, arguments, y: y.tanh())
        elif change == "forward":
            mlp.up_proj.forward = lambda x, inner=mlp.up_proj.forward: inner(x).tanh()
        else:
            mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.Tanh())
    assert error(*(model(**inputs, use_cache=False).logits for model in models)) < 1e-5
    assert {each.plan for each in te.explain(models[0]).findings} == {0}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_torch_compile(family):
    """Without `fullgraph` the layers keep their plans. With it, each product is an operator."""
    converted, _ = build_pair(family, "cpu")
    ids = left_padded("cpu")["input_ids"]
    exact = converted(ids, use_cache=False).logits
    for fullgraph in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(converted, fullgraph=fullgraph, backend="aot_eager")
        with autocast("current"):
            results = [model(ids, use_cache=False).logits for model in (compiled, converted)]
        assert 0.01 < error(results[0], exact) < 0.15
        assert fullgraph or results[0].equal(results[1])
