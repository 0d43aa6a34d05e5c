"""Grouped layers under each recipe, and under the compiler's options."""

import numpy as np
import pytest

from expert_programs import (
    RECIPES,
    assert_all_identical,
    draw_layer,
    get_rows,
    grouped_layer,
    grouped_mlp,
)
from expert_reference import assert_groups_match, compute_layer, get_scale
from harness import (
    BF16,
    E4M3,
    E5M2,
    assert_identical,
    compile_program,
    error_of,
    normal,
    relative_error,
    source_file,
)
from harness.casts import F32, MXFP8, round_trip
from harness.tensors import E8M0

# Groups that end inside a run, a block and a tile, with gaps before, between and after them.
SIZES, OFFSETS, ROWS = [37, 0, 300, 128], [3, 40, 45, 345], 480
DEPTH, WIDTH = 256, 144


def draw_uneven_layer(rng, depth=DEPTH, width=WIDTH, transposed=True):
    """Each group has magnitudes of its own, and rows of no group are NaN."""
    inputs = draw_layer(rng, SIZES, ROWS, depth, width, transposed) | {"offsets": np.int32(OFFSETS)}
    factors = np.full((ROWS, 1), np.nan, F32)
    for group, rows in enumerate(get_rows(inputs)):
        factors[rows] = 0.3 * 1.7**group
        inputs["w"][group] *= 0.07 * 1.3**group
    return inputs | {name: (inputs[name] * factors).astype(BF16) for name in ("x", "grad.y")}


def recipe_flags(recipe):
    return ("--recipe", recipe, *(("--steps", 2) if recipe == "delayed" else ()))


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(backend, rng, recipe):
    inputs = draw_uneven_layer(rng)
    source = grouped_layer(4, DEPTH, WIDTH, transposed=True, offsets=True)
    actual = backend.run(source, inputs, *recipe_flags(recipe))
    assert_groups_match(actual, compute_layer(recipe, inputs, transposed=True), inputs)
    if recipe == "delayed":
        groups = get_rows(inputs)
        scales = [
            *(get_scale(inputs["x"][rows], "input") for rows in groups),
            *(get_scale(weight, "weight") for weight in inputs["w"]),
            *(get_scale(inputs["grad.y"][rows], "grad_output") for rows in groups),
        ]
        assert_identical(actual["scale"], np.float32(scales))


def test_an_idle_expert_keeps_its_scales(backend, rng):
    """Its history would otherwise fill with zeros while it waits for tokens."""
    source, flags = grouped_layer(2, 16, 16), ("--recipe", "delayed", "--amax-history", 3)
    inputs = draw_layer(rng, [5, 4], 9, 16, 16)
    busy = backend.run(source, inputs, *flags)
    state = {name: busy[name] for name in ("scale", "amax_history")}
    idle = backend.run(source, inputs | state | {"sizes": np.int32([9, 0])}, *flags, "--steps", 4)
    # The slots are those of the inputs, the weights and the gradients, each for both experts.
    aged = (idle["amax_history"] != state["amax_history"]).any(1)
    assert aged.tolist() == [True, False, True, True, True, False]
    assert_identical(idle["scale"][~aged], state["scale"][~aged])


@pytest.mark.parametrize("recipe", ["bf16", "current", "block"])
def test_awkward_sizes(backend, rng, recipe):
    inputs = draw_uneven_layer(rng, 133, 7, transposed=False)
    actual = backend.run(grouped_layer(4, 133, 7, offsets=True), inputs, "--recipe", recipe)
    assert_groups_match(actual, compute_layer(recipe, inputs), inputs)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["current", "block", "nvfp4"])
def test_plain_kernel(kernel_backend, rng, recipe):
    inputs = draw_uneven_layer(rng)
    source = grouped_layer(4, DEPTH, WIDTH, transposed=True, offsets=True)
    actual = kernel_backend.run(source, inputs, "--recipe", recipe, "--gemms", "library")
    assert_groups_match(actual, compute_layer(recipe, inputs, transposed=True), inputs)


def quantize_rows(x, codes):
    """The parts of rowwise MXFP8, and what they decode to."""
    cast = MXFP8.but(codes=codes)
    decoded = round_trip(np.nan_to_num(x.astype(F32)), cast)
    amaxes = np.abs(np.nan_to_num(x.astype(F32))).reshape(len(x), -1, 32).max(2).clip(1e-9)
    scales = np.exp2(np.ceil(np.log2(amaxes / (448 if codes == E4M3 else 57344))))
    data = np.where(np.isnan(x), np.nan, decoded / scales.repeat(32, 1))
    return {"data": data.astype(codes), "scale_inv": scales.astype(E8M0)}, decoded.astype(BF16)


def draw_rows_of_mxfp8(rng, fp8_format):
    """A layer whose tokens and gradients arrive quantized: its inputs, those decoded, its flags."""
    decoded = draw_uneven_layer(rng, width=160)
    inputs = dict(decoded)
    for name, codes in [("x", E4M3), ("grad.y", E5M2 if fp8_format == "hybrid" else E4M3)]:
        parts, decoded[name] = quantize_rows(inputs.pop(name), codes)
        inputs |= {f"{name}.{part}": value for part, value in parts.items()}
    source = grouped_layer(4, DEPTH, 160, transposed=True, offsets=True)
    flags = ("--recipe", "mxfp8", "--fp8-format", fp8_format, "--row-quantized", "x,grad.y")
    return source, inputs, decoded, flags


@pytest.mark.parametrize("fp8_format", ["e4m3", "hybrid"])
def test_row_quantized(backend, rng, fp8_format):
    source, inputs, decoded, flags = draw_rows_of_mxfp8(rng, fp8_format)
    # Decoded rows come through another rowwise E4M3 cast as they are.
    expected = compute_layer("mxfp8", decoded, transposed=True)
    assert_groups_match(backend.run(source, inputs, *flags), expected, decoded)


@pytest.mark.parametrize(("recipe", "name"), [("block", "x"), ("mxfp8", "w"), ("mxfp8", "z")])
def test_row_quantized_needs_tokens_under_mxfp8(cpu, tmp_path, recipe, name):
    source = source_file(grouped_layer(2, 32, 32), tmp_path)
    error = error_of(*cpu.command, source, "--recipe", recipe, "--row-quantized", name)
    assert f"row-quantized names '{name}', but that must be an argument that a grouped" in error


def mark_weights(source):
    for name in "wv":
        source = source.replace(f'"{name}"', f'"{name}", te.role = #te.role<parameter>')
    return source


@pytest.mark.parametrize("recipe", RECIPES)
def test_options_change_no_result(cpu, rng, recipe):
    source = mark_weights(grouped_mlp(4, 48))
    inputs = draw_layer(rng, SIZES, ROWS, 48, 48) | {"v": normal(rng, (4, 48, 48))}
    expected = cpu.run(source, inputs, "--recipe", recipe)
    for flags in [("--save", "minimal"), ("--reuse-weights",), ("--stats",)][
        : 2 + (recipe != "bf16")
    ]:
        actual = cpu.run(source, inputs, "--recipe", recipe, *flags)
        assert_all_identical({name: actual[name] for name in expected}, expected)
    del inputs["grad.y"]
    actual = cpu.run(source, inputs, "--recipe", recipe, "--inference")
    assert_identical(actual["y"], expected["y"])
    assert any("prepared_weight" in name for name in actual) == (recipe != "bf16")


@pytest.mark.parametrize(
    "flags",
    [
        ("--recipe", "delayed", "--reuse-weights", "--stats", "--fp32-gradients", "w,b"),
        ("--recipe", "block", "--save", "minimal"),
        ("--recipe", "nvfp4", "--inference"),
    ],
    ids=lambda flags: flags[1],
)
def test_options_in_kernels(kernel_backend, flags):
    kernel_backend.check(mark_weights(grouped_mlp(3, 48)), "--size", "rows=300", *flags)


def test_statistics_are_of_the_groups(cpu, rng):
    inputs = draw_uneven_layer(rng)
    inputs["x"][50, :3] = np.inf
    source = grouped_layer(4, DEPTH, WIDTH, transposed=True, offsets=True)
    actual = cpu.run(source, inputs, "--recipe", "delayed", "--stats")
    amaxes = [np.abs(inputs["x"][rows].astype(F32)).max(initial=0) for rows in get_rows(inputs)]
    assert_identical(actual["stats.w.input.amax"], np.float32(amaxes))
    assert actual["stats.w.input.counts"][2] == 3


@pytest.mark.parametrize("recipe", ["bf16", "block"])
def test_fp32_gradients_are_unrounded(cpu, recipe):
    source, flags = grouped_layer(4, 8, 8), ("--recipe", recipe)
    narrow = cpu.run(source, None, *flags)
    wide = cpu.run(source, None, *flags, "--fp32-gradients", "w,b")
    for name in ("grad.w", "grad.b"):
        assert_identical(wide[name].astype(BF16), narrow[name])
        assert relative_error(narrow[name], wide[name]) > 0


def test_the_report_names_the_plain_kernel(tmp_path):
    source, flags = grouped_layer(4, 256, 256), ("--recipe", "current", "--gemms", "library")
    _, report = compile_program(source, tmp_path, *flags)
    messages = " ".join(remark["message"] for remark in report["remarks"])
    for role in ("fprop", "dgrad", "wgrad"):
        assert f"w.{role} runs in a plain kernel without tensor cores" in messages
    command = ("te-compile", source_file(source, tmp_path), "-o", tmp_path / "native.tem")
    assert "runs in a plain kernel" in error_of(*command, *flags, "--require-native")
