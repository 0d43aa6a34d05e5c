"""Imported programs that keep their keys and values, against one pass over all tokens."""

import numpy as np
import pytest

from harness import BF16, Backend, assert_close, compile_program, error_of, save, source_file
from whole_models import CONFIGS, ReferenceModel

CACHED = ("--inference", "--batch", 3, "--seq", 9, "--cache", 16)
# The new tokens of two sequences in each call. One waits, and both pass a window of 5.
CALLS = ((7, 2), (1, 0), (3, 9), (1, 1))
LLAMA = CONFIGS["llama"]


def generate(backend, config, given, whole, *flags):
    """Feeds `whole`, which is one input and its name, piece by piece."""
    ((name, tokens),) = whole.items()
    state, done, results = {}, np.zeros(2, int), [[], []]
    for counts in CALLS:
        new = np.zeros_like(tokens[:, : max(counts)])
        for row, (start, count) in enumerate(zip(done, counts, strict=True)):
            new[row, :count] = tokens[row, start : start + count]
        inputs = given | state | {name: new, "lengths": np.int32(counts)}
        outputs = backend.run(config, inputs, *CACHED, *flags)
        state = {key: value for key, value in outputs.items() if "cache" in key}
        for row, count in enumerate(counts):
            results[row].append(outputs["y" if name == "x" else "logits"][row, :count])
        done += counts
        assert state["cache.lengths"].tolist() == done.tolist()
    return np.stack([np.concatenate(pieces) for pieces in results])


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3"])
def test_a_model(device, tmp_path, rng, family):
    reference = ReferenceModel.draw(CONFIGS[family])
    tokens = rng.integers(100, size=(2, 12), dtype=np.int32)
    backend, parameters = Backend(device, tmp_path), reference.get_parameters()
    actual = generate(backend, CONFIGS[family], parameters, {"tokens": tokens}, "--whole-model")
    assert_close(actual, reference.forward(tokens, tokens).logits, 2e-2)


def test_a_block(kernel_backend, cpu, rng):
    prefix, config = "model.layers.0.", CONFIGS["mistral"]
    parameters = ReferenceModel.draw(config).get_parameters()
    own = {name.removeprefix(prefix): each for name, each in parameters.items() if prefix in name}
    x = rng.standard_normal((2, 12, 64)).astype(BF16)
    expected = cpu.run(config, own | {"x": x}, "--inference", "--batch", 2, "--seq", 12)["y"]
    assert_close(generate(kernel_backend, config, own, {"x": x}), expected, 1e-2)


@pytest.mark.parametrize(("held", "new"), [(14, 3), (-1, 1)])
def test_tokens_that_do_not_fit_fail_the_run(backend, tmp_path, held, new):
    tensors = {"lengths": np.int32([1, new]), "cache.lengths": np.int32([0, held])}
    path = save(tmp_path / "inputs.safetensors", tensors | {"x": np.ones((2, 4, 64), BF16)})
    source = source_file(LLAMA, tmp_path)
    error = error_of(*backend.command, source, *CACHED, "--inputs", path, "--fill-missing")
    assert ("room for 16 tokens" if backend.name == "cpu" else "error_flags is 2") in error


@pytest.mark.slow
def test_a_step_touches_only_its_own_rows_of_the_cache(tmp_path):
    config = LLAMA | {"head_dim": 64}
    flags = ("--inference", "--seq", 1, "--cache", 1 << 16, "--require-native")
    commands = compile_program(config, tmp_path, *flags)[1]["commands"]
    large = [command["symbol"] for command in commands if command["bytes"] > 1 << 20]
    assert large == ["attention"]
    assert "attention_merge" in {command.get("symbol") for command in commands}


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        (LLAMA, "--cache=8", "--cache needs --inference"),
        (LLAMA, "--cache=8 --inference --documents=2", "cannot go with --documents"),
        (LLAMA, "--cache=8 --inference --tp=2", "--tp cannot go with --cache"),
        (CONFIGS["gpt2"], "--cache=17 --inference --whole-model --seq=1", "but --cache is 17"),
        ("module {}", "--cache=8", "applies to a Hugging Face config"),
    ],
)
def test_refusals(tmp_path, config, flags, message):
    source = source_file(config, tmp_path)
    assert message in error_of("te-compile", source, *flags.split(), "-o", tmp_path / "out")
