"""The optimizer of a whole model against PyTorch's, and training on a file of tokens."""

import re

import numpy as np
import pytest

from harness import (
    BF16,
    Backend,
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    normal,
    run,
    save,
    source_file,
)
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
    draw_batch,
    make_optimizer,
    write_tokens,
)

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

LLAMA = CONFIGS["llama"]
EXPERTS = CONFIGS["mixtral"] | {"num_hidden_layers": 1}
SWITCH = ("true", "false")
STATE = ("master.", "exp_avg.", "exp_avg_sq.", "optimizer.")


def to_torch(array):
    return torch.tensor(array.astype(np.float32))


def check_updates(backend, rng, config, steps, flags=(), limit=1.0, **settings):
    """Both optimizers get the same gradients, of which some are long enough to be clipped."""
    state = ReferenceModel.draw(config).get_parameters()
    start = {name: to_torch(weight) for name, weight in state.items()}
    parameters = {name: weight.clone() for name, weight in start.items()}
    optimizer = make_optimizer(parameters, **settings)
    for step in range(steps):
        rate, scale = 0.01 / (1 + step), 1e-3 if step % 2 else 1e-1
        given = {f"grad.{name}": normal(rng, p.shape, scale=scale) for name, p in start.items()}
        inputs = state | given | {"learning_rate": np.float32(rate)}
        state = backend.run(config, inputs, *ADAMW, *flags, "--entries=optimizer_step")

        for name, parameter in parameters.items():
            parameter.grad = to_torch(given[f"grad.{name}"])
        for group in optimizer.param_groups:
            group["lr"] = rate
        assert_close(
            state["grad_norm"], torch.nn.utils.clip_grad_norm_(parameters.values(), limit), 1e-5
        )
        optimizer.step()

    assert state["optimizer.step"] == steps
    for name, parameter in parameters.items():
        master = state[f"master.{name}"]
        assert_close(master - start[name].numpy(), parameter - start[name], 1e-4, name)
        assert_identical(state[name], master.astype(BF16))
        for moment in ("exp_avg", "exp_avg_sq"):
            assert_close(state[f"{moment}.{name}"], optimizer.state[parameter][moment], 1e-5, name)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_ten_updates(device, tmp_path, rng, family):
    check_updates(Backend(device, tmp_path), rng, CONFIGS[family], 10)


@pytest.mark.parametrize("limit", [0, 3])
def test_settings(cpu, rng, limit):
    flags = ("--adam-beta1=0.5", "--adam-beta2=0.95", "--adam-epsilon=1e-3", "--weight-decay=0.3")
    settings = {"betas": (0.5, 0.95), "eps": 1e-3, "weight_decay": 0.3}
    check_updates(
        cpu, rng, TINY, 3, (*flags, f"--max-grad-norm={limit}"), limit or np.inf, **settings
    )


@pytest.mark.slow
def test_update_kernels(kernel_backend, rng):
    check_updates(kernel_backend, rng, TINY, 1)


def read_losses(*arguments):
    printed = run("te-run", *arguments, "--device=cpu").stdout
    return [float(loss) for loss in re.findall(r"^step \d+: loss ([\d.]+)", printed, re.MULTILINE)]


def test_ten_steps_on_a_file(tmp_path, rng):
    """The file has four batches and a few tokens more, so the run starts it again twice."""
    reference = ReferenceModel.draw(LLAMA)
    reference.model.save_pretrained(tmp_path)
    tokens = rng.integers(VOCABULARY, size=4 * TOKENS + 7)
    data = write_tokens(tmp_path / "train.bin", tokens)
    actual = read_losses(tmp_path, *ADAMW, "--data", data, "--steps=10", "--learning-rate=0.003")

    parameters = reference.named_parameters()
    optimizer, expected = make_optimizer(parameters, lr=0.003), []
    for step in range(10):
        text = tokens[step % 4 * TOKENS :][: TOKENS + 1]
        batch = {"tokens": text[:-1].reshape(BATCH, SEQ), "labels": text[1:].reshape(BATCH, SEQ)}
        expected.append(float(reference.step(**batch)["loss"]))
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1)
        optimizer.step()
    print(np.abs(np.array(actual) / expected - 1).max())
    assert expected[-1] < 0.7 * expected[0]
    np.testing.assert_allclose(actual, expected, rtol=5e-3)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize(
    "more", [(), ("--accumulate", "--optimizer-state=bf16")], ids=["fp32", "bf16"]
)
def test_a_step_is_skipped_if_its_gradient_is_not_finite(cpu, bad, more):
    flags = (*ADAMW, *more, "--learning-rate=0.01", "--fill-missing")
    before = cpu.run(TINY, None, *flags)
    after = cpu.run(TINY, before | {"grad.loss": np.float32(bad)}, *flags)
    assert not np.isfinite(after["grad_norm"])
    for name in before:
        if name.startswith((*STATE, "model.")):
            assert_identical(after[name], before[name], name)
    assert cpu.run(TINY, after, *flags)["optimizer.step"] == 2


@pytest.mark.parametrize("flags", [(), ("--accumulate", "--optimizer-state=bf16")])
def test_updates_are_in_place_and_take_the_norm_as_one_number(tmp_path, flags):
    source = source_file(LLAMA, tmp_path)
    text = run("te-translate", "--import-hf-config", source, *ADAMW, *flags).stdout
    passes = ("--te-pipeline", "--mlir-print-ir-after=te-form-kernels")
    kernels = run("te-opt", *passes, stdin=text).stderr
    updates = re.findall(r"call @optimizer_step\w*adamw\w*\((.*?)\)", kernels)
    assert len(updates) >= 20
    assert max(operands.count("%") for operands in updates) <= 11
    copied = re.findall(r"call @optimizer_step_update.* -> (.*)", kernels)
    assert set(copied) <= {"tensor<i32>"}


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current", "block", "mxfp8", "nvfp4"])
def test_the_update_of_a_weight_is_in_place_and_makes_its_copies(tmp_path, recipe):
    config = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    flags = (*ADAMW, "--optimizer-state=bf16")
    text = run("te-translate", "--import-hf-config", source_file(config, tmp_path), *flags).stdout
    passes = (
        f"--te-pipeline=recipe={recipe} reuse-weights",
        "--mlir-print-ir-after=te-form-kernels",
    )
    calls = re.findall(r"call @optimizer_step(\w*)", run("te-opt", *passes, stdin=text).stderr)
    assert not any(name.startswith("_update") for name in calls)
    # There are four GEMMs. A cast that needs the amax of a whole weight has to wait for it.
    casts = ["adamw" in name for name in calls if "quantize" in name]
    assert casts == [recipe not in ("current", "nvfp4")] * 4 * (recipe != "bf16")


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "nvfp4"])
def test_a_resumed_run_equals_an_unbroken_one(cpu, tmp_path, rng, recipe):
    data = write_tokens(tmp_path / "train.bin", rng.integers(VOCABULARY, size=10 * TOKENS))
    flags = (*ADAMW, "--data", data, "--learning-rate=0.01", "--dropout=0.1", "--recipe", recipe)
    unbroken = cpu.run(CONFIGS["gpt2"], None, *flags, "--steps=4")
    first = cpu.run(CONFIGS["gpt2"], None, *flags, "--steps=2")
    resumed = cpu.run(CONFIGS["gpt2"], first, *flags, "--steps=2")
    for name, tensor in unbroken.items():
        assert_identical(resumed[name], tensor, name)


def test_each_step_on_a_file_has_new_dropout(tmp_path):
    data = write_tokens(tmp_path / "train.bin", np.arange(TOKENS + 1))
    source = source_file(CONFIGS["gpt2"], tmp_path)
    for rate, different in ((0, 1), (0.5, 3)):
        losses = read_losses(source, *WHOLE, "--data", data, "--steps=3", "--dropout", rate)
        assert len(set(losses)) == different


@pytest.mark.parametrize("recipe", ["bf16", "delayed", "current", "block", "mxfp8", "nvfp4"])
def test_weights_that_the_optimizer_casts_are_those_that_a_step_would(cpu, recipe):
    flags = (*ADAMW, "--recipe", recipe, "--learning-rate=0.01", "--steps=3")
    flags += ("--quantize-head",) * (recipe != "bf16")
    reused = cpu.run(EXPERTS, None, *flags)
    plain = cpu.run(EXPERTS, None, *flags, "--reuse-weights=false")
    assert {"prepared_weight" in name for name in reused.keys() - plain.keys()} == {True}
    # The optimizer has recorded the amaxes of the next step's weights.
    for name in plain.keys() - {"amax_history"}:
        assert_identical(reused[name], plain[name], name)


@pytest.mark.gpu
def test_updates_on_side_streams_are_those_of_the_interpreter(cpu, tmp_path):
    config = LLAMA | {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3}
    flags = (*ADAMW, "--recipe=delayed")
    commands = compile_program(config, tmp_path, *flags)[1]["commands"]
    assert len({each["stream"] for each in commands if each["entry"] == "optimizer_step"}) > 2
    flags += ("--fill-missing", "--entries=optimizer_step")
    rate = {"learning_rate": np.float32(0.01)}
    actual, expected = (each.run(config, rate, *flags) for each in (Backend("cuda", tmp_path), cpu))
    for name in expected:
        if name.startswith((*STATE, "amax_history")):
            assert_close(actual[name], expected[name], 1e-3, name)
        elif "prepared_weight" in name and expected[name].itemsize == 1:
            assert (actual[name].view(np.uint8) != expected[name].view(np.uint8)).mean() < 0.01, (
                name
            )


def test_statistics_follow_the_weights_that_the_optimizer_casts(cpu):
    flags = (*ADAMW, "--recipe=current", "--learning-rate=0.01", "--stats")
    reused, plain = (cpu.run(TINY, None, *flags, f"--reuse-weights={each}") for each in SWITCH)
    assert {name for name in reused if name.startswith("stats.")} <= plain.keys()
    name = "model.layers.0.mlp.down_proj.weight"
    assert reused[f"stats.{name}.amax"] == abs(reused[name]).max() != plain[f"stats.{name}.amax"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["delayed", "block"])
def test_kernels_cast_the_weights_that_they_update(kernel_backend, cpu, recipe):
    """Under delayed scaling the slots are cold, so the update in place is rehearsed."""
    flags = (*ADAMW, "--recipe", recipe, "--optimizer-state=bf16", "--fill-missing")
    step, rate = "--entries=optimizer_step", {"learning_rate": np.float32(0.01)}
    # The codes of these experts have no padding, whose bytes would be unspecified.
    config = EXPERTS | {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 2}
    actual, expected = (each.run(config, rate, *flags, step) for each in (kernel_backend, cpu))
    weights = {name: each for name, each in actual.items() if name.startswith(("model.", "lm_"))}
    weights = {name: each for name, each in weights.items() if "prepared_weight" not in name}
    for name, weight in weights.items():
        # The root and the quotient are approximate, so a few roundings may go the other way.
        assert (weight != expected[name]).mean() < 0.02, name
    for name, codes in cpu.run(config, weights, *flags, "--entries=quantize_weights").items():
        if "prepared_weight" in name:
            assert_identical(actual[name], codes, name)


def test_a_gemm_sums_the_squares_of_its_gradient_and_stays_in_its_place(tmp_path):
    source = source_file(LLAMA | {"hidden_size": 256, "intermediate_size": 256}, tmp_path)
    text = run("te-translate", "--import-hf-config", source, *ADAMW, "--fuse-grad-norm").stdout
    passes = ("--te-pipeline=gemms=fused", "--mlir-print-ir-after=te-generate-gemms")
    kernels = run("te-opt", *passes, stdin=text).stderr
    assert not re.search(r"call @optimizer_step\w*grad_norm", kernels)
    calls = re.findall(r"call @model_layers_(\d)\w*_(dgrad|wgrad_grad_norm)", kernels)
    assert [block for block, _ in calls] == sorted((block for block, _ in calls), reverse=True)
    assert calls.count(("0", "wgrad_grad_norm")) == 7


def test_the_backward_pass_can_take_the_norm(cpu):
    flags = (*ADAMW, "--learning-rate=0.01", "--steps=2", "--max-grad-norm=0.1")
    fused, plain = (cpu.run(EXPERTS, None, *flags, f"--fuse-grad-norm={each}") for each in SWITCH)
    for name, tensor in plain.items():
        assert_identical(fused[name], tensor, name)
    passes = cpu.run(EXPERTS, None, *ADAMW, "--fuse-grad-norm", "--entries=forward,backward")
    squares = [(each.astype(float) ** 2).sum() for name, each in passes.items() if "grad." in name]
    assert passes["grad_norm"] == pytest.approx(sum(squares) ** 0.5, rel=1e-5)


def test_fp32_gradients(cpu):
    name = "model.embed_tokens.weight"
    flags = ("--learning-rate=0.01", "--max-grad-norm=0", "--fp32-gradients", name)
    actual = cpu.run(TINY, None, *ADAMW, *flags)
    assert actual[f"grad.{name}"].dtype == np.float32
    assert_close(actual[f"exp_avg.{name}"], actual[f"grad.{name}"] / 10, 1e-6)


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, np.uint16), (20240801, np.uint32)])
def test_files_with_a_header(tmp_path, rng, magic, dtype):
    tokens = rng.integers(VOCABULARY, size=2 * TOKENS + 1)
    command = (source_file(TINY, tmp_path), *WHOLE, "--steps=2", "--entries=forward", "--data")
    expected = read_losses(*command, write_tokens(tmp_path / "plain.bin", tokens))
    assert len(set(expected)) == 2
    assert read_losses(*command, write_tokens(tmp_path / "a.bin", tokens, magic, dtype)) == expected


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (np.r_[:60, VOCABULARY, :20].astype(np.uint16).tobytes(), "token 60 of .* is 101, but the"),
        (bytes(2 * TOKENS), "has 24 tokens, but a batch with its labels takes 25"),
        (bytes(101), "odd number of bytes"),
        (np.r_[20240520, 1, 99, :300].astype(np.int32).tobytes(), "header promises 99 tokens"),
        (np.int32(20240520).tobytes(), "ends before its header"),
        (b"\x93NUMPY" + bytes(200), "is a NumPy file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("Größer als gedacht.\n".encode() * 20, "is text; tokenize it"),
        (np.arange(100, dtype=np.int32).tobytes(), "tokens of more than 16 bits"),
        (("a" * 200).encode("utf-16"), "is text in UTF-16"),
    ],
    ids=["token", "short", "odd", "cut", "header", "numpy", "pointer", "text", "wide", "utf-16"],
)
def test_a_bad_file_is_refused_before_the_first_step(tmp_path, contents, message):
    (data := tmp_path / "train.bin").write_bytes(contents)
    flags = (*WHOLE, "--device=cpu", "--steps=3", "--data", data)
    result = run("te-run", source_file(TINY, tmp_path), *flags, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.search(message, result.stderr)


def test_a_large_vocabulary_needs_wide_tokens(tmp_path):
    """Cut to 16 bits, its tokens would all be valid ones."""
    source = source_file(TINY | {"vocab_size": 2**16 + 1, "hidden_size": 8}, tmp_path)
    command = (source, *WHOLE, "--entries=forward", "--data", tmp_path / "train.bin")
    write_tokens(command[-1], np.arange(TOKENS + 1))
    assert "cannot hold a vocabulary of 65537" in error_of("te-run", *command, "--device=cpu")
    write_tokens(command[-1], 2**16 - np.arange(TOKENS + 1), 20240801, np.uint32)
    assert read_losses(*command)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer=sgd", "--optimizer takes adamw"),
        ("--optimizer=adamw", "the optimizer needs --learning-rate"),
        ("--optimizer=adamw --inference", "--optimizer cannot go with --inference"),
        ("--optimizer=adamw --adam-beta2=1", "must be below 1"),
        ("--optimizer=adamw --adam-epsilon=0", "--adam-epsilon must be positive"),
        ("--optimizer=adamw --whole-model=false", "--optimizer needs --whole-model"),
        ("--weight-decay=0.1", "--weight-decay needs --optimizer adamw"),
        ("--accumulate", "--accumulate needs --optimizer adamw"),
        ("--optimizer-state=fp32", "--optimizer-state needs --optimizer adamw"),
        ("--optimizer=adamw --optimizer-state=fp8", "takes fp32 or bf16"),
        ("--learning-rate=0.1", "only if it is compiled with --optimizer adamw"),
        ("--data=train.bin --inference", "--data needs a loss"),
        ("--data=train.bin --documents=2", "--data knows no documents"),
        ("--data=train.bin --whole-model=false", "--data needs a program that was imported"),
        ("--data=train.bin --outputs=train.bin", "must be different files"),
        ("--data=train.bin --inputs=batch.safetensors", "both --inputs and --data give 'tokens'"),
        ("--data=missing.bin", "cannot read missing.bin"),
    ],
)
def test_refusals(tmp_path, rng, flags, message):
    write_tokens(tmp_path / "train.bin", np.arange(50))
    save(tmp_path / "batch.safetensors", draw_batch(rng))
    command = (source_file(TINY, tmp_path), *WHOLE, "--device=cpu", *flags.split())
    assert message in error_of("te-run", *command, cwd=tmp_path)
