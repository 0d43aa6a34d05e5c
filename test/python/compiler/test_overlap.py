"""te-overlap-collectives: rings and started collectives give what plain ones do."""

import re

import pytest

from harness import (
    MODELS,
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    run,
    source_file,
)
from program_builder import Program
from rank_programs import LLAMA, QWEN, RECIPES, SP

LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "head_dim": 128,
}


def mlp(tokens, width, inner, dtype, **bounds):
    p = Program(**bounds)
    x, contract = p.input("x", [*tokens, width], dtype), f"contract [{len(tokens)}] x [1]"
    up = [p.parameter("up", [inner, width], dtype, 0.1), p.parameter("up_bias", [inner], dtype)]
    down = [p.parameter("down", [width, inner], dtype, 0.1), p.parameter("bias", [width], dtype)]
    hidden = p.op(f"dense @ {contract}", [x, *up], x.type.with_columns(inner))
    hidden = p.op("activation gelu $", [hidden], hidden.type)
    p.output("y", p.op(f"dense @ {contract}", [hidden, *down], x.type))
    return p.text


def linear(rows, width):
    p = Program()
    x, w = p.input("x", [rows, width], "bf16"), p.parameter("w", [width, width], "bf16", 0.1)
    p.output("y", p.op("dense $, $ contract [1] x [1]", [x, w], x.type))
    return p.text


def make_plan(source, folder, options):
    """The plan, which has passed the hazard check, and the remarks."""
    path = source_file(source, folder)
    if not isinstance(source, str):
        ir = run("te-translate", "--import-hf-config", path, *options.pop("bounds")).stdout
        path = source_file(ir, folder)
    text = " ".join(f"{name.replace('_', '-')}={value}" for name, value in options.items())
    result = run("te-opt", path, f"--te-pipeline={text}")
    return result.stdout, result.stderr


def count(pattern, plan):
    return len(re.findall(rf"te_plan\.collective\b.*\b{pattern}\b", plan))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_block(cpu, tmp_path, ranks, recipe):
    # The fewest rows that hold whole blocks on each rank.
    rows = {"block": 128, "mxfp8": 32, "nvfp4": 16}.get(recipe, 6)
    bounds = ("--batch", 2, "--seq", rows // 2 * ranks)
    flags = (*bounds, "--recipe", recipe, "--tp", ranks, SP)
    plain, rings = (cpu.run(LLAMA, None, *flags, "--overlap", mode) for mode in ("never", "always"))
    assert rings.keys() == plain.keys()
    # FP32 sums in another order round to another BF16 only next to a tie.
    for name in plain:
        assert_close(rings[name], plain[name], 2**-9, name)

    options = {"bounds": bounds, "recipe": recipe, "tp": ranks, "sequence_parallel": "true"}
    plan, remarks = make_plan(LLAMA, tmp_path, options | {"overlap": "always"})
    # Four rings forward and two backward, whose scatters run beside weight gradients.
    assert count("exchange", plan) == 6 * (ranks - 1)
    assert count("reduce_scatter", plan) == 2
    assert "is not overlapped" not in remarks


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("group", ["tp", "cp", "ep"])
def test_blocks_without_rings(cpu, tmp_path, group, ranks, recipe):
    """Their all-reduces and all-to-alls only move, to run beside other GEMMs."""
    model, bounds = QWEN if group == "ep" else LLAMA, ("--batch", ranks, "--seq", 8)
    flags = (*bounds, "--recipe", recipe, f"--{group}", ranks, "--overlap")
    plain, moved = (cpu.run(model, None, *flags, mode) for mode in ("never", "always"))
    for name in plain:
        assert_identical(moved[name], plain[name], name)
    options = {"bounds": bounds, "recipe": recipe, group: ranks, "overlap": "always"}
    assert "{overlapped" in make_plan(model, tmp_path, options)[0]


@pytest.mark.parametrize("tokens", [("batch", "seq"), ("seq", "batch")], ids="-".join)
@pytest.mark.parametrize("recipe", ["bf16", "current", "block"])
def test_either_dimension_leads(cpu, tokens, recipe):
    source = mlp(tokens, 24, 40, "f32", batch=3, seq=20)
    flags = ("--recipe", recipe, "--tp", 4, SP, "--overlap")
    plain, rings = cpu.run(source, None, *flags, "never"), cpu.run(source, None, *flags, "always")
    for name in plain:
        assert_close(rings[name], plain[name], 1e-6, name)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "rows"), [("delayed", 5), ("block", 128), ("nvfp4", 16)])
def test_kernels_of_rings(tmp_path, recipe, rows):
    source = source_file(mlp([2 * rows], 40, 48, "bf16"), tmp_path)
    flags = ("--recipe", recipe, "--tp", 2, SP, "--overlap", "always")
    run("te-host-run", source, "--device", "host", "--check", *flags)


def test_a_linear_layer_overlaps_or_says_why_not(cpu, tmp_path):
    source = linear(64, 32)
    flags = ("--recipe", "current", "--tp", 2, SP, "--overlap")
    plain, rings = cpu.run(source, None, *flags, "never"), cpu.run(source, None, *flags, "always")
    for name in plain:
        assert_identical(rings[name], plain[name], name)

    options = {"tp": 2, "sequence_parallel": "true"}
    plan, remarks = make_plan(source, tmp_path, options | {"overlap": "always"})
    assert (count("exchange", plan), remarks) == (1, "")
    plan, remarks = make_plan(source, tmp_path, options)
    assert count("exchange", plan) == 0
    assert re.search(r"te.all_gather in @forward is not overlapped: .* \d+ us against \d+", remarks)

    flags = ("--tp", 2, "--overlap", "always", "--inference")
    _, report = compile_program(mlp([8], 8, 16, "bf16"), tmp_path, *flags)
    assert "only an all-gather or a reduce-scatter is cut into a ring" in str(report["remarks"])


def test_a_large_block_forms_rings_only_where_nothing_else_hides(tmp_path):
    options = {"bounds": ("--seq", 8192), "recipe": "delayed", "tp": 8, "sequence_parallel": "true"}
    plan, remarks = make_plan(LLAMA_70B, tmp_path, options | {"te_exact": "true"})
    assert count("exchange", plan) == 4 * 7
    assert "is not overlapped" not in remarks
    # A weight's gradient then hides the amax for a cold slot, and a scatter needs a ring instead.
    plan, remarks = make_plan(LLAMA_70B, tmp_path, options)
    assert count("exchange", plan) == 5 * 7
    assert "is not overlapped" not in remarks


def list_launches(source, folder, options):
    """The labels of the kernels and of the library's GEMMs, without their numbers."""
    plan, _ = make_plan(source, folder, options | {"sequence_parallel": "true"})
    labels = re.findall(r'te_plan\.(?:launch|gemm) "([^"]*)"', plan)
    return [re.sub(r"[_.]\d+$", "", label) for label in labels]


@pytest.mark.parametrize(
    ("recipe", "cast", "last"),
    [
        ("bf16", "", ["backward_join_chunks"]),
        ("current", "_amax", ["forward_join_chunks", "backward_join_chunks"]),
        ("delayed", "_amax_quantize", ["forward_cast_if_cold", "backward_cast_if_cold"]),
        ("block", "_block_quantize", ["backward_join_chunks"]),
    ],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_gemms_of_a_ring_keep_their_epilogues(tmp_path, ranks, recipe, cast, last):
    """The last kernels join the chunks' amaxes and their sums for the bias."""
    source, options = (
        mlp([512], 128, 512, "bf16"),
        {"recipe": recipe, "tp": ranks, "gemms": "fused"},
    )
    plain, rings = (
        list_launches(source, tmp_path, options | {"overlap": mode}) for mode in ("never", "always")
    )
    fused = [label for label in plain if re.fullmatch(r"(up_fprop|down_dgrad)_gelu\w*", label)]
    assert fused[0] == f"up_fprop_gelu{cast}"
    assert [rings.count(label) for label in fused] == [ranks, ranks]
    assert [label for label in rings if re.search("chunks|cold|rehearsal", label)] == last

    def list_apart(labels):
        return [label for label in labels if re.match(r"(for|back)ward_gelu", label)]

    assert list_apart(rings) == list_apart(plain)


def test_a_ring_is_cut_only_for_gemms_that_take_their_chunks(tmp_path):
    def list_readers(recipe):
        options = {"bounds": ("--seq", 8192), "recipe": recipe, "tp": 2, "overlap": "always"}
        labels = list_launches(MODELS / "llama-3-8b.json", tmp_path, options)
        return [label for label in labels if re.search("swiglu|cold|fprop.*rope", label)]

    assert list_readers("delayed") == [
        *["self_attn_qkv_proj_fprop_copy_rope"] * 2,
        *["mlp_gate_up_proj_fprop_swiglu_amax_quantize"] * 2,
        "forward_cast_if_cold",
        *["mlp_down_proj_dgrad_swiglu_grad_amax_quantize"] * 2,
        "backward_cast_if_cold",
    ]
    assert list_readers("block") == [
        "forward_swiglu_block_quantize",
        "backward_swiglu_grad_block_quantize",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--overlap", "always"), "there is nothing to overlap"),
        (("--link-latency", 5), "no effect on a program that is not sharded"),
        (("--tp", 2, "--overlap", "on"), "takes auto, always or never"),
        (("--tp", 2, "--link-bandwidth", 0), "--link-bandwidth takes a positive number"),
    ],
)
def test_refusals(cpu, tmp_path, flags, message):
    assert message in error_of(*cpu.command, source_file(linear(8, 8), tmp_path), *flags)


def test_the_hazard_check_misses_no_removed_wait(tmp_path):
    options = {"recipe": "delayed", "tp": 2, "sequence_parallel": "true", "overlap": "always"}
    plan, _ = make_plan(mlp([32], 16, 32, "bf16"), tmp_path, options)
    run("te-opt", source_file(plan, tmp_path))
    waits = list(re.finditer(r"te_plan\.wait .*", plan))
    assert len(waits) >= 8
    for wait in waits:
        broken = source_file(plan[: wait.start()] + plan[wait.end() :], tmp_path)
        assert re.search("must wait for stream|shares bytes with", error_of("te-opt", broken))
