"""Programs that are imported with --whole-model, against transformers."""

import re

import numpy as np
import pytest

from harness import (
    Backend,
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    run,
    save,
    source_file,
)
from harness.checkpoints import MODEL_NAMES, download
from whole_models import (
    BATCH,
    CONFIGS,
    IGNORED,
    SEQ,
    VOCABULARY,
    WHOLE,
    ReferenceModel,
    assert_agree,
    draw_batch,
)

pytest.importorskip("transformers")

LLAMA, GPT2, MIXTRAL = CONFIGS["llama"], CONFIGS["gpt2"], CONFIGS["mixtral"]
# One document is empty, one runs on into the next sequence, and three rows are padding.
OFFSETS = np.array([5, 5, 15, 21], np.int32)


def draw_clear_batch(rng, reference, arrange=dict):
    batches = (draw_batch(rng) for _ in range(2000))
    return next(batch for batch in batches if reference.routes_clearly(**arrange(batch)))


def unpack(batch):
    """Each document as a sequence of its own, padded at its end."""
    documents = [rows for rows in np.split(np.arange(OFFSETS[-1]), OFFSETS) if rows.size]
    longest = max(map(len, documents))

    def pad(values, padding):
        rows = [values.ravel()[each] for each in documents]
        return np.stack(
            [np.pad(row, (0, longest - len(row)), constant_values=padding) for row in rows]
        )

    return {
        "tokens": pad(batch["tokens"], 0),
        "labels": pad(batch["labels"], IGNORED),
        "mask": pad(np.ones_like(batch["tokens"]), 0),
    }


def check_model(backend, rng, config, *flags, **limits):
    reference = ReferenceModel.draw(config)
    batch = draw_clear_batch(rng, reference)
    actual = backend.run(config, batch | reference.get_parameters(), *WHOLE, *flags)
    assert_agree(actual, reference.step(**batch), **limits)


def check_documents(backend, rng, config):
    reference = ReferenceModel.draw(config)
    batch = draw_clear_batch(rng, reference, unpack)
    inputs = batch | {"offsets": OFFSETS} | reference.get_parameters()
    # Below every bound, so that rows are counted by the live sizes.
    bounds = ("--batch", BATCH + 1, "--seq", SEQ + 7, "--documents", len(OFFSETS) + 2)
    assert_agree(
        backend.run(config, inputs, "--whole-model", *bounds), reference.step(**unpack(batch))
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_family(device, tmp_path, rng, family):
    check_model(Backend(device, tmp_path), rng, CONFIGS[family])


@pytest.mark.parametrize(
    "config",
    [
        GPT2 | {"tie_word_embeddings": False},
        LLAMA | {"tie_word_embeddings": False, "pad_token_id": 3 - VOCABULARY},
    ],
    ids=["gpt2", "llama"],
)
def test_untied(cpu, rng, config):
    check_model(cpu, rng, config)


@pytest.mark.parametrize(
    ("family", "fault"),
    [
        ("llama", {"pad_token_id": None}),
        ("qwen2", {"max_window_layers": 2}),
        ("mixtral", {"router_aux_loss_coef": 0.52}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    ],
)
def test_the_comparison_notices_a_key_that_is_misread(cpu, rng, family, fault):
    reference = ReferenceModel.draw(CONFIGS[family])
    batch = draw_clear_batch(rng, reference)
    actual = cpu.run(CONFIGS[family] | fault, batch | reference.get_parameters(), *WHOLE)
    with pytest.raises(AssertionError):
        assert_agree(actual, reference.step(**batch))


def test_the_comparison_notices_a_wrong_factor(cpu, rng):
    reference = ReferenceModel.draw(LLAMA)
    batch = draw_batch(rng)
    actual = cpu.run(LLAMA, batch | reference.get_parameters(), *WHOLE)
    expected = reference.step(**batch)
    assert_agree(actual, expected)
    for name in expected:
        factor = 1.005 if name == "loss" else 1.08
        with pytest.raises(AssertionError):
            assert_agree(actual | {name: actual[name].astype(np.float32) * factor}, expected)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "mixtral"])
def test_documents(device, tmp_path, rng, family):
    check_documents(Backend(device, tmp_path), rng, CONFIGS[family])


@pytest.mark.slow
def test_kernels(kernel_backend, rng):
    check_documents(kernel_backend, rng, MIXTRAL | {"num_hidden_layers": 1, "pad_token_id": 3})


@pytest.mark.parametrize("head", [(), ("--quantize-head",)], ids=["bf16-head", "fp8-head"])
def test_fp8(cpu, rng, head):
    # So few tokens leave the casts' errors little to average over.
    limits = {"loss_error": 2e-2, "gradient_error": 0.35, "slopes": (0.83, 1.1)}
    check_model(cpu, rng, LLAMA, "--recipe=current", *head, **limits)


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_real_model(cpu, name):
    try:
        folder = download(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {type(error).__name__}")
    # "The capital of France is Paris, and the" in each model's tokens.
    text = {
        "gpt2": [464, 3139, 286, 4881, 318, 6342, 11, 290, 262],
        "llama": [504, 3575, 282, 4649, 314, 7042, 28, 284, 260],
    }
    reference = ReferenceModel.load(folder)
    tokens = np.array([text[reference.model.config.model_type]], np.int32)
    batch = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
    actual = cpu.run(folder, batch, "--whole-model", "--seq", 8, "--dropout", 0)
    # In BF16, transformers itself has errors of up to 0.37, and slopes from 0.89 to 1.14.
    limits = {"loss_error": 2e-2, "gradient_error": 0.3, "slopes": (0.85, 1.15)}
    assert assert_agree(actual, reference.step(**batch), **limits) < 0.05


@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_inference_gives_logits_without_dropout(cpu, rng, family):
    config = CONFIGS[family] | {"attention_dropout": 0.5, "embd_pdrop": 0.5, "resid_pdrop": 0.5}
    reference = ReferenceModel.draw(config)
    batch = draw_clear_batch(rng, reference)
    inputs = {"tokens": batch["tokens"]} | reference.get_parameters()
    actual = cpu.run(config, inputs, *WHOLE, "--inference")
    assert_close(actual["logits"], reference.forward(**batch).logits, 2e-2)


def test_balancing_follows_the_config_unless_the_flag_is_given(cpu):
    def get_loss(changes, *flags):
        return float(cpu.run(MIXTRAL | changes, None, *WHOLE, *flags)["loss"])

    off = {"output_router_logits": False}
    assert get_loss(off) == get_loss({}, "--balancing-loss=0") < get_loss({}) - 0.5
    assert get_loss(off, "--balancing-loss=0.5") == get_loss({})


def test_gradients_scale_with_that_of_the_loss(cpu):
    once = cpu.run(LLAMA, None, *WHOLE)
    half = cpu.run(LLAMA, {"grad.loss": np.float32(0.5)}, *WHOLE, "--fill-missing")
    name = "grad.model.embed_tokens.weight"
    assert once[name].any()
    assert_identical(half[name] + half[name], once[name])


@pytest.mark.parametrize("seq", [SEQ, 0])
def test_no_label_counts(cpu, seq):
    labels = {"labels": np.full((BATCH, seq), IGNORED, np.int32)}
    actual = cpu.run(LLAMA, labels, *WHOLE, "--fill-missing")
    assert not any(tensor.any() for tensor in actual.values())


def import_model(config, folder, *flags):
    source = source_file(config, folder)
    return run("te-translate", "--import-hf-config", source, *WHOLE, *flags).stdout


def test_each_dropout_has_its_own_bits(tmp_path):
    text = import_model(GPT2, tmp_path, "--dropout=0.25")
    attention = [(seed, "") for seed in re.findall(r"te.attention .* seed (%\w+)", text)]
    others = re.findall(r"te.dropout %\w+, (%\w+) \{rate = [^,}]*(.*?)\}", text)
    assert (len(attention), len(others), len({*attention, *others})) == (2, 5, 7)


@pytest.mark.parametrize("label", [VOCABULARY, -1])
def test_a_bad_label_spoils_the_loss_of_a_caller_that_does_not_check(cpu, tmp_path, rng, label):
    # Under another name, te-run does not check the labels.
    text = import_model(LLAMA, tmp_path).replace('"labels"', '"targets"')
    labels = draw_batch(rng)["labels"]
    labels[1, 4] = label
    actual = cpu.run(text, {"targets": labels}, "--fill-missing")
    assert np.isnan(actual["loss"])
    assert np.isnan(actual["grad.model.norm.weight"]).all()


@pytest.mark.parametrize(
    ("name", "value"), [("tokens", VOCABULARY), ("tokens", IGNORED), ("labels", -1)]
)
def test_a_token_outside_the_vocabulary(tmp_path, rng, name, value):
    batch = draw_batch(rng)
    batch[name][1, 4] = value
    outputs = tmp_path / "outputs.safetensors"
    outputs.write_text("kept")
    files = ("--inputs", save(tmp_path / "inputs.safetensors", batch), "--outputs", outputs)
    flags = (*WHOLE, "--device=cpu", "--fill-missing", *files)
    message = error_of("te-run", source_file(LLAMA, tmp_path), *flags)
    assert (
        f"'{name}' holds {value} at [1, 4], but the vocabulary has the tokens 0 to 100" in message
    )
    assert outputs.read_text() == "kept"


@pytest.mark.parametrize("head", [(), ("--quantize-head",)], ids=["bf16-head", "fp8-head"])
def test_the_head_is_quantized_only_on_request(cpu, head):
    actual = cpu.run(LLAMA, None, *WHOLE, "--recipe=delayed", *head)
    # Each layer has the scales of its input, its weight and its gradient.
    assert actual["scale"].size == 3 * (2 * 4 + len(head))


@pytest.mark.slow
def test_compiles_for_hopper(cpu, tmp_path):
    config = GPT2 | {"n_layer": 1, "n_head": 1, "vocab_size": 50257}
    flags = (*WHOLE, "--dropout=0.1", "--documents=4", "--optimizer=adamw")
    artifact, report = compile_program(config, tmp_path, *flags, "--target=sm_90a")
    assert not any(command.get("spill_bytes") for command in report["commands"])
    assert not report["remarks"]
    batch = {"offsets": np.array([10, 24], np.int32)}
    running = ("--fill-missing", "--learning-rate=0.01")
    stored, fresh = cpu.run(artifact, batch, *running), cpu.run(config, batch, *flags, *running)
    for name in ("loss", "transformer.wte.weight"):
        assert_identical(stored[name], fresh[name])


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA, "--layer=0", "--layer cannot go with --whole-model"),
        (LLAMA, "--quantize-head", "--quantize-head needs a --recipe other than bf16"),
        (LLAMA, "--whole-model=false --quantize-head", "--quantize-head needs --whole-model"),
        (LLAMA, "--balancing-loss=0.1", "--balancing-loss needs a model with experts"),
        (MIXTRAL, "--balancing-loss=0.1 --inference", "cannot go with --inference"),
        (LLAMA, "--z-loss=0.1 --inference", "--z-loss cannot go with --inference"),
        (LLAMA, "--whole-model=false --logit-softcap=1", "--logit-softcap needs --whole-model"),
        (LLAMA, "--label-smoothing=1.5", "--label-smoothing must be at most 1"),
        (LLAMA, "--logit-softcap=1e-50", "--logit-softcap must be in the range of FP32"),
        (LLAMA, "--seq=1024 --loss-chunk=4", "2048 rows need chunks of at least 8"),
        (LLAMA, "--documents=2 --seq=16777216", "at most 16777216 tokens"),
        (GPT2, "--seq=17", "'n_positions' is 16, but --seq is 17"),
        (LLAMA | {"pad_token_id": VOCABULARY}, "", "'pad_token_id' is 101, but must be"),
        (LLAMA | {"num_hidden_layers": 5000}, "", "at most 1024 blocks"),
        (MIXTRAL | {"router_aux_loss_coef": -1}, "", "'router_aux_loss_coef' is -1"),
        ("module {}", "", "applies to a Hugging Face config"),
    ],
)
def test_refusals(tmp_path, config, flags, message):
    source = source_file(config, tmp_path)
    assert message in error_of("te-compile", source, *WHOLE, *flags.split(), "-o", tmp_path / "out")


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_minimal_saving_repeats_the_first_gemm_of_each_mlp(cpu, tmp_path, family):
    config, flags = CONFIGS[family], (*WHOLE, "--recipe", "delayed")
    everything, minimal = (
        cpu.run(config, None, *flags, "--save", each) for each in ("all", "minimal")
    )
    for name, expected in everything.items():
        assert_identical(minimal[name], expected, name)

    source = source_file(config, tmp_path)
    program = run("te-translate", "--import-hf-config", source, *WHOLE).stdout
    (tmp_path / "model.mlir").write_text(program)
    passes = "--te-lower-dense", "--te-autodiff", "--te-split-step=repeat-products"
    backward = run("te-opt", tmp_path / "model.mlir", *passes).stdout.partition("@backward")[2]
    assert len(re.findall(r"gemm +fprop", backward)) == 2
