"""convert(store_frozen=True): frozen weights of which only the codes are left."""

import copy
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from torch import nn

import te_mlir.pytorch as te
from model_families import build_model, differentiate, make_batch
from te_mlir.pytorch.execution._call import Call
from torch_support import RECIPES, assert_identical, autocast, error, few_on_gpu

QUERY = "model.layers.0.self_attn.q_proj"


def build(store_frozen=True, family="llama", recipe="current", device="cpu", **lora):
    model = build_model(family, device, torch.float32 if device == "cpu" else torch.bfloat16)
    te.convert(model, recipe=RECIPES[recipe], store_frozen=store_frozen)
    targets = ["q_proj", "v_proj", "down_proj"] if family == "llama" else ["q_proj"]
    config = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False, **lora)
    return peft.get_peft_model(model, config)


def get_query(model):
    return model.get_base_model().get_submodule(QUERY).base_layer.weight


def run(model):
    with torch.no_grad():
        return model(**make_batch("llama", padding=0)).logits.clone()


CASES = [("llama", "current"), ("llama", "delayed"), ("llama", "block"), ("qwen3_moe", "current")]


@few_on_gpu("case", CASES, CASES[1::2])
def test_codes_give_the_same_results_and_replace_the_values(device, case, monkeypatch):
    stored, plain = (build(stores, *case, device) for stores in (True, False))
    batch, memory = make_batch("llama", device), weakref.ref(get_query(stored).untyped_storage())
    ours, expected = (differentiate(model, batch) for model in (stored, plain))
    if device == "cpu":
        assert_identical(ours, expected)
    assert all(error(ours[name], expected[name]) < 0.02 for name in expected)
    assert memory() is None

    def refuse_casts(call, entry, *args, run=Call.run):
        assert entry is not call.quantize_weights
        assert call.invocation.stored or not call.invocation.setting
        return run(call, entry, *args)

    monkeypatch.setattr(Call, "run", refuse_casts)
    differentiate(stored, batch)
    if device == "cpu":
        stored.generate(input_ids=batch["input_ids"][:1], max_new_tokens=2)


@pytest.mark.parametrize("options", [{"store_frozen": True}, {"reuse_weights": True}], ids=str)
def test_adapters_learn_beside_kept_weights(options):
    """Those of the queries and the values are joined for one product, in every call."""
    models = te.convert(build(False), recipe=RECIPES["current"], **options), build(False)
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            differentiate(model, make_batch("llama"))
            optimizer.step()
    assert_identical(*map(run, models))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_first_call_may_be_checkpointed(reentrant):
    model, batch = build().train(), make_batch("llama")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    torch.testing.assert_close(differentiate(model, batch), differentiate(build(False), batch))


def test_a_state_dict_has_the_decoded_values():
    model, other = build(), build()
    before, logits = get_query(model).clone(), run(model)
    state = model.state_dict()
    assert {type(each) for each in state.values()} == {torch.Tensor}
    assert 0.01 < error(state[f"base_model.model.{QUERY}.base_layer.weight"], before) < 0.1
    run(other)
    get_query(other).detach().zero_()
    assert error(run(other), logits) > 0.1
    other.load_state_dict(state)
    assert error(run(other), logits) < 1e-4


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_loses_nothing_of_an_adapter(safe_merge, tmp_path):
    model = build()
    logits, base = run(model), get_query(model).clone()
    for _ in range(2):
        model.base_model.merge_adapter(safe_merge=safe_merge)
        assert 0 < error(run(model), logits) < 0.25
        model.unmerge_adapter()
    torch.testing.assert_close(get_query(model).clone(), base)
    delta = model.get_base_model().get_submodule(QUERY).get_delta_weight("default")
    model.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved.get_submodule(QUERY).weight, base + delta)


def test_all_else_gets_the_decoded_values():
    model = build()
    logits, decoded = run(model), build(False)
    decoded.load_state_dict(model.state_dict())
    for name in ("bf16", "block"):
        with autocast(name):
            assert run(model).equal(run(decoded))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert run(twin).equal(logits)
    for each in model, decoded:
        get_query(each).requires_grad_()
    with pytest.warns(UserWarning, match="some of its quantized weights are trained"):
        ours = differentiate(model, make_batch("llama"))
    torch.testing.assert_close(ours, differentiate(decoded, make_batch("llama")))
    assert type(get_query(model.bfloat16())) is nn.Parameter
    assert get_query(model).equal(get_query(decoded.bfloat16()))


def test_weights_that_cannot_be_stored_stay_and_warn():
    model = build_model("gpt2").requires_grad_(False)
    te.convert(model, recipe=RECIPES["current"], store_frozen=True)
    with pytest.warns(UserWarning, match=r"not laid out as \[out, in\]"):
        run(model)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    with pytest.raises(ValueError, match="needs the recipe"):
        te.convert(model, store_frozen=True)


@pytest.mark.filterwarnings("ignore:store_frozen leaves")
def test_an_adapter_that_reads_the_weight_itself():
    model, plain = (build(stores, use_dora=True) for stores in (True, False))
    run(model)
    plain.load_state_dict(model.state_dict())
    assert error(run(model), run(plain)) < 1e-4
