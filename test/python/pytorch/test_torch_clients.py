"""Trainer, SFTTrainer and PEFT on a model that was converted in one line."""

import copy

import pytest
import torch
import transformers

import te_mlir.pytorch as te
from harness import ROOT
from harness.manual import examples_of
from model_families import build_model, differentiate, make_batch
from torch_support import RECIPES, error

pytestmark = pytest.mark.slow
TEXTS = [
    torch.randint(2, 96, (size,), generator=torch.Generator().manual_seed(size)).tolist()
    for size in range(5, 17)
]


def get_arguments(folder, device, **options):
    steps = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-3}
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": device == "cpu"}
    return {"output_dir": folder} | steps | batches | quiet | options


def train(trainer, **options):
    trainer.train(**options)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def add_adapters(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def make_callback_of_the_manual():
    names = {"te": te, "torch": torch, "transformers": transformers}
    exec(examples_of(ROOT / "docs" / "pytorch-trainers.md")[-1].text, names)
    return names["SaveScales"]()


@pytest.mark.parametrize(("recipe", "checkpoints"), [("current", True), ("delayed", False)])
def test_trainer_and_its_resume(tmp_path, device, recipe, checkpoints):
    def make_trainer(model, name):
        options = get_arguments(tmp_path / name, device, gradient_checkpointing=checkpoints)
        data = [{"input_ids": each[:5], "labels": each[:5]} for each in TEXTS]
        arguments = transformers.TrainingArguments(**options, bf16=checkpoints)
        callbacks = [make_callback_of_the_manual()] if recipe == "delayed" else []
        return transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)

    def build():
        return te.convert(build_model("llama"), recipe=RECIPES[recipe])

    exact = train(make_trainer(build_model("llama"), "exact"))
    losses = train(make_trainer(unbroken := build(), "unbroken"))
    assert losses == pytest.approx(exact, rel=0.03)
    assert losses != pytest.approx(exact, rel=1e-4)
    assert te.explain(unbroken).findings[-1].op == "cross_entropy"
    folder = tmp_path / "unbroken" / "checkpoint-2"
    train(make_trainer(resumed := build(), "unbroken"), resume_from_checkpoint=str(folder))
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("case", ["defaults", "packing", "lora", "experts"])
def test_sft_trainer(tmp_path, case):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    peft, tokenizers = pytest.importorskip("peft"), pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(96)}, "w1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w1"
    )
    original, losses = build_model("qwen3_moe" if case == "experts" else "qwen3"), []
    options = {"packing": True, "max_length": 24} if case == "packing" else {}
    converted = te.convert(copy.deepcopy(original), recipe=RECIPES["delayed"])
    for model in (converted, original):
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                **get_arguments(tmp_path, "cpu", max_steps=3, save_strategy="no", **options)
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": TEXTS}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if case == "lora" else None,
        )
        losses.append(train(trainer))
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    assert te.get_scaling_state(converted)
    assert te.explain(converted).quantized_share > 0.8


@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_keeps_the_fusion(order):
    original, batch = add_adapters(build_model("llama")), make_batch("llama")
    model = build_model("llama")
    model = (
        te.convert(add_adapters(model)) if order == "before" else add_adapters(te.convert(model))
    )
    ours, exact = (differentiate(each, batch, use_cache=False) for each in (model, original))
    assert ours.keys() == exact.keys()
    assert all((ours[key] - exact[key]).norm() < 1e-4 * exact[key].norm() for key in exact)
    findings = te.explain(model).findings
    assert findings[-1].op == "cross_entropy"
    findings = [each for each in findings if ".layers." in each.module]
    assert {each.plan for each in findings} == {0}
    products = [each for each in findings if each.op == "dense"]
    assert [each.is_quantized for each in products].count(True) == 14
    assert all(each.is_quantized == ("base_layer" in (each.weight or "")) for each in products)


def test_merging_an_adapter_renews_the_kept_weights():
    model = add_adapters(te.convert(build_model("llama"), recipe=RECIPES["current"]))
    batch = make_batch("llama")
    with torch.no_grad():
        expected = [model(**batch).logits for _ in range(3)][-1]
        with model.disable_adapter():
            plain = [model(**batch).logits for _ in range(3)][-1]
        merged = model.merge_and_unload()(**batch).logits
    assert error(merged, expected) < 0.25 < (plain - expected).norm() / expected.norm()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_hidden_states_and_router_logits(checkpoints):
    """The hooks that collect them are at rest while a checkpoint is recomputed."""
    original, results = build_model("mixtral").train(), []
    for model in (converted := te.convert(copy.deepcopy(original)), original):
        model.gradient_checkpointing_enable() if checkpoints else None
        outputs = model(
            **make_batch("mixtral"), output_hidden_states=True, output_router_logits=True
        )
        (outputs.loss + outputs.hidden_states[1].square().mean()).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        results.append([outputs.hidden_states, outputs.router_logits, gradients])
    torch.testing.assert_close(*results, rtol=1e-3, atol=3e-5)
    assert {each.plan for each in te.explain(converted).findings} == {0, 1, None}
