"""te-compile --tune and its file. The search itself is tested in test/unit/TunerTest.cpp."""

import json
import re

import pytest

from exact_layers import RECIPES, integers, linear
from harness import PROGRAMS, Backend, compile_program
from harness.programs import error_of, run
from kernel_cases import EXACT
from test_kernels import assert_agree

LINEAR = PROGRAMS / "linear.mlir"
FPROP = "gemm fprop: f8E4M3FN[48x64] rowwise, f8E4M3FN[96x64] rowwise -> bf16[48x96]"
ENTRY = {"target": "sm_90a", "problem": FPROP, "settings": "alone", "compiler": "0.0.1"}
TUNING = {"te_mlir_tuning": 1, "entries": [ENTRY]}


def test_a_tuning_is_read_without_a_gpu(tmp_path):
    import te_mlir

    def kinds(report):
        return [command["kind"] for command in report["commands"] if command["flops"]]

    path = tmp_path / "tuning.json"
    path.write_text(json.dumps(TUNING))
    _, report = compile_program(LINEAR, tmp_path, "--recipe=current", "--tuning", path)
    assert kinds(report) == ["kernel", "gemm", "gemm"]
    assert "tuned with TE-MLIR 0.0.1" in report["remarks"][0]["message"]
    assert report["remarks"][0]["kind"] == "tuning"
    assert te_mlir.compile(LINEAR, recipe="current", tuning=path).report == report
    assert kinds(te_mlir.compile(LINEAR, recipe="current").report) == ["gemm"] * 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "No such file"),
        ("{", "is not JSON"),
        ("[" * 100_000, "is nested too deeply"),
        ("[1]", "te-compile --tune did not write it"),
        ({"te_mlir_tuning": 2}, "has format version 2"),
        ({"entries": {}}, 'needs a list of "entries"'),
        ({"entries": [ENTRY | {"settings": 3}]}, 'entry 1 needs a string as its "settings"'),
        ({"entries": [ENTRY, ENTRY]}, "has two entries for 'gemm fprop"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_refused(tmp_path, change, message):
    path, output = tmp_path / "bad.json", tmp_path / "out.tem"
    if isinstance(change, dict):
        change = json.dumps(TUNING | change)
    if change:
        path.write_text(change)
    error = error_of("te-compile", LINEAR, "--recipe=current", "--tuning", path, "-o", output)
    assert re.search(f"bad.json.*{message}", error)
    assert not output.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tune --gemms fused", "--tune cannot go with --gemms"),
        ("--tuning old.json --gemms fused", "--tuning cannot go with --gemms"),
        ("--tuning old.json --report old.json", "must be different files"),
        ("--tune --tuning nowhere/new.json", "there is no folder nowhere"),
        ("--tune --tuning old.json", "old.json is not JSON"),
        ("--tune --target sm_80", "cannot tune"),
    ],
)
def test_a_refusal_loses_nothing(tmp_path, flags, message):
    (tmp_path / "old.json").write_text("kept")
    assert message in error_of("te-compile", LINEAR, "-o", "out.tem", *flags.split(), cwd=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old.json": "kept"}


@pytest.mark.gpu
def test_a_tuned_program_is_exact(cpu, rng, tmp_path):
    program, flags = linear(1024, 512, 768), RECIPES["tensor"].split()
    source, artifact = tmp_path / "linear.mlir", tmp_path / "linear.tem"
    source.write_text(program.text)
    result = run("te-compile", source, *flags, "--tune", "-o", artifact, "--dump-dir", tmp_path)
    assert "timing whole steps" in result.stderr
    assert "remark" not in result.stdout
    path = tmp_path / "linear.tuning.json"
    run("te-compile", source, *flags, "--tuning", path, "-o", tmp_path / "again.tem")
    assert (tmp_path / "again.tem").read_bytes() == artifact.read_bytes()

    candidates = json.loads((tmp_path / "candidates.json").read_text())
    assert all(0 < candidate["us"] < 1e5 for candidate in candidates)
    offered, wgrad = min(
        (settings, problem)
        for each in candidates
        for problem, settings in each["choices"].items()
        if problem.startswith("gemm wgrad") and "algorithm=" in settings
    )

    inputs = program.draw(rng, {}, gradients=True)
    inputs["grad.y"] = integers(rng, inputs["grad.y"].shape).astype(inputs["grad.y"].dtype)
    expected, tuning = cpu.run(program.text, inputs, *flags), json.loads(path.read_text())
    (entry,) = (entry for entry in tuning["entries"] if entry["problem"] == wgrad)
    for settings in (offered, "library,algorithm=1.2.3"):
        entry["settings"] = settings
        path.write_text(json.dumps(tuning))
        actual = Backend("cuda", tmp_path).run(program.text, inputs, *flags, "--tuning", path)
        assert_agree(actual, expected, EXACT)
        notes = run("te-run", source, *flags, "--device=cuda", "--tuning", path).stderr
        assert ("is not offered here" in notes) == (settings != offered)
