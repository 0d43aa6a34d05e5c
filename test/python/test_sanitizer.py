"""compute-sanitizer finds no bad access and no race on the GPU."""

import shutil
import subprocess

import pytest

from harness import PROGRAMS, compile_program, program, save
from harness.programs import TIMEOUT_SECONDS
from kernel_cases import CASES

SANITIZER = shutil.which("compute-sanitizer") or shutil.which(
    "/usr/local/cuda/bin/compute-sanitizer"
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not SANITIZER, reason="compute-sanitizer is not installed"),
    pytest.mark.parametrize("tool", ["memcheck", "racecheck"]),
]

CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "SUMMARY: 0 hazards"}


def assert_clean(tool, source, compile_flags, run_flags, folder):
    artifact, report = compile_program(source, folder, *compile_flags)
    # The libraries probe the driver with calls that may fail, and the runtime checks its own.
    options = ["--tool", tool, "--error-exitcode", 99, "--report-api-errors", "no"]
    if tool == "racecheck":
        # Their kernels' races are not ours, unlike their accesses, which follow our descriptors.
        for symbol in sorted(
            {command.get("symbol") for command in report["commands"]} - {None, ""}
        ):
            options += ["--kernel-name", f"kne={symbol}"]
        assert "--kernel-name" in options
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
    assert CLEAN[tool] in output


@pytest.mark.parametrize(
    ("name", "recipe", "sizes"),
    [
        ("llama_block", "delayed", "batch=2,seq=19"),
        ("gpt2_block", "current", "batch=2,seq=24"),
        ("ragged_mlp", "delayed", "tokens=17"),
    ],
)
def test_blocks(tmp_path, tool, name, recipe, sizes):
    assert_clean(tool, PROGRAMS / f"{name}.mlir", ["--recipe", recipe], ["--size", sizes], tmp_path)


@pytest.mark.parametrize("name", ["wide_norms", "ropes", "attention_f32"])
def test_ops(tmp_path, rng, tool, name):
    case = CASES[name]
    inputs = case.program.draw(rng, {}, gradients=True)
    run_flags = ["--inputs", save(tmp_path / "inputs.safetensors", inputs)]
    assert_clean(tool, case.program.text, case.flags, run_flags, tmp_path)
