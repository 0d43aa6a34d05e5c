"""te-shard: what several interpreted ranks compute agrees with what one does."""

import functools

import numpy as np
import pytest

from harness import (
    BF16,
    Backend,
    assert_close,
    assert_identical,
    error_of,
    normal,
    relative_error,
    run,
    source_file,
)
from program_builder import Program, Type
from rank_programs import LLAMA, QWEN, RECIPES, SP

MODELS = {
    "llama": (LLAMA, "--batch", 2, "--seq", 128),
    "gpt2": ({"model_type": "gpt2", "n_embd": 64, "n_head": 8}, "--seq", 128, "--dropout", 0),
    "qwen": (QWEN, "--batch", 8, "--seq", 16),
}
# Each rank's term of a sum is rounded to BF16, by up to 2^-9, in each of a block's four sums.
BF16_SUMS = 4 * 2**-9


@pytest.fixture(scope="module")
def step(tmp_path_factory):
    """Runs a model on seeded inputs. The second step has scales that the first one recorded."""
    cpu = Backend("cpu", tmp_path_factory.mktemp("sharding"))

    @functools.cache
    def run_step(model, recipe, *flags):
        config, *bounds = MODELS[model]
        steps = ("--steps", 2) if recipe == "delayed" else ()
        return cpu.run(config, None, *bounds, "--recipe", recipe, *steps, *flags)

    return run_step


def assert_agrees(step, model, recipe, *flags):
    """A shard may have other scales than the whole, and a rounded sum moves some codes. So the
    measure is the recipe's own error: sharding adds little to it, and independent roundings of
    that size are at most its root of two apart."""
    exact, whole, sharded = step(model, "bf16"), step(model, recipe), step(model, recipe, *flags)
    assert sharded.keys() - {"dropped_rows"} == whole.keys()
    for name in exact:
        noise = relative_error(whole[name], exact[name])
        assert_close(sharded[name], exact[name], 1.3 * noise + BF16_SUMS, name)
        assert_close(sharded[name], whole[name], 1.5 * noise + BF16_SUMS, name)
    return sharded


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_tensor_and_sequence_parallel_block(step, ranks, recipe):
    for flags in [("--tp", ranks), ("--tp", ranks, SP)]:
        sharded = assert_agrees(step, "llama", recipe, *flags)
        if recipe == "delayed":
            # Amaxes of gradients move with their E5M2 inputs, by up to a code.
            np.testing.assert_allclose(sharded["scale"], step("llama", recipe)["scale"], rtol=0.125)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_context_parallel_block(step, ranks, recipe):
    assert_agrees(step, "llama", recipe, "--cp", ranks)
    # These two scale a rank's rows by their own amax, and so does a cold slot.
    if recipe not in ("current", "nvfp4"):
        flags = ("--te-exact",) if recipe == "delayed" else ()
        sharded = step("llama", recipe, "--cp", ranks, *flags)
        assert_close(sharded["y"], step("llama", recipe, *flags)["y"], 1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_expert_parallel_block(step, ranks, recipe):
    sharded = assert_agrees(step, "qwen", recipe, "--ep", ranks)
    assert sharded["dropped_rows"].tolist() == [0]


@pytest.mark.parametrize(
    ("model", "recipe", "flags"),
    [
        ("gpt2", "bf16", ("--tp", 4)),
        ("gpt2", "bf16", ("--tp", 2, SP, "--cp", 4)),
        ("gpt2", "mxfp8", ("--tp", 4, SP)),
        ("llama", "bf16", ("--tp", 2, "--cp", 2)),
        ("llama", "delayed", ("--tp", 4, SP, "--cp", 2)),
        ("qwen", "bf16", ("--tp", 2, SP, "--cp", 2, "--ep", 2)),
    ],
)
def test_biases_and_several_groups(step, model, recipe, flags):
    assert_agrees(step, model, recipe, *flags)


@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
def test_options_change_no_result(step, recipe):
    flags = ("llama", recipe, "--tp", 2, SP)
    expected = step(*flags)
    for option in ["--inference", "--save=minimal", "--reuse-weights", "--stats"]:
        actual = step(*flags, option)
        for name in ["y"] if option == "--inference" else expected:
            assert_identical(actual[name], expected[name], f"{name} with {option}")
    assert actual.keys() == step("llama", recipe, "--stats").keys()


def test_fp32_gradients_are_summed_unrounded(step):
    name = "self_attn.o_proj.weight"
    flags = ("llama", "bf16", "--fp32-gradients", name)
    assert_close(step(*flags, "--cp", 4)[f"grad.{name}"], step(*flags)[f"grad.{name}"], 1e-4)


@pytest.mark.parametrize("recipe", RECIPES[1:])
@pytest.mark.parametrize("rows", [128, 24], ids=["whole-blocks", "cut-blocks"])
def test_a_gather_changes_no_code(cpu, rng, recipe, rows):
    """One rank's tokens are far larger than the others', so its amax has to reach them."""
    p = Program(seq=4 * rows)
    x = p.input("x", ["seq", 128], "f32")
    w = p.parameter("w", [512, 128], "f32")
    p.output("y", p.op("dense $, $ contract [1] x [1]", [x, w], x.type.with_columns(512)))
    inputs = p.draw(rng, {}, gradients=True)
    inputs["x"][2 * rows : 3 * rows] *= 7
    # What is not gathered is scaled by each rank alone, and here alike.
    inputs["w"] = np.tile(inputs["w"][:128], (4, 1)) * rng.choice(np.float32([-1, 1]), (512, 128))
    inputs["grad.y"] = np.tile(inputs["grad.y"][:, :128], 4)
    flags = ("--recipe", recipe, *(["--stochastic-rounding=false"] * (recipe == "nvfp4")))
    whole, sharded = cpu.run(p.text, inputs, *flags), cpu.run(p.text, inputs, *flags, "--tp", 4, SP)
    for name in whole:
        assert_close(sharded[name], whole[name], 1e-6, name)


@pytest.mark.parametrize("tokens", [("batch", "seq"), ("seq", "batch"), (3, 8), (24,)], ids=str)
@pytest.mark.parametrize("flags", [("--tp", 4), ("--tp", 4, SP), ("--tp", 2, SP, "--cp", 2)])
def test_any_leading_dimensions(cpu, rng, tokens, flags):
    """A gated MLP with a [width, 2, inner] kernel, whose hidden rows are a result too."""
    p = Program(batch=3, seq=8)
    x, last = p.input("x", [*tokens, 6], "f32"), len(tokens)
    up, bias = p.parameter("up", [6, 2, 8], "f32"), p.parameter("bias", [2, 8], "f32")
    down = p.parameter("down", [8, 6], "f32")
    halves = Type((*tokens, 2, 8), "f32")
    wide = p.op(f"dense @ contract [{last}] x [0]", [x, up, bias], halves)
    wide = p.op("reshape $", [wide], x.type.with_columns(16))
    hidden = p.op("activation swiglu $", [wide], x.type.with_columns(8))
    p.output("hidden", hidden)
    branch = p.op(f"dense @ contract [{last}] x [0]", [hidden, down], x.type)
    p.output("y", p.op("add $, $", [x, branch], x.type))
    inputs = p.draw(rng, {}, gradients=True)
    whole, sharded = cpu.run(p.text, inputs), cpu.run(p.text, inputs, *flags)
    for name in whole:
        assert_close(sharded[name], whole[name], 1e-6, name)


@pytest.mark.parametrize("flags", [("--tp", 2), ("--cp", 2), ("--tp", 2, "--cp", 2)])
def test_padded_cross_attention(cpu, rng, flags):
    p = Program()
    query, key = p.input("q", [3, 4, 32], "f32"), p.input("k", [3, 10, 16], "f32")
    operands = [query, key, p.input("v", [3, 10, 16], "f32")]
    operands += [p.constant("ql", [4, 1, 3], "i32"), p.constant("kl", [10, 6, 2], "i32")]
    syntax = "attention $, $, $ lengths $, $ <heads = 8, kv_heads = 4>"
    p.output("y", p.op(syntax, operands, query.type, Type((3, 8, 4), "f32"))[0])
    inputs = p.draw(rng, {}, gradients=True)
    whole, sharded = cpu.run(p.text, inputs), cpu.run(p.text, inputs, *flags)
    for name in whole:
        assert_close(sharded[name], whole[name], 1e-6, name)


@pytest.mark.parametrize(("offset", "columns"), [(0, 16), (8, 24)])
def test_heads_stay_whole_if_their_result_is_cut(cpu, rng, offset, columns):
    p = Program()
    x = p.input("x", [1, 4, 8], "f32")

    def dense(value, name, width):
        weight = p.parameter(name, [width, value.type.shape[-1]], "f32", 0.3)
        return p.op("dense $, $ contract [2] x [1]", [value, weight], x.type.with_columns(width))

    operands = [dense(x, name, width) for name, width in [("q", 32), ("k", 16), ("v", 16)]]
    syntax = "attention @ <heads = 8, kv_heads = 4>"
    heads = p.op(syntax, operands, operands[0].type, Type((1, 8, 4), "f32"))[0]
    cut = p.op(f"slice $ axis 2 from {offset}", [heads], x.type.with_columns(columns))
    p.output("y", dense(cut, "out", 8))
    inputs = p.draw(rng, {}, gradients=True)
    whole, sharded = cpu.run(p.text, inputs), cpu.run(p.text, inputs, "--tp", 2)
    for name in whole:
        assert_close(sharded[name], whole[name], 1e-6, name)


def test_each_rank_drops_other_elements(cpu):
    p = Program()
    x, seed = p.input("x", [4 * 64, 64], "f32"), p.input("seed", [2], "i64")
    p.output("y", p.op("dropout $, $ {rate = 0.5 : f32}", [x, seed], x.type))
    ones = np.ones(x.type.shape, np.float32)
    inputs = {"x": ones, "grad.y": ones, "seed": np.int64([5, 0])}
    actual = cpu.run(p.text, inputs, "--tp", 2, SP, "--cp", 2)
    assert_identical(actual["grad.x"], actual["y"])
    masks = actual["y"].reshape(4, -1) != 0
    # Six standard deviations of 4096 fair draws.
    assert np.abs(masks.mean(1) - 0.5).max() < 0.047
    agreement = (masks[:, None] == masks).mean(2)[np.triu_indices(4, 1)]
    assert np.abs(agreement - 0.5).max() < 0.047


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        # Each rank has 8 tokens and room for 4 rows to each. Its last expert loses its last first.
        (("--ep", 2, "--expert-capacity", 1), [0, 1, 2, 5, 6, 7, 8, 9, 10, 11]),
        # The last two ranks send all their rows to one.
        (("--ep", 4, "--expert-capacity", 2), [0, 1, 2, 4, 5, 6, 7, 8, 9, 12, 13]),
        (("--ep", 4), range(16)),
    ],
)
def test_rows_are_dropped_and_counted_only_past_a_given_capacity(cpu, rng, flags, kept):
    """Expert e multiplies by e + 1."""
    p = Program()
    x, experts = p.input("x", [16, 4], "bf16"), p.input("experts", [16, 1], "i32")
    kernel = p.parameter("kernel", [4, 4, 4], "bf16")
    rows, sizes = p.op("sort_by_expert $", [experts], experts.type, Type((4,), "i32"))
    permuted = p.op("permute @", [x, rows], Type((16, 1, 4), "bf16"))
    product = p.op("grouped_dense $, $ groups $", [permuted, kernel, sizes], permuted.type)
    p.output("y", p.op("unpermute @", [product, rows], x.type))

    chosen = np.int32([1, 1, 0, 1, 1, 0, 3, 2, *[3] * 8])[:, None]
    kept = np.isin(np.arange(16), kept)[:, None]
    inputs = {"x": normal(rng, (16, 4)), "grad.y": normal(rng, (16, 4)), "experts": chosen}
    inputs["kernel"] = (np.arange(1, 5)[:, None, None] * np.eye(4)).astype(BF16)
    actual = cpu.run(p.text, inputs, *flags)
    assert actual["dropped_rows"].tolist() == [16 - kept.sum()]
    for result, operand in [("y", "x"), ("grad.x", "grad.y")]:
        expected = inputs[operand].astype(np.float32) * (chosen + 1) * kept
        np.testing.assert_array_equal(actual[result], expected.astype(BF16))


def test_te_run_tells_of_dropped_rows(cpu, tmp_path):
    flags = ("--batch", 2, "--seq", 8, "--ep", 2, "--expert-capacity")
    command = (*cpu.command, source_file(QWEN, tmp_path), *flags)
    dropped = cpu.run(QWEN, None, *flags, 0.5)["dropped_rows"].item()
    assert dropped >= 16
    assert f"note: {dropped} rows found no room" in run(*command, 0.5).stderr
    assert "no room" not in run(*command, 2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ("--tp", 3),
            '"self_attn.q_proj.weight" over the 3 ranks of "tp": its dimension 0 has 256',
        ),
        (("--cp", 16), "dimension 2 of its key has 8 heads"),
        ((SP,), "--sequence-parallel needs --tp 2 or more"),
        (("--expert-capacity", 2), "--expert-capacity needs --ep 2 or more"),
        (("--tp", 2, "--nccl-sms", 132), "--nccl-sms takes a whole number from 0 to 64"),
        (("--tp", 2, "--nccl-sms", 8, "--overlap", "never"), "no effect with --overlap never"),
        (("--tp", 5000), "--tp takes a whole number from 1 to 4096"),
    ],
)
def test_refusals(tmp_path, flags, message):
    artifact = tmp_path / "block.tem"
    assert message in error_of("te-compile", source_file(LLAMA, tmp_path), "-o", artifact, *flags)
    assert not artifact.exists()
