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
TUNING = {
    "te_mlir_tuning": 1,
    "compiler": "0.0.1",
    "target": "sm_90a",
    "device": "NVIDIA H200",
    "program": "0",
    "choices": {"linear.fprop": "alone,columns=128", "linear.wgrad": "library,algorithm=1.2"},
}


def test_a_tuning_is_read_without_a_gpu(tmp_path):
    import te_mlir

    def kinds(report):
        return [command["kind"] for command in report["commands"] if command["flops"]]

    path = tmp_path / "tuning.json"
    path.write_text(json.dumps(TUNING))
    with pytest.raises(te_mlir.CompileError, match="is for another program") as refusal:
        te_mlir.compile(LINEAR, recipe="current", tuning=path)
    program = re.search(r"not (\w+)\)", str(refusal.value))[1]
    path.write_text(json.dumps(TUNING | {"program": program}))

    _, report = compile_program(LINEAR, tmp_path, "--recipe=current", "--tuning", path)
    assert kinds(report) == ["kernel", "gemm", "gemm"]
    assert "tuned with TE-MLIR 0.0.1" in report["remarks"][0]["message"]
    assert te_mlir.compile(LINEAR, recipe="current", tuning=path).report == report
    assert kinds(te_mlir.compile(LINEAR, recipe="current").report) == ["gemm"] * 3


def test_edited_choices(tmp_path):
    path, output = tmp_path / "tuning.json", tmp_path / "out.tem"
    flags = ("--recipe=current", "--tuning", path)

    def refuse(tuning):
        path.write_text(json.dumps(tuning))
        return error_of("te-compile", LINEAR, *flags, "-o", output)

    tuning = TUNING | {"program": re.search(r"not (\w+)\)", refuse(TUNING))[1]}
    for part, settings, message in (
        ("linear.fprop", "library,stages=3", "rule 'library,stages=3' gives cuBLASLt a tiling"),
        ("forward_amax", "bands=16", "in the schedule 'bands=16'; expected threads, "),
    ):
        assert message in refuse(tuning | {"choices": {part: settings}})
    assert not output.exists()

    # As in candidates.json, empty settings are the defaults.
    path.write_text(json.dumps(tuning | {"choices": {"linear.fprop": "", "forward_amax": ""}}))
    _, tuned = compile_program(LINEAR, tmp_path, *flags)
    _, default = compile_program(LINEAR, tmp_path, "--recipe=current")
    assert tuned["commands"] == default["commands"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "cannot be read"),
        ("{", "is not JSON"),
        ("[1]", "te-compile --tune did not write it"),
        ({"te_mlir_tuning": 2}, "has format version 2"),
        ({"choices": {"linear.fprop": 3}}, "is damaged: expected string at .*linear.fprop"),
        ({"choice": {}}, 'unknown key "choice"'),
    ],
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
        ("--tune --tuning old.json --target sm_80", "cannot tune"),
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
    tried = {each["choices"].get("layer.wgrad", "") for each in candidates}
    offered = min(settings for settings in tried if "algorithm=" in settings)

    inputs = program.draw(rng, {}, gradients=True)
    inputs["grad.y"] = integers(rng, inputs["grad.y"].shape).astype(inputs["grad.y"].dtype)
    expected, tuning = cpu.run(program.text, inputs, *flags), json.loads(path.read_text())
    for settings in (offered, "library,algorithm=1.2.3"):
        tuning["choices"]["layer.wgrad"] = settings
        path.write_text(json.dumps(tuning))
        actual = Backend("cuda", tmp_path).run(program.text, inputs, *flags, "--tuning", path)
        assert_agree(actual, expected, EXACT)
        notes = run("te-run", source, *flags, "--device=cuda", "--tuning", path).stderr
        assert ("is not offered here" in notes) == (settings != offered)
