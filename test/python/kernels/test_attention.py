"""The interpreter's attention against PyTorch, and the kernels against the interpreter."""

import dataclasses

import numpy as np
import pytest

from attention_cases import CASES, Case, draw_case
from harness import (
    BF16,
    MODELS,
    Backend,
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    save,
    source_file,
)
from harness.spills import assert_no_spills

GENERATED = ("--attention", "generated")
# The probabilities and their gradient are rounded to 16 bits for the tensor cores.
TOLERANCES = {"bf16": 8e-3, "f16": 1e-3, "f32": 1e-5}


def assert_agrees(backend, cpu, rng, case, *flags):
    inputs = case.draw(rng)
    actual, expected = backend.run(case.text, inputs, *flags), cpu.run(case.text, inputs)
    # The gradient of a score that takes the whole weight is a difference that cancels.
    noise = 1e-2 * np.abs(np.float32(expected["grad.v"])).max(initial=0)
    for name in expected:
        if np.abs(np.float32(expected[name])).max(initial=0) > noise:
            tolerance = TOLERANCES["bf16" if expected[name].dtype == BF16 else case.dtype]
            assert_close(actual[name], expected[name], tolerance, name)
        else:
            assert np.abs(np.float32(actual[name])).max(initial=0) <= 2 * noise, name
    for name, side in (("y", 0), ("grad.q", 0), ("grad.k", 1), ("grad.v", 1)):
        assert not actual[name][case.mark_padding(side)].any(), name


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.dropout])
def test_the_interpreter(cpu, rng, name):
    case = dataclasses.replace(CASES[name], dtype="f32")
    inputs = case.draw(rng)
    actual = cpu.run(case.text, inputs)
    for key, expected in case.attend(inputs).items():
        assert_close(actual[key], expected, 4e-3 if actual[key].dtype == BF16 else 1e-5, key)


@pytest.mark.parametrize("name", CASES)
def test_generated(kernel_backend, cpu, rng, name):
    assert_agrees(kernel_backend, cpu, rng, CASES[name], *GENERATED, "--require-native")


@pytest.mark.parametrize(
    "name", ["causal", "band", "padded", "packed", "packed with gaps", "islands", "wide islands"]
)
def test_in_a_fixed_order(kernel_backend, cpu, rng, name):
    assert_agrees(kernel_backend, cpu, rng, CASES[name], *GENERATED, "--deterministic")


@pytest.mark.parametrize("seed", range(12))
def test_random_cases(kernel_backend, cpu, rng, seed):
    flags = ["--deterministic"] * (seed % 2)
    assert_agrees(kernel_backend, cpu, rng, draw_case(seed), *GENERATED, *flags)


@pytest.mark.parametrize(
    "name",
    [
        *("packed with gaps", "log-sum-exp", "packed dropout", "soft cap", "boolean mask"),
        *("packed islands", "trained bias", "mask for each head"),
    ],
)
def test_generic(kernel_backend, cpu, rng, name):
    case = dataclasses.replace(CASES[name], size=3, value_size=5, dtype="f32")
    assert_agrees(kernel_backend, cpu, rng, case)


@pytest.mark.parametrize("sizes", [(70, 300), (257, 64)])
def test_generic_with_several_sweeps(kernel_backend, cpu, rng, sizes):
    case = Case(1, 70, 100, 2, 1, *sizes, dtype="f32", regions="alibi", trained=True)
    assert_agrees(kernel_backend, cpu, rng, case)


@pytest.mark.parametrize("flags", [GENERATED, ("--attention", "library")])
def test_hidden_tiles_are_not_read(kernel_backend, cpu, rng, flags):
    """A product would turn the NaNs of a tile that is only masked into NaNs of the results."""
    case = Case(1, 128, 896, 1, 1, bottom_right=True, regions="islands")
    inputs = case.draw(rng)
    expected = cpu.run(case.text, inputs)
    inputs["k"][:, 128:640] = inputs["v"][:, 128:640] = np.nan
    actual = kernel_backend.run(case.text, inputs, *flags)
    for name in expected:
        assert_close(actual[name], expected[name], TOLERANCES["bf16"], name)


@pytest.mark.parametrize("runner", ["auto", "library"])
@pytest.mark.parametrize(
    ("change", "flags"),
    [({"dropout": 0.1}, ()), ({"dropout": 0.1, "lengths": ((5,), (0,))}, ("--inference",))],
    ids=["dropout", "padding"],
)
def test_a_log_sum_exp_in_use_leaves_cudnn(tmp_path, change, flags, runner):
    """Its dropout mask would not be the backward pass's, and it defines no padding's statistics."""
    text = Case(log_sum_exp=True, **change).text
    report = compile_program(text, tmp_path, "--attention", runner, *flags)[1]
    assert "attention" not in {command["kind"] for command in report["commands"]}


def test_foreign_settings_are_refused(tmp_path):
    text = Case().text.replace("window_right = 0>", "window_right = 0> {te_kernel.generated = {}}")
    message = error_of("te-compile", source_file(text, tmp_path), "-o", tmp_path / "a.tem")
    assert "that te-choose-attention did not write" in message


def test_a_very_low_score_hides_its_key(backend, rng):
    """Its log-sum-exp would lose the number of keys, which would multiply the gradients."""
    case = Case(1, 70, 70, 1, 1, window=(-1, -1), regions="bias")
    inputs = case.draw(rng)
    inputs["capture0"][:] = -1e9
    assert not any(each.any() for each in backend.run(case.text, inputs).values())


def test_a_few_queries_split_their_keys(tmp_path):
    def list_kernels(case):
        report = compile_program(case.text, tmp_path, *GENERATED, "--inference")[1]
        return {command.get("symbol") for command in report["commands"]}

    assert "attention_merge" in list_kernels(CASES["split keys"])
    assert "attention_merge" not in list_kernels(CASES["one query"])


@pytest.mark.parametrize(
    ("size", "flags", "is_cudnn"),
    [(64, (), False), (80, (), True), (80, ["--deterministic"], False)],
)
def test_the_default_choice(tmp_path, size, flags, is_cudnn):
    report = compile_program(Case(size=size, value_size=size).text, tmp_path, *flags)[1]
    assert ("attention" in {command["kind"] for command in report["commands"]}) == is_cudnn


@pytest.mark.parametrize(("target", "observed"), [("sm_90a", False), ("sm_89", True)])
def test_a_forward_pass_alone_draws_the_mask_of_training(tmp_path, target, observed):
    """A reentrant checkpoint runs one program and then the other."""
    text = Case(size=32, value_size=32, dropout=0.1, log_sum_exp=observed).text
    report = compile_program(text, tmp_path, "--inference", "--target", target)[1]
    assert "attention" not in {command["kind"] for command in report["commands"]}


def test_few_kv_heads_are_repeated(tmp_path):
    def count_launches(heads):
        report = compile_program(Case(heads=heads, kv_heads=1).text, tmp_path)[1]
        return sum(command["entry"] == "backward" for command in report["commands"])

    assert count_launches(8) > count_launches(2)


def test_a_maximum_that_keeps_rising(kernel_backend, cpu, rng):
    """Keys are taken from the last on, so each tile has far larger scores than the one before."""
    case = Case(1, 64, 640, 1, 1, window=(-1, -1))
    inputs = case.draw(rng)
    inputs["q"][..., 0], inputs["k"][..., 0] = 16, np.linspace(20, -30, 640)
    actual, expected = kernel_backend.run(case.text, inputs, *GENERATED), cpu.run(case.text, inputs)
    for name in ("y", "grad.v"):
        assert_close(actual[name], expected[name], TOLERANCES["bf16"], name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"size": 128, "value_size": 128, "regions": "documents"},
        {"size": 192, "value_size": 128, "regions": "islands"},
        {"offsets": ((900, 901, 4000, 7990),) * 2},
    ],
    ids=["causal", "documents", "wide islands", "packed"],
)
def test_a_deterministic_gradient_repeats(tmp_path, rng, change):
    """There are more tiles than multiprocessors, so they wait for each other."""
    case, gpu = Case(4, 2000, 2000, 8, 4, **change), Backend("cuda", tmp_path)
    artifact, inputs = (
        compile_program(case.text, tmp_path, *GENERATED, "--deterministic")[0],
        case.draw(rng),
    )
    first, second = (gpu.run(artifact, inputs)["grad.q"] for _ in range(2))
    assert_identical(first, second)
    assert_close(first, gpu.run(case.text, inputs, "--attention", "library")["grad.q"], 8e-3)


def test_offsets_that_fall_fail_the_run(backend, rng, tmp_path):
    case = Case(1, 700, 700, offsets=((600, 100, 700),) * 2)
    inputs = case.draw(rng)
    flags = ("--inputs", save(tmp_path / "inputs.safetensors", inputs))
    message = error_of(*backend.command, source_file(case.text, tmp_path), *flags)
    assert ("fall from 600 to 100" if backend.name == "cpu" else "error_flags is 2") in message


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("causal", "small heads", "packed", "packed with gaps", "packed dropout", "soft cap"),
        *("dropout", "documents", "192 and 128", "256 with dropout", "split keys"),
    ],
)
def test_no_spills(tmp_path, name):
    assert_no_spills(compile_program(CASES[name].text, tmp_path, *GENERATED, "--deterministic")[1])


@pytest.mark.slow
def test_a_block_copies_nothing_around_attention(tmp_path):
    flags = ("--batch", 2, "--seq", 4096, "--documents", 64, "--recipe", "delayed")
    report = compile_program(MODELS / "llama-3-8b.json", tmp_path, *flags, "--require-native")[1]
    assert_no_spills(report)
    fused = [set(command["fused_ops"]) for command in report["commands"]]
    assert not any(ops <= {"copy", "convert"} for ops in fused if ops)
    assert any({"convert", "rope"} <= ops or {"convert", "rope_grad"} <= ops for ops in fused)


def test_a_config_with_heads_of_100(tmp_path):
    config = {"model_type": "llama", "hidden_size": 800, "intermediate_size": 256}
    report = compile_program(config | {"num_attention_heads": 8}, tmp_path, "--require-native")[1]
    assert {"attention", "attention_grad"} <= {
        command.get("symbol") for command in report["commands"]
    }


@pytest.mark.parametrize(
    "text", ["cudnn", "library,stages=2", "generated,stages=9", "generated,x=1"]
)
def test_a_bad_choice_is_refused(tmp_path, text):
    source = source_file(Case().text, tmp_path)
    assert "--attention " in error_of(
        "te-compile", source, "-o", tmp_path / "a.tem", "--attention", text
    )


def test_what_cannot_be_generated_is_a_remark(tmp_path):
    report = compile_program(Case().text, tmp_path, *GENERATED, "--target", "sm_89")[1]
    assert (
        "attention is not generated: the kernels are for sm_90a" in report["remarks"][0]["message"]
    )
