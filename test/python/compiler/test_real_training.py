"""Whole steps at the sizes of real models, which take the generated kernels."""

import json

import pytest

from harness import Backend, run
from whole_models import ReferenceModel, assert_agree, draw_batch, make_optimizer, write_tokens

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

BATCH, SEQ, MICROBATCHES, STEPS, RATE = 2, 256, 2, 10, 3e-4
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
CONFIGS = {
    "gpt2": {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 12, **NO_DROPOUT},
    "smollm2": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "num_hidden_layers": 30,
        "tie_word_embeddings": True,
    },
}
DEPTHS = {"gpt2": "n_layer", "smollm2": "num_hidden_layers"}


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
def test_gradients(tmp_path, rng, family):
    reference = ReferenceModel.draw(CONFIGS[family])
    batch = draw_batch(rng, (1, 150), reference.model.config.vocab_size)
    flags = ("--whole-model", "--batch", BATCH, "--seq", SEQ, "--loss-chunk=128", "--gemms=fused")
    inputs = batch | reference.get_parameters()
    actual = Backend("cuda", tmp_path).run(CONFIGS[family], inputs, *flags)
    # The errors of BF16 grow with the depth.
    assert_agree(actual, reference.step(**batch), gradient_error=0.12)


def train_reference(model, tokens):
    """In FP32, but the model sees its master weights rounded to BF16, as ours does."""
    parameters = dict(model.named_parameters())
    masters = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    optimizer, steps = make_optimizer(masters, lr=RATE), []
    texts = torch.tensor(tokens, device=model.device)
    for inputs, labels in zip(
        *(each.view(STEPS, -1, SEQ) for each in (texts[:-1], texts[1:])), strict=True
    ):
        loss = model(inputs, labels=labels, shift_labels=labels).loss
        gradients = torch.autograd.grad(loss, [*parameters.values()])
        for master, gradient in zip(masters.values(), gradients, strict=True):
            master.grad = gradient
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(masters.values(), 1).item()))
        optimizer.step()
        for name, parameter in parameters.items():
            parameter.data.copy_(masters[name].bfloat16())
    return zip(*steps, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize(
    ("flags", "limits"),
    [((), (3e-3, 3e-2)), (("--recipe=delayed", "--quantize-head"), (2e-2, 0.15))],
    ids=["bf16", "fp8"],
)
def test_ten_steps(tmp_path, rng, family, flags, limits):
    model = ReferenceModel.draw(CONFIGS[family] | {DEPTHS[family]: 2}).model
    model.save_pretrained(tmp_path)
    # Frequent tokens give the model something to learn.
    tokens = rng.zipf(1.3, STEPS * MICROBATCHES * BATCH * SEQ + 1) % model.config.vocab_size
    flags += ("--whole-model", "--batch", BATCH, "--seq", SEQ, "--microbatches", MICROBATCHES)
    flags += ("--optimizer=adamw", "--steps", STEPS, "--learning-rate", RATE, "--loss-chunk=256")
    flags += ("--data", write_tokens(tmp_path / "train.bin", tokens), "--log", tmp_path / "log")
    run("te-run", tmp_path, "--gemms=fused", *flags)

    records = [*map(json.loads, (tmp_path / "log").read_text().splitlines())]
    losses, norms = train_reference(model.cuda(), tokens)
    assert losses[-1] < 0.9 * losses[0]
    assert [record["loss"] for record in records] == pytest.approx(losses, rel=limits[0])
    # Once two runs have drifted apart, their gradients differ far more than their losses.
    first_norms = [record["grad_norm"] for record in records[:4]]
    assert first_norms == pytest.approx(norms[:4], rel=limits[1])
