"""Delayed scaling before a slot has a history: the cast goes by the tensor's own amax."""

import numpy as np
import pytest

from expert_programs import grouped_layer, grouped_mlp
from harness import (
    BF16,
    MODELS,
    PROGRAMS,
    Backend,
    assert_close,
    assert_identical,
    compile_program,
    normal,
)
from rank_programs import LLAMA

LINEAR, MLP = PROGRAMS / "linear.mlir", PROGRAMS / "ragged_mlp.mlir"
DELAYED = ("--recipe", "delayed", "--amax-history", 4)
STATE = ("scale", "amax_history")
FP8_ERROR = 0.08


def far_from_one(rng):
    """A scale of 1 would clip the input, and flush the gradient to zero."""
    return {
        "x": normal(rng, (48, 64), scale=1e3),
        "weight": normal(rng, (96, 64), scale=1e-4),
        "bias": normal(rng, (96,)),
        "grad.y": normal(rng, (48, 96), scale=1e-8),
    }


def state(scale, history):
    return {"scale": np.float32(scale), "amax_history": np.float32(history)}


def assert_same_results(actual, expected):
    for name in expected.keys() - STATE:
        assert_identical(actual[name], expected[name], name)


def test_the_first_step_is_that_of_current_scaling(backend, rng):
    inputs = far_from_one(rng)
    first = backend.run(LINEAR, inputs, *DELAYED)
    assert_same_results(first, backend.run(LINEAR, inputs, "--recipe", "current"))
    for name, exact in backend.run(LINEAR, inputs).items():
        assert_close(first[name], exact, FP8_ERROR, name)


def test_te_exact_casts_with_a_scale_of_one(backend, rng):
    first = backend.run(LINEAR, far_from_one(rng), *DELAYED, "--te-exact")
    assert not first["grad.weight"].any()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--margin 3 --fp8-format e4m3",
        "--save minimal --stats",
        "--reuse-weights --size tokens=5",
        "--inference",
        "--gemms fused",
        "--gemms fused --save minimal --stats",
    ],
)
def test_a_cold_step_equals_a_warm_one_on_the_same_data(backend, flags):
    """Fused, the casts are in norms, activations and the epilogues of GEMMs."""
    flags = (*DELAYED, *flags.split())
    if backend.name == "cpu" and "--gemms" in flags:
        pytest.skip("the interpreter generates no GEMMs")
    cold = backend.run(MLP, None, *flags)
    assert_same_results(cold, backend.run(MLP, None, *flags, "--steps", 2))


def test_evaluation_is_scaled_and_learns_nothing(backend, rng):
    inputs = far_from_one(rng)
    evaluated = backend.run(LINEAR, inputs, *DELAYED, "--no-record", "--steps", 2)
    assert_same_results(evaluated, backend.run(LINEAR, inputs, *DELAYED))
    assert (evaluated["scale"] == 1).all()
    assert not evaluated["amax_history"].any()


@pytest.mark.parametrize(
    ("scale", "history", "is_cold"),
    [
        (1, [7, 0, 0, 0], True),
        (1, [0, 0, 0, np.inf], True),
        (1, [7], True),
        (0, [0, 0, 0, 0], True),
        (np.nan, [0, 1, 1, 1], True),
        (1, [0, 0, 0, 448], False),
        (2, [0, 0, 0, 0], False),
        (2, [0], False),
    ],
)
def test_state_that_was_given_is_used_as_it_is(backend, rng, scale, history, is_cold):
    inputs, flags = far_from_one(rng), ("--recipe", "delayed", "--amax-history", len(history))
    given = inputs | state([scale] * 3, [history] * 3)
    expected = (inputs, "--recipe", "current") if is_cold else (given, *flags, "--te-exact")
    assert_same_results(backend.run(LINEAR, given, *flags), backend.run(LINEAR, *expected))


def test_each_slot_is_cold_or_warm_by_itself(backend, rng):
    inputs = far_from_one(rng)
    warm = backend.run(LINEAR, inputs, *DELAYED, "--margin", 1)
    scale, history = warm["scale"] * 2, warm["amax_history"]
    expected = backend.run(LINEAR, inputs | state(scale * [0.25, 1, 1], history), *DELAYED)
    mixed = state(np.where([True, False, True], scale * [0.25, 1, 1], 1), history * [[1], [0], [1]])
    assert_same_results(backend.run(LINEAR, inputs | mixed, *DELAYED), expected)


@pytest.mark.parametrize("rows", [0, 48])
def test_a_tensor_of_zeros_stays_cold(backend, rng, rows):
    inputs = far_from_one(rng) | {"x": np.zeros((rows, 64), BF16)}
    inputs["grad.y"] = inputs["grad.y"][:rows]
    outputs = backend.run(LINEAR, inputs, *DELAYED)
    assert outputs["scale"][0] == 1
    assert (outputs["y"] == inputs["bias"]).all()
    assert not outputs["grad.weight"].any()


def test_an_expert_is_cold_until_its_first_token(backend, rng):
    program, sizes = grouped_layer(3, 32, 48), [[130, 0, 0], [100, 30, 0]]
    inputs = {
        "x": normal(rng, (130, 32), scale=1e3),
        "w": normal(rng, (3, 32, 48), scale=1e-4),
        "b": normal(rng, (3, 48)),
        "grad.y": normal(rng, (130, 48), scale=1e-8),
    }
    first, second = (inputs | {"sizes": np.int32(each)} for each in sizes)
    learnt = backend.run(program, first, *DELAYED)
    assert (learnt["scale"][:3] == 1).tolist() == [False, True, True]
    outputs = backend.run(program, second | {name: learnt[name] for name in STATE}, *DELAYED)
    exact = backend.run(program, second)
    for expert in (0, 1):
        assert_close(outputs["grad.w"][expert], exact["grad.w"][expert], FP8_ERROR)
    assert not outputs["grad.w"][2].any()


@pytest.mark.parametrize("rules", ["alone", "fused"])
def test_experts_agree_with_the_interpreter(kernel_backend, rules):
    flags = "--size", "rows=300", "--gemms", rules
    kernel_backend.check(grouped_mlp(5, 64), *DELAYED, *flags)


def test_a_gemm_rehearses_for_new_experts_among_warm_ones(kernel_backend, cpu, rng):
    """Their tiles come in pairs: both warm, warm and cold, and both cold."""
    program = grouped_mlp(4, 64)
    inputs = {name: normal(rng, (4, 64, 64)) for name in "wv"} | {
        "x": normal(rng, (400, 64), scale=1e3),
        "b": normal(rng, (4, 64)),
        "grad.y": normal(rng, (400, 64), scale=1e-8),
    }
    learnt = cpu.run(program, inputs | {"sizes": np.int32([300, 0, 0, 0])}, *DELAYED, "--margin", 1)
    inputs |= {"sizes": np.int32([300, 30, 30, 40])} | {name: learnt[name] for name in STATE}
    actual = kernel_backend.run(program, inputs, *DELAYED, "--gemms", "fused")
    expected = cpu.run(program, inputs, *DELAYED)
    for name in ("y", "grad.x"):
        for rows in (slice(300), slice(300, 330), slice(330, 400)):
            assert_close(actual[name][rows], expected[name][rows], 0.03, name)


def test_ranks_that_gather_codes_agree_on_their_scale(cpu, rng):
    flags = "--batch", 2, "--seq", 32
    shape = (2, 32, LLAMA["hidden_size"])
    # Each rank's rows have another size.
    gradient = normal(rng, shape, scale=1e-8) * np.array([1, 32], BF16)[:, None, None]
    inputs = {"grad.y": gradient}
    exact = cpu.run(LLAMA, inputs, *flags, "--fill-missing")
    sharded = cpu.run(
        LLAMA, inputs, *flags, "--fill-missing", *DELAYED, "--tp", 2, "--sequence-parallel"
    )
    for name in exact:
        assert_close(sharded[name], exact[name], 0.2, name)


@pytest.mark.slow
def test_only_a_gemm_that_casts_takes_another_launch(tmp_path):
    def launches(*flags):
        _, report = compile_program(MLP, tmp_path, *DELAYED, *flags)
        return [command["fused_ops"] for command in report["commands"]]

    assert launches() == launches("--te-exact")
    fused = launches("--gemms", "fused")
    casting = [ops for ops in fused if "scaled_gemm" in ops and "quantize" in ops]
    assert fused.count(["rehearsal"]) == len(casting) > 0
    assert [ops for ops in fused if ops != ["rehearsal"]] == launches(
        "--gemms", "fused", "--te-exact"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rules", ["library", "fused"])
def test_more_blocks_than_the_card_holds(tmp_path, rules):
    gpu = Backend("cuda", tmp_path)
    flags = "--batch", 16, "--seq", 1024, "--dropout", 0, "--deterministic", "--gemms", rules
    cold = gpu.run(MODELS / "gpt2.json", None, *flags, *DELAYED)
    assert_same_results(cold, gpu.run(MODELS / "gpt2.json", None, *flags, *DELAYED, "--steps", 2))
