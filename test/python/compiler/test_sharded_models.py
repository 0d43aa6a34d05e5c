"""Whole models on several interpreted ranks, against one."""

import json

import numpy as np
import pytest

from harness import assert_close, error_of, run, save, source_file
from rank_programs import SP
from whole_models import CONFIGS, draw_batch, write_tokens

# Two ranks have more than a tile of it each, and padding after that.
VOCABULARY = 300
MODELS = {name: config | {"vocab_size": VOCABULARY} for name, config in CONFIGS.items()}
MODELS["odd"] = CONFIGS["gpt2"]
WHOLE = ("--whole-model", "--batch", 2, "--seq", 12)
LOSS = ("--label-smoothing", 0.1, "--z-loss", 0.01, "--logit-softcap", 5, "--loss-chunk", 16)
TP, DOCUMENTS = ("--tp", 2), ("--documents", 3)


def assert_same(actual, expected, tolerance):
    assert {name for name in actual if "dropped_rows" not in name} == expected.keys()
    # Prepared weights are those of one rank.
    for name in (name for name in expected if "prepared_weight" not in name):
        assert_close(actual[name], expected[name], 1e-3 if name == "loss" else tolerance, name)


@pytest.mark.parametrize(
    ("model", "options", "ranks"),
    [
        ("llama", (), TP),
        ("llama", LOSS, (*TP, SP)),
        ("llama", ("--inference",), (*TP, SP)),
        ("llama", DOCUMENTS, (*TP, SP)),
        ("llama", (), (*TP, SP, "--cp", 3, "--cp-comm-type", "p2p")),
        ("qwen3", LOSS, (*TP, SP)),
        ("qwen3", (), ("--cp", 2)),
        ("gpt2", (), (*TP, SP)),
        ("odd", (), TP),
        ("odd", LOSS, (*TP, SP)),
        ("mixtral", (), (*TP, SP, "--ep", 2)),
        ("llama", DOCUMENTS, ("--cp", 2)),
        ("llama", (*DOCUMENTS, "--inference"), ("--cp", 2)),
        ("gpt2", DOCUMENTS, ("--cp", 2)),
        ("odd", DOCUMENTS, (*TP, SP)),
        ("mixtral", DOCUMENTS, ("--ep", 2)),
        ("mixtral", DOCUMENTS, ("--cp", 2, "--ep", 2)),
        ("mixtral", DOCUMENTS, (*TP, SP, "--ep", 2)),
        ("llama", (*DOCUMENTS, "--seq", 24), (*TP, SP, "--cp", 3, "--cp-comm-type", "p2p")),
        ("gpt2", (*DOCUMENTS, "--seq", 24), ("--cp", 2, "--cp-comm-type", "all_gather")),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_one_rank(cpu, rng, model, options, ranks):
    config = MODELS[model]
    if "--ep" in ranks and "--documents" in options:
        config = config | {"num_key_value_heads": 4}
    # A ring takes packed documents only as one sequence.
    is_one = "--seq" in options
    batch = draw_batch(rng, (1, 24) if is_one else (2, 12), config["vocab_size"])
    if "--documents" in options:
        batch["offsets"] = np.int32([5, 15, 21])
    if "--inference" in options:
        del batch["labels"]
    else:
        batch["grad.loss"] = np.float32(1)
    options = (*(WHOLE[:1] if is_one else WHOLE), *options, "--fill-missing")
    expected = cpu.run(config, batch, *options)
    assert_same(cpu.run(config, batch, *options, *ranks), expected, 4e-2)


def shard(tmp_path, model):
    config = source_file(MODELS[model], tmp_path)
    ir = run("te-translate", "--import-hf-config", config, *WHOLE, "--optimizer=adamw").stdout
    return run("te-opt", "--te-lower-dense", "--te-shard=tp=2", stdin=ir)


def test_the_vocabulary_and_its_optimizer_state_are_split(tmp_path):
    forward, update = shard(tmp_path, "qwen3").stdout.split("func.func @optimizer_step")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert f'tensor<150x64xbf16> {{te.name = "{name}"' in forward
        assert f'tensor<150x64xf32> {{te.name = "exp_avg.{name}"' in update
    assert update.count("te.all_reduce") == 1
    assert "2 ranks cannot share its 101 rows" in shard(tmp_path, "odd").stderr


def test_a_token_that_no_rank_has_is_an_error(cpu, rng, tmp_path):
    config = source_file(MODELS["llama"] | {"num_hidden_layers": 1}, tmp_path)
    ir = run("te-translate", "--import-hf-config", config, *WHOLE).stdout
    # Under this name, te-run leaves the check to the program.
    source = source_file(ir.replace('"tokens"', '"ids"'), tmp_path)
    for token in (-1, VOCABULARY, VOCABULARY + 20):
        batch = draw_batch(rng)
        batch["tokens"][1, 4] = token
        inputs = save(tmp_path / "batch", {"ids": batch["tokens"], "labels": batch["labels"]})
        assert (
            f"{token}"
            in error_of(*cpu.command, source, *TP, "--fill-missing", "--inputs", inputs).partition(
                "te.gather_rows"
            )[2]
        )


@pytest.mark.parametrize(
    "options",
    [
        ("--evaluation",),
        ("--optimizer-state=bf16", "--accumulate"),
        ("--recipe=delayed", "--quantize-head"),
    ],
)
def test_training_follows_one_rank(tmp_path, options):
    tokens = write_tokens(tmp_path / "tokens.bin", [*range(0, VOCABULARY, 17)] * 20)
    flags = (*WHOLE, "--optimizer=adamw", *options, "--data", tokens, "--validation-data", tokens)
    flags += ("--steps", 4, "--learning-rate", 0.003, "--validation-batches", 1)
    flags += ("--microbatches", 2) * ("--accumulate" in options)
    histories = []
    for name, ranks in (("one", ()), ("two", (*TP, SP))):
        source, log = source_file(MODELS["llama"], tmp_path), tmp_path / name
        run("te-run", source, "--device", "cpu", *flags, *ranks, "--log", log)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        histories.append(
            [line[key] for line in lines for key in line if "loss" in key or "norm" in key]
        )
    assert histories[0][-1] < 0.9 * histories[0][0]
    np.testing.assert_allclose(*histories, rtol=0.03 if "--quantize-head" in options else 0.01)


def test_ranks_in_several_processes_take_no_checkpoints(tmp_path):
    tokens = write_tokens(tmp_path / "tokens.bin", [*range(VOCABULARY)])
    flags = (*WHOLE, *TP, "--optimizer=adamw", "--data", tokens, "--learning-rate", 0.1)
    flags += ("--device", "cuda", "--checkpoints", tmp_path / "saved")
    config = source_file(MODELS["llama"], tmp_path)
    assert "--checkpoints cannot be shared" in error_of("te-run", config, *flags)
    assert not (tmp_path / "saved").exists()
