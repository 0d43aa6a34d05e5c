"""compute-sanitizer finds no bad access and no race on the GPU."""

import shutil
import subprocess

import numpy as np
import pytest

from attention_cases import CASES as ATTENTION_CASES
from block_cases import BLOCK_CASES
from exact_layers import dense
from expert_programs import draw_layer, grouped_layer, grouped_mlp, with_spare_rows
from harness import PROGRAMS, compile_program, program, save
from harness.programs import TIMEOUT_SECONDS
from kernel_cases import CASES
from program_builder import Program

SANITIZER = shutil.which("compute-sanitizer") or shutil.which(
    "/usr/local/cuda/bin/compute-sanitizer"
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not SANITIZER, reason="compute-sanitizer is not installed"),
    pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"]),
]


def assert_clean(tool, source, compile_flags, run_flags, folder, error=None):
    artifact, report = compile_program(source, folder, *compile_flags)
    # The libraries probe the driver with calls that may fail, and the runtime checks its own.
    options = ["--tool", tool, "--report-api-errors", "no", "--print-limit", 0]
    ours = {command.get("symbol") for command in report["commands"]} - {None, ""}
    assert ours
    # The libraries' barriers and races are not ours, unlike their accesses, which follow our
    # descriptors. cuDNN's attention gradient trips synccheck.
    if tool == "synccheck":
        for symbol in sorted(ours):
            options += ["--kernel-name", f"kne={symbol}"]
    result = subprocess.run(
        [SANITIZER, *map(str, [*options, program("te-run"), artifact, *run_flags])],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
    )
    output = result.stdout + result.stderr
    if "Device not supported" in output:
        pytest.skip("compute-sanitizer does not support this device or its sandbox")
    assert error in output if error else result.returncode == 0, output[:8000]
    if tool != "racecheck":
        assert "ERROR SUMMARY: 0 errors" in output, output[:8000]
        return
    # Racecheck has to see every kernel: cuBLASLt's FP8 kernels fault when it leaves them out.
    assert "RACECHECK SUMMARY" in output
    assert "Internal Sanitizer Error" not in output, output[:8000]
    reports = [line for line in output.splitlines() if line.startswith("=========")]
    assert not [line for line in reports if "te::" in line or any(name in line for name in ours)]


@pytest.mark.parametrize(
    ("name", "recipe", "sizes"),
    [
        ("llama_block", "delayed", "batch=2,seq=19"),
        ("gpt2_block", "current", "batch=2,seq=24"),
        ("ragged_mlp", "delayed", "tokens=17"),
        ("llama_block", "block", "batch=1,seq=19"),
        ("gpt2_block", "mxfp8", "batch=2,seq=9"),
        ("ragged_mlp", "nvfp4", "tokens=21"),
    ],
)
def test_blocks(tmp_path, tool, name, recipe, sizes):
    assert_clean(tool, PROGRAMS / f"{name}.mlir", ["--recipe", recipe], ["--size", sizes], tmp_path)


@pytest.mark.parametrize("name", ["wide_norms", "ropes", "attention_f32", "dense_block"])
def test_ops(tmp_path, rng, tool, name):
    case = (CASES | BLOCK_CASES)[name]
    inputs = case.program.draw(rng, {}, gradients=True)
    run_flags = ["--inputs", save(tmp_path / "inputs.safetensors", inputs)]
    assert_clean(tool, case.program.text, case.flags, run_flags, tmp_path)


@pytest.mark.parametrize(
    ("name", "recipe", "sizes"),
    [("gpt2_block", "delayed", "batch=2,seq=19"), ("llama_block", "block", "batch=1,seq=19")],
)
def test_generated_gemms(tmp_path, tool, name, recipe, sizes):
    flags = ["--recipe", recipe, "--gemms", "fused"]
    assert_clean(tool, PROGRAMS / f"{name}.mlir", flags, ["--size", sizes], tmp_path)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        *((name, []) for name in ("causal", "packed with gaps", "wide islands", "split keys")),
        ("padded", ["--quantize-attention"]),
    ],
)
def test_generated_attention(tmp_path, rng, tool, name, more):
    case = ATTENTION_CASES[name]
    flags = ["--attention", "generated", *["--deterministic"] * bool(case.offsets), *more]
    run_flags = ["--inputs", save(tmp_path / "inputs.safetensors", case.draw(rng))]
    assert_clean(tool, case.text, flags, run_flags, tmp_path)


def test_generic_attention(tmp_path, rng, tool):
    case = ATTENTION_CASES["packed islands"]
    run_flags = ["--inputs", save(tmp_path / "inputs.safetensors", case.draw(rng))]
    assert_clean(tool, case.text, ["--attention", "library"], run_flags, tmp_path)


def test_blocks_that_take_a_second_tile(tmp_path, tool):
    """There are more tiles than multiprocessors, so stages and the epilogue's memory are reused."""
    layer = Program()
    hidden = dense(layer, layer.input("x", [150 * 128, 128], "bf16"), "fc", 128)
    layer.output("y", layer.op("activation relu $", [hidden], hidden.type))
    flags = ["--recipe", "delayed", "--inference", "--gemms", "fused,columns=128"]
    assert_clean(tool, layer.text, flags, [], tmp_path)


@pytest.mark.parametrize(
    ("recipe", "sizes", "rows", "depth", "width"),
    [
        ("delayed", [0, 0, 0, 0], 0, 256, 256),
        ("current", [162, 0, 2577, 446, 0, 83], 3268, 2048, 768),
        ("block", [256, 128, 128, 256], 768, 2048, 2048),
        ("nvfp4", [37, 0, 130], 200, 133, 7),
        ("block", [200, -1, 2**31 - 1], 200, 256, 256),
    ],
    ids=["no_rows", "idle_experts", "wide", "awkward", "bad_sizes"],
)
def test_grouped_layers(tmp_path, rng, tool, recipe, sizes, rows, depth, width):
    if tool != "memcheck" and depth > 256:
        depth = width = 256
    inputs = save(tmp_path / "inputs.safetensors", draw_layer(rng, sizes, rows, depth, width))
    source = grouped_layer(len(sizes), depth, width)
    error = "error_flags is 1" if min(sizes) < 0 else None
    assert_clean(tool, source, ["--recipe", recipe], ["--inputs", inputs], tmp_path, error)


def test_spare_rows(tmp_path, rng, tool):
    inputs = draw_layer(rng, [100, 156], 256, 256, 256)
    inputs = with_spare_rows(inputs | {"v": inputs["w"]}, ["x", "grad.y"], 256, np.nan)
    run_flags = ["--inputs", save(tmp_path / "inputs.safetensors", inputs)]
    assert_clean(tool, grouped_mlp(2, 256), ["--recipe", "mxfp8"], run_flags, tmp_path)


def test_the_mma_sync_mainloop(tmp_path, rng, tool):
    inputs = draw_layer(rng, [37, 0, 130], 200, 300, 135)
    run_flags = ["--inputs", save(tmp_path / "inputs.safetensors", inputs)]
    flags = ["--recipe", "mxfp8", "--target", "sm_100a", "--run-on", "sm_90a"]
    assert_clean(tool, grouped_layer(3, 300, 135), flags, run_flags, tmp_path)
