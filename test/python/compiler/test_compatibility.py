"""The files in test/compatibility/, which every release must read."""

import json
import re

import pytest

from harness import ROOT, Backend, compile_program, load, relative_error, run

FOLDER = ROOT / "test" / "compatibility"
RECORDED = sorted(FOLDER.glob("*/*.safetensors"))
STEPS = "--steps=2", "--seed=1"


def assert_as_recorded(outputs, recorded, tolerance):
    for name, expected in load(recorded).items():
        actual = outputs[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        assert actual.tobytes() == expected.tobytes() or (
            relative_error(actual, expected) <= tolerance
        ), name


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_program_gives_its_recorded_results(cpu, recorded):
    artifact = recorded.with_suffix(".tem")
    source = artifact if artifact.exists() else recorded.with_suffix(".mlir")
    # Another C library's exponential may move a rounding here and there.
    assert_as_recorded(cpu.run(source, None, *STEPS), recorded, 0.01)
    if source != artifact:
        assert "te_plan.entry @backward" in run("te-opt", source, "--te-pipeline").stdout


@pytest.mark.gpu
@pytest.mark.parametrize(
    "artifact", sorted(FOLDER.glob("*/*.tem")), ids=lambda path: path.parent.name
)
def test_an_artifact_runs_on_the_gpu(artifact, tmp_path):
    outputs = Backend("cuda", tmp_path).run(artifact, None, *STEPS)
    assert_as_recorded(outputs, artifact.with_suffix(".safetensors"), 0.1)
    # cuDNN refuses the gradient of one token, so the artifact's own kernels run. The query's
    # gradient then cancels to rounding errors, and a scale that is made of those means nothing.
    Backend("cuda", tmp_path).check(artifact, "--size=seq=1", "--no-record")


def test_the_files_have_every_op():
    used = set()
    for path in FOLDER.glob("*/*.mlir"):
        used |= set(re.findall(r"\bte\.(\w+)", run("te-opt", path).stdout))
    ops = set(re.findall(r"### `te\.(\w+)`", (ROOT / "docs" / "reference" / "te.md").read_text()))
    assert len(ops) > 50
    assert ops <= used


@pytest.mark.parametrize(
    "tuning", sorted(FOLDER.glob("*/tuning.json")), ids=lambda path: path.parent.name
)
def test_a_tuning_still_applies(tuning, tmp_path):
    flags = "--recipe=delayed", "--tuning", tuning
    _, report = compile_program(tuning.with_name("tuned.mlir"), tmp_path, *flags)
    assert all("no longer be the fastest" in remark["message"] for remark in report["remarks"])
    entries = json.loads(tuning.read_text())["entries"]
    generated = [each for each in entries if each["settings"].startswith(("alone", "fused"))]
    kernels = [each for each in report["commands"] if each["kind"] == "kernel" and each["flops"]]
    assert len(kernels) == len(generated) > 0
