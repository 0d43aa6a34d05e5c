"""Training a whole model in te-run: the schedule, microbatches, validation and the log."""

import json
import math
import re

import numpy as np
import pytest

from harness import MODELS, assert_close, assert_identical, error_of, run, source_file
from whole_models import (
    ADAMW,
    BATCH,
    CONFIGS,
    SEQ,
    TINY,
    TOKENS,
    VOCABULARY,
    WHOLE,
    ReferenceModel,
    make_optimizer,
    write_tokens,
)


@pytest.fixture
def data(tmp_path, rng):
    return write_tokens(tmp_path / "train.bin", rng.integers(VOCABULARY, size=7 * TOKENS + 3))


def read_log(path, key):
    """The values of `key`, by step."""
    records = map(json.loads, path.read_text().splitlines())
    return {record["step"]: record[key] for record in records if key in record}


def cut(tokens, first, batches):
    text = tokens[first * TOKENS :][: batches * TOKENS + 1]
    return {"tokens": text[:-1].reshape(-1, SEQ), "labels": text[1:].reshape(-1, SEQ)}


def test_a_run_against_pytorch(tmp_path, rng):
    """PyTorch takes the three microbatches of a step as one batch."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    reference = ReferenceModel.draw(TINY)
    reference.model.save_pretrained(tmp_path)
    tokens, held_out = (rng.integers(20, size=count * TOKENS + 1) for count in (24, 70))
    log = tmp_path / "log.jsonl"
    flags = ("--steps=8", "--microbatches=3", "--learning-rate=0.004", "--warmup-steps=2")
    flags += ("--decay=cosine", "--validate-every=3", "--log", log, "--device=cpu")
    flags += ("--data", write_tokens(tmp_path / "train.bin", tokens))
    flags += ("--validation-data", write_tokens(tmp_path / "validation.bin", held_out))
    run("te-run", tmp_path, *ADAMW, *flags)

    parameters = reference.named_parameters()
    optimizer = make_optimizer(parameters, lr=0.004)
    rates = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 8).lr_lambdas[0]
    expected = {key: {} for key in ("loss", "grad_norm", "learning_rate", "validation_loss")}
    for step in range(1, 9):
        # The warm-up of transformers starts with a step of no rate.
        rate = expected["learning_rate"][step] = 0.004 * rates(step if step <= 2 else step - 1)
        for group in optimizer.param_groups:
            group["lr"] = rate
        expected["loss"][step] = float(reference.step(**cut(tokens, 3 * step - 3, 3))["loss"])
        expected["grad_norm"][step] = float(torch.nn.utils.clip_grad_norm_(parameters.values(), 1))
        optimizer.step()
        if step in (3, 6, 8):
            expected["validation_loss"][step] = reference.forward(
                **cut(held_out, 0, 70)
            ).loss.item()
    limits = {"loss": 2e-3, "grad_norm": 2e-2, "learning_rate": 1e-6, "validation_loss": 2e-3}
    for key, limit in limits.items():
        assert read_log(log, key) == pytest.approx(expected[key], rel=limit), key
    assert set(read_log(log, "tokens").values()) == {3 * TOKENS}
    assert set(read_log(log, "validation_tokens").values()) == {70 * TOKENS}


def test_linear_decay_ends_at_its_floor(cpu, tmp_path, data):
    flags = ("--learning-rate=0.5", "--decay=linear", "--decay-steps=4", "--min-learning-rate=0.1")
    cpu.run(TINY, None, *ADAMW, *flags, "--data", data, "--steps=6", "--log", tmp_path / "log")
    rates = list(read_log(tmp_path / "log", "learning_rate").values())
    assert rates == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0.1])


@pytest.mark.parametrize("limit", [0, 0.1])
def test_microbatches_give_the_moments_of_one_large_batch(cpu, data, limit):
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--max-grad-norm", limit)
    large = cpu.run(TINY, None, *flags, "--batch", 3 * BATCH)
    for name, tensor in cpu.run(TINY, None, *flags, "--microbatches=3").items():
        if name.startswith(("exp_avg", "grad_norm", "optimizer.step")):
            assert_close(tensor, large[name], 2e-2, name)


def test_scales_are_updated_once_a_step(cpu, data):
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--recipe=delayed", "--steps=2")
    one, three = (cpu.run(TINY, None, *flags, "--microbatches", count) for count in (1, 3))
    assert_identical(three["amax_history"] > 0, one["amax_history"] > 0)


def test_each_microbatch_has_new_dropout(cpu, tmp_path):
    data = write_tokens(tmp_path / "train.bin", np.arange(TOKENS + 1))
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--dropout=0.5")
    one, two = (cpu.run(TINY, None, *flags, "--microbatches", count) for count in (1, 2))
    assert one["loss"] != two["loss"]


def test_validation_has_no_dropout(cpu, tmp_path, data):
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--dropout=0.5", "--steps=2")
    validation = ("--validation-data", data, "--validation-batches=1", "--log", tmp_path / "log")
    trained = cpu.run(CONFIGS["gpt2"], None, *flags, *validation)
    weights = {name: each for name, each in trained.items() if name.startswith("transformer.")}
    weights = {name: each for name, each in weights.items() if "prepared" not in name}

    def get_loss(*more):
        return cpu.run(CONFIGS["gpt2"], weights, *WHOLE, "--data", data, *more)["loss"]

    assert read_log(tmp_path / "log", "validation_loss")[2] == get_loss("--dropout=0")
    assert get_loss("--dropout=0.5") != get_loss("--dropout=0")
    assert get_loss("--dropout=0.5", "--evaluation") == get_loss("--dropout=0.5")
    assert get_loss("--dropout=0.5", "--evaluation", "--entries=evaluate") == get_loss()


def test_a_compiled_program_with_dropout_needs_its_evaluation(tmp_path, data):
    source = source_file(TINY, tmp_path)
    text = run("te-translate", "--import-hf-config", source, *WHOLE, "--dropout=0.1").stdout
    flags = ("--device=cpu", "--data", data, "--validation-data", data)
    assert "with --evaluation" in error_of("te-run", source_file(text, tmp_path), *flags)


@pytest.mark.gpu
def test_a_model_too_large_for_the_card_is_refused_before_the_host_holds_it():
    flags = ("--whole-model", "--optimizer=adamw", "--learning-rate=0.01")
    assert "the card must hold" in error_of("te-run", MODELS / "llama-3-70b.json", *flags)


def test_validation_sees_the_new_weights_and_leaves_no_trace(cpu, tmp_path, data):
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--recipe=delayed")
    log = tmp_path / "log"
    validation = ("--validation-data", data, "--validate-every=1", "--validation-batches=1")
    plain = cpu.run(TINY, None, *flags, "--steps=8")
    validated = cpu.run(TINY, None, *flags, "--steps=8", *validation, "--log", log)
    for name, tensor in plain.items():
        assert_identical(validated[name], tensor, name)
    # The eighth step has the first batch again.
    assert read_log(log, "validation_loss")[7] == read_log(log, "loss")[8]


@pytest.mark.slow
def test_kernels_behind_a_queue(kernel_backend, cpu, tmp_path, data):
    """These back ends run a step only after the next one is queued."""
    flags = (*ADAMW, "--optimizer-state=bf16", "--data", data, "--microbatches=2", "--steps=4")
    flags += ("--learning-rate=0.01", "--warmup-steps=4", "--validation-data", data)
    flags += ("--validation-batches=1", "--validate-every=3", source_file(TINY, tmp_path))
    for backend in (cpu, kernel_backend):
        folder = tmp_path / backend.name
        run(*backend.command, *flags, "--checkpoints", folder, "--log", folder / "log")
    for key, limit in {"loss": 2e-3, "grad_norm": 2e-2, "validation_loss": 2e-3}.items():
        expected = read_log(tmp_path / "cpu" / "log", key)
        assert read_log(folder / "log", key) == pytest.approx(expected, rel=limit), key
    # A checkpoint resumes on another device.
    flags = [flag for flag in flags if flag != "--steps=4"]
    for each in (tmp_path / "cpu", folder):
        run(*cpu.command, *flags, "--steps=6", "--checkpoints", each, "--log", each / "log")
    expected = read_log(tmp_path / "cpu" / "log", "loss")
    assert read_log(folder / "log", "loss") == pytest.approx(expected, rel=5e-3)


def test_the_progress_line(tmp_path, data):
    flags = ("--data", data, "--learning-rate=0.01", "--steps=7", "--print-every=3", "--device=cpu")
    log = tmp_path / "log"
    printed = run("te-run", source_file(TINY, tmp_path), *ADAMW, *flags, "--log", log).stdout
    line = r"step (\d): loss (\S+), gradient norm \S+, learning rate 1.00e-02, (\d+) tokens/s"
    steps = [re.fullmatch(line, each).groups() for each in printed.splitlines()]
    assert [step for step, _, _ in steps] == ["1", "3", "6", "7"]
    losses, speeds = read_log(log, "loss"), read_log(log, "tokens_per_second")
    assert list(losses) == list(range(1, 8))
    for step, loss, speed in steps:
        assert float(loss) == pytest.approx(losses[int(step)], abs=1e-4)
        assert int(speed) == pytest.approx(speeds[int(step)], abs=1)


def test_the_log_is_appended_to_and_stays_json(cpu, tmp_path, data):
    (log := tmp_path / "log").write_text('{"step":9,"lo')
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--fill-missing", "--log", log)
    cpu.run(TINY, {"grad.loss": np.float32(math.nan)}, *flags)
    torn, line = log.read_text().splitlines()
    record = json.loads(line)
    assert (torn, record["grad_norm"], record["skipped"]) == ('{"step":9,"lo', None, True)


def test_a_program_that_is_no_config(tmp_path, data):
    source = source_file(TINY, tmp_path)
    text = run("te-translate", "--import-hf-config", source, *ADAMW).stdout
    flags = ("--data", data, "--learning-rate=0.01", "--device=cpu")
    command = ("te-run", source_file(text, tmp_path), *flags)
    assert "compiled with --accumulate" in error_of(*command, "--microbatches=2")
    assert "saves the model's config" in error_of(*command, "--checkpoints", tmp_path / "run")


TRAIN = "--optimizer=adamw --learning-rate=0.1 --data=train.bin"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data=train.bin --microbatches=2", "--microbatches needs --learning-rate"),
        ("--log=log", "--log needs --data"),
        (f"{TRAIN} --microbatches=0", "--microbatches must be from 1"),
        (f"{TRAIN} --decay=step", "takes linear or cosine"),
        (f"{TRAIN} --decay-steps=5", "--decay-steps needs --decay"),
        (f"{TRAIN} --decay=linear --min-learning-rate=1", "must be from 0 to --learning-rate"),
        (f"{TRAIN} --decay=linear --warmup-steps=1", "not after --warmup-steps 1"),
        (f"{TRAIN} --validate-every=2", "--validate-every needs --validation-data"),
        (f"{TRAIN} --validation-data=missing.bin", "cannot read missing.bin"),
        (f"{TRAIN} --validation-data=train.bin --validation-batches=8", "has only 7"),
        (f"{TRAIN} --microbatches=2 --fuse-grad-norm", "cannot go with microbatches"),
        (f"{TRAIN} --log=train.bin", "must be different files"),
        (f"{TRAIN} --log=log --outputs=log", "must be different files"),
        (f"{TRAIN} --log=notes.txt", "is not a log of te-run"),
        (f"{TRAIN} --log=missing/log", "cannot write missing/log"),
        (f"{TRAIN} --checkpoints=notes.txt", "notes.txt"),
        (f"{TRAIN} --checkpoints=run --outputs=out", "cannot be combined with --outputs"),
    ],
)
def test_refusals(tmp_path, data, flags, message):
    (notes := tmp_path / "notes.txt").write_text("kept")
    before = data.read_bytes()
    command = (source_file(TINY, tmp_path), *WHOLE, "--device=cpu", *flags.split())
    assert message in error_of("te-run", *command, cwd=tmp_path)
    assert (notes.read_text(), data.read_bytes()) == ("kept", before)
