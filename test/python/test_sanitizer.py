"""compute-sanitizer finds no bad access and no race on the GPU."""

import shutil
import subprocess

import pytest

from block_cases import BLOCK_CASES
from harness import PROGRAMS, compile_program, program, save
from harness.programs import TIMEOUT_SECONDS
from kernel_cases import CASES

SANITIZER = shutil.which("compute-sanitizer") or shutil.which(
    "/usr/local/cuda/bin/compute-sanitizer"
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not SANITIZER, reason="compute-sanitizer is not installed"),
    pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"]),
]


def assert_clean(tool, source, compile_flags, run_flags, folder):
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
    assert result.returncode == 0, output[:8000]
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
