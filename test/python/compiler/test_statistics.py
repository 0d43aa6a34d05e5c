"""What a user can see of the numerics: statistics, comparisons of recipes, and the report."""

import re

import numpy as np
import pytest

from harness import (
    BF16,
    E4M3,
    E5M2,
    PROGRAMS,
    Backend,
    assert_close,
    assert_identical,
    compile_program,
    error_of,
    normal,
    relative_error,
    run,
    save,
    source_file,
)
from harness.casts import BLOCK, ELEMENTS, F32, MXFP8, NVFP4, both_ways, cast_program, transform

LINEAR = PROGRAMS / "linear.mlir"
QUANTIZED = ("delayed", "current", "block", "mxfp8", "nvfp4")

ROUND_TRIP = """
!x = tensor<16x16xf32>
!q = !te.quantized<tensor<16x16xf8E4M3FN>, rowwise>
func.func @forward(%x: !x {te.name = "x"}) -> (!q {te.name = "q"}, !x {te.name = "y"}) {
  %amax = te.amax %x : (!x) -> tensor<f32>
  %scale = te.compute_scale %amax for f8E4M3FN : (tensor<f32>) -> tensor<f32>
  %q = te.quantize %x, %scale : (!x, tensor<f32>) -> !q
  %y = te.dequantize %q : (!q) -> !x
  return %q, %y : !q, !x
}"""


def layers_side_by_side(recipes):
    """One layer for each recipe, all of one input."""
    ports = ", ".join(f'!t {{te.name = "y.{recipe}"}}' for recipe in recipes)
    weights = ", ".join(f'%w.{recipe}: !t {{te.name = "w.{recipe}"}}' for recipe in recipes)
    body = "\n".join(
        f"%y.{name} = te.dense %x, %w.{name} contract [1] x [1]"
        f' {{layer = "{name}", recipe = #te.recipe<{name}>}} : (!t, !t) -> !t'
        for name in recipes
    )
    return f"""!t = tensor<32x32xbf16>
    func.func @forward(%x: !t {{te.name = "x"}}, {weights}) -> ({ports}) {{
      {body}
      return {", ".join(f"%y.{name}" for name in recipes)} : {", ".join(["!t"] * len(recipes))}
    }}"""


def with_statistics(program):
    return run("te-opt", "--te-add-statistics", stdin=program).stdout


def test_a_scale_that_overflows_is_the_largest(backend):
    results = backend.run(ROUND_TRIP, {"x": np.full((16, 16), 1e-37, F32)}, "--as-is")
    assert results["q.scale_inv"] == 1 / np.finfo(F32).max
    assert np.isfinite(results["q.data"].astype(F32)).all()
    np.testing.assert_allclose(results["y"], 1e-37, rtol=2**-4)


def test_a_zero_input_gives_zeros_under_every_recipe(backend):
    inputs = {"x": np.zeros((32, 32), BF16)}
    results = backend.run(layers_side_by_side(QUANTIZED), inputs, "--fill-missing")
    for recipe in QUANTIZED:
        for name in (f"y.{recipe}", f"grad.w.{recipe}"):
            assert not results[name].astype(F32).any(), name


def test_an_outlier_shows_in_the_statistics(backend, tmp_path):
    x = np.full((16, 16), 1e-3, F32)
    x[3, 4] = 1e6
    inputs = save(tmp_path / "inputs.safetensors", {"x": x})
    source = source_file(ROUND_TRIP, tmp_path)
    printed = run(*backend.command, source, "--inference", "--stats", "--inputs", inputs).stdout
    assert re.search(r"^cast +amax +clipped +flushed +non-finite$", printed, re.M)
    assert re.search(r"^q +1\.000e\+06 +\d +255 +0$", printed, re.M), printed


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
def test_statistics_of_a_block_pass_the_check(kernel_backend, recipe):
    flags = ("--recipe", recipe, "--stats", "--size", "tokens=37")
    table = kernel_backend.check(PROGRAMS / "ragged_mlp.mlir", *flags)
    assert re.search(r"weight.*counts +error 0.00e.00 +tolerance 0.0e.00 +ok", table)
    assert re.search(r"input.*counts +not compared", table)


def test_counts_of_a_stale_scale(backend):
    x = np.ones((48, 64), BF16)
    x[0, :7] = [449.9, 448, -1e4, 1e-4, 0, np.inf, np.nan]
    inputs = {
        "x": x,
        "scale": np.ones(3, np.float32),
        "amax_history": np.ones((3, 1024), np.float32),
    }
    results = backend.run(LINEAR, inputs, "--recipe", "delayed", "--stats", "--fill-missing")
    assert results["stats.linear.input.counts"].tolist() == [2, 1, 2]
    assert results["stats.linear.input.amax"] == np.inf


def test_counts_of_block_casts(backend, rng):
    casts = both_ways(block=BLOCK, mxfp8=MXFP8, nvfp4=NVFP4)
    casts["mixed"] = NVFP4.but(columnwise=True, hadamard=True)
    x = normal(rng, (41, 150))
    x[::3, ::5] *= BF16.type(1e-7)
    program = with_statistics(cast_program(x, casts, decode=True, bound=64))
    results = backend.run(program, {"x": x}, "--as-is")
    for name, cast in casts.items():
        encoded = (transform(x) if cast.hadamard else x).astype(F32)
        stem = f"stats.{name}.{'columnwise' if cast.columnwise else 'rowwise'}"
        assert results[f"{stem}.amax"] == np.abs(encoded).max(), name
        clipped, flushed, non_finite = results[f"{stem}.counts"]
        assert 0 < flushed == np.count_nonzero(encoded[results[f"{name}.decoded"] == 0]), name
        # Only NVFP4 rounds a block's scale to nearest, so that its largest element may be clipped.
        assert (clipped > 0, non_finite) == (cast.scales == E4M3, 0), name


@pytest.mark.parametrize("flags", ["", "--save minimal", "--inference"])
@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_statistics_name_each_cast_once_and_change_nothing(cpu, recipe, flags):
    """GPT-2's weights are [K, N], and one of its layers is left in BF16."""
    flags = ("--recipe", recipe, "--keep-bf16", "mlp.c_fc", *flags.split())
    plain = cpu.run(PROGRAMS / "gpt2_block.mlir", None, *flags)
    results = cpu.run(PROGRAMS / "gpt2_block.mlir", None, *flags, "--stats")
    for name, expected in plain.items():
        assert_identical(results.pop(name), expected, name)

    tensors = ["input.rowwise", "weight.columnwise"]
    if "--inference" not in flags:
        tensors += ["input.columnwise", "weight.rowwise"]
        tensors += ["grad_output.rowwise", "grad_output.columnwise"]
    if recipe == "delayed":
        tensors = [tensor.partition(".")[0] for tensor in tensors]
    assert results.keys() == {
        f"stats.{layer}.{tensor}.{part}"
        for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_proj")
        for tensor in tensors
        for part in ("amax", "counts")
    }


def test_comparing_recipes(cpu):
    header, *lines = run(*cpu.command, LINEAR, "--compare-recipes").stdout.splitlines()
    assert header.split() == ["error", "against", "bf16", *QUANTIZED]
    table = {name: list(map(float, errors)) for name, *errors in map(str.split, lines)}
    exact = cpu.run(LINEAR)
    assert table.keys() == exact.keys()
    for column, recipe in enumerate(QUANTIZED):
        results = cpu.run(LINEAR, None, "--recipe", recipe)
        for name, errors in table.items():
            assert errors[column] == pytest.approx(relative_error(results[name], exact[name]), 1e-2)


@pytest.mark.parametrize("flag", ["--recipe=block", "--stats", "--check", "--as-is"])
def test_comparing_recipes_stands_alone(cpu, flag):
    message = error_of(*cpu.command, LINEAR, "--compare-recipes", flag)
    assert f"cannot be combined with {flag.partition('=')[0]}" in message


def assert_emulates(results, reference, tolerance):
    assert any("prepared_weight" in name for name in reference)
    for name, expected in reference.items():
        if "prepared_weight" in name:
            assert_identical(results[name], expected, name)
        else:
            assert_close(results[name], expected, tolerance, name)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4"])
def test_hopper_emulates_the_formats_that_it_lacks(kernel_backend, cpu, tmp_path, recipe):
    """Decoding is exact, so only the order of the sums differs."""
    _, report = compile_program(LINEAR, tmp_path, "--recipe", recipe)
    assert sum(remark["kind"] == "emulation" for remark in report["remarks"]) == 3
    flags = ("--recipe", recipe, "--reuse-weights")
    results = kernel_backend.run(LINEAR, None, *flags)
    assert_emulates(results, cpu.run(LINEAR, None, *flags), 2e-3)


@pytest.mark.gpu
def test_a_run_says_what_it_emulates():
    assert run("te-run", LINEAR, "--recipe", "mxfp8").stderr.count("is emulated in BF16") == 3


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_gpu_without_fp8_gets_the_same_codes(cpu, tmp_path, recipe):
    flags = ("--recipe", recipe, "--reuse-weights")
    _, report = compile_program(LINEAR, tmp_path, *flags, "--target", "sm_80")
    assert sum(remark["kind"] == "emulation" for remark in report["remarks"]) == 3
    results = Backend("host", tmp_path).run(LINEAR, None, *flags, "--target", "sm_80")
    # Decoded operands are rounded to BF16, unless their scales are powers of two.
    assert_emulates(results, cpu.run(LINEAR, None, *flags), 5e-3 if recipe == "current" else 2e-3)


DECODE = f"""
!y = tensor<4x256xf32>
!a = !te.quantized<tensor<4x256x{ELEMENTS[E4M3]}>, rowwise>
!b = !te.quantized<tensor<4x256x{ELEMENTS[E5M2]}>, rowwise>
func.func @forward(%a: !a {{te.name = "a"}}, %b: !b {{te.name = "b"}})
    -> (!y {{te.name = "a.wide"}}, !y {{te.name = "b.wide"}}) {{
  %ya = te.dequantize %a : (!a) -> !y
  %yb = te.dequantize %b : (!b) -> !y
  return %ya, %yb : !y, !y
}}"""


def assert_every_fp8_code_decodes(backend, *flags):
    codes = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    inputs = {"a.data": codes.view(E4M3), "b.data": codes.view(E5M2)}
    scales = {f"{name}.scale_inv": np.ones(1, F32) for name in "ab"}
    results = backend.run(DECODE, inputs | scales, "--as-is", *flags)
    for name in "ab":
        np.testing.assert_array_equal(results[f"{name}.wide"], inputs[f"{name}.data"].astype(F32))


def test_every_fp8_code_decodes(backend):
    assert_every_fp8_code_decodes(backend)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_100a", "sm_120a"])
def test_every_fp8_code_decodes_on(tmp_path, target):
    _, report = compile_program(DECODE, tmp_path, "--inference", "--target", target)
    assert report["launches"] in (1, 2)
    assert_every_fp8_code_decodes(Backend("host", tmp_path), "--target", target)


PRODUCT = """
!q = !te.quantized<tensor<128x128xf8E4M3FN>, rowwise>
!y = tensor<128x128xf32>
func.func @forward(%a: !q, %b: !q, %scale: tensor<f32>) -> (!q, tensor<f32>) {
  %y = te.scaled_gemm fprop %a, %b {layer = "product"} : (!q, !q) -> !y
  %amax = te.amax %y : (!y) -> tensor<f32>
  %d = te.quantize %y, %scale : (!y, tensor<f32>) -> !q
  return %d, %amax : !q, tensor<f32>
}"""


@pytest.mark.parametrize(("target", "operands"), [("sm_90a", "f8E4M3FN"), ("sm_80", "bf16")])
def test_the_report_shows_what_multiplies(tmp_path, target, operands):
    flags = ("--inference", "--target", target)
    _, report = compile_program(PRODUCT, tmp_path, *flags)
    (product,) = (command for command in report["commands"] if command["flops"])
    assert [type_.partition("[")[0] for type_ in product["inputs"][:2]] == 2 * [operands]
    (cast,) = (command for command in report["commands"] if "quantize" in command["fused_ops"])
    assert "amax" in cast["fused_ops"]
    assert "f8E4M3FN[128x128] rowwise" in cast["outputs"]

    reasons = [each["message"] for each in report["remarks"] if each["kind"] == "emulation"]
    assert len(reasons) == (operands == "bf16")
    for reason in reasons:
        assert "sm_80 has no FP8 GEMM" in reason
        strict = (source_file(PRODUCT, tmp_path), "-o", tmp_path / "strict.tem", "--require-native")
        assert reason in error_of("te-compile", *strict, *flags)


def test_the_report_says_why_a_product_is_not_fused_with_its_cast(tmp_path):
    (remark,) = compile_program(PRODUCT, tmp_path, "--inference")[1]["remarks"]
    assert "with the cast of its result" in remark["message"]
    assert "expected to be faster" in remark["message"]
    strict = (source_file(PRODUCT, tmp_path), "-o", tmp_path / "strict.tem", "--require-fusion")
    assert remark["message"] in error_of("te-compile", *strict, "--inference")

    flags = ("--inference", "--gemms", "fused")
    _, report = compile_program(PRODUCT, tmp_path, *flags, "--require-fusion")
    (product,) = (command for command in report["commands"] if command["flops"])
    assert {"scaled_gemm", "amax", "quantize"} <= set(product["fused_ops"])

    flags = ("--inference", "--gemms", "fused,columns=256", "--target", "sm_89")
    unfused, remark = compile_program(PRODUCT, tmp_path, *flags)[1]["remarks"]
    assert "is left to cuBLASLt: no tiling that its rules allow fits" in remark["message"]
    assert remark["kind"] == "library_gemm"
    assert unfused["message"] in error_of("te-compile", *strict, *flags)
