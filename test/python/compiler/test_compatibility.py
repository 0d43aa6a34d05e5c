"""The files in test/compatibility/, which every release must read."""

import json
import re
import shutil

import pytest

from harness import ROOT, Backend, compile_program, load, relative_error, run

FOLDER = ROOT / "test" / "compatibility"
RECORDED = sorted(FOLDER.glob("*/*.safetensors"))


def get_steps(path):
    return "--steps=2", "--seed=1", *["--learning-rate=0.002"] * (path.stem == "model")


def name_file(path):
    return f"{path.parent.name}/{path.stem}"


def assert_as_recorded(outputs, recorded, tolerance):
    for name, expected in load(recorded).items():
        actual = outputs[name]
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
        assert actual.tobytes() == expected.tobytes() or (
            relative_error(actual, expected) <= tolerance
        ), name


@pytest.mark.parametrize("recorded", RECORDED, ids=name_file)
def test_a_program_gives_its_recorded_results(cpu, recorded):
    artifact = recorded.with_suffix(".tem")
    source = artifact if artifact.exists() else recorded.with_suffix(".mlir")
    # Another C library's exponential may move a rounding here and there.
    assert_as_recorded(cpu.run(source, None, *get_steps(source)), recorded, 0.01)
    if source != artifact:
        assert "te_plan.entry @backward" in run("te-opt", source, "--te-pipeline").stdout


@pytest.mark.gpu
@pytest.mark.parametrize("artifact", sorted(FOLDER.glob("*/artifact.tem")), ids=name_file)
def test_an_artifact_runs_on_the_gpu(artifact, tmp_path):
    outputs = Backend("cuda", tmp_path).run(artifact, None, *get_steps(artifact))
    assert_as_recorded(outputs, artifact.with_suffix(".safetensors"), 0.1)
    # cuDNN refuses the gradient of one token, so the artifact's own kernels run. The query's
    # gradient then cancels to rounding errors, and a scale that is made of those means nothing.
    Backend("cuda", tmp_path).check(artifact, "--size=seq=1", "--no-record")


@pytest.mark.gpu
@pytest.mark.parametrize("model", sorted(FOLDER.glob("*/model.tem")), ids=name_file)
def test_a_whole_model_trains_on_the_gpu(model, tmp_path):
    outputs = Backend("cuda", tmp_path).run(model, None, *get_steps(model))
    recorded = model.with_suffix(".safetensors")
    # The update between the two steps lowers the loss by 5%.
    assert outputs["loss"] == pytest.approx(load(recorded)["loss"], rel=0.005)
    # This is what `te-run --check` allows gradients that pass through E5M2.
    assert_as_recorded(outputs, recorded, 0.2)


@pytest.mark.parametrize("saved", sorted(FOLDER.glob("*/run")), ids=name_file)
def test_a_training_run_resumes(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "run")
    flags = """
        --whole-model --batch 2 --seq 16 --optimizer adamw --recipe delayed --amax-history 4
        --data tokens.bin --learning-rate 0.02 --warmup-steps 1 --decay cosine --decay-steps 8
        --device cpu --steps 5 --checkpoints . --log log.jsonl"""
    run("te-run", "config.json", *flags.split(), cwd=folder)
    lines = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 3, 4, 5]
    for recorded, resumed in zip(lines[2:5], lines[5:], strict=True):
        for key in ("loss", "learning_rate"):
            assert resumed[key] == pytest.approx(recorded[key], rel=0.005)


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
