"""The folders of --checkpoints: what loads them, and how a run resumes from them."""

import contextlib
import json
import re
import resource
import shutil
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness import assert_identical, error_of, load, program, run, save, source_file
from whole_models import (
    ADAMW,
    CONFIGS,
    TINY,
    TOKENS,
    VOCABULARY,
    ReferenceModel,
    write_tokens,
)

FOREVER = "--steps=1000000"


@pytest.fixture
def training(tmp_path, rng):
    data = write_tokens(tmp_path / "train.bin", rng.integers(VOCABULARY, size=7 * TOKENS + 3))
    return (*ADAMW, "--device=cpu", "--data", data)


@pytest.fixture
def command(tmp_path, training):
    source, folder = source_file(TINY, tmp_path), tmp_path / "run"
    return ("te-run", source, *training, "--learning-rate=0.01", "--checkpoints", folder)


def get_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def read_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


@contextlib.contextmanager
def running(name, *arguments):
    """Enters once the program has saved twice, and kills it on leaving."""
    words = [program(name), *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            saved = (line for line in process.stdout if line.startswith("saved "))
            assert next(saved) != next(saved)
            yield process
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL


# On a GPU, attention has several tiles to put in order, and the GEMMs are generated.
ON_GPU = "--device=cuda --deterministic --gemms=fused --seq=384 --recipe=delayed --microbatches=2"


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        (CONFIGS["gpt2"], "--recipe=delayed --dropout=0.1 --microbatches=2 --reuse-weights"),
        (CONFIGS["mixtral"], "--recipe=nvfp4 --optimizer-state=bf16 --seed=5"),
        pytest.param(
            CONFIGS["qwen3_moe"] | {"head_dim": 64},
            f"{ON_GPU} --dropout=0.1 --optimizer-state=bf16",
            marks=pytest.mark.gpu,
        ),
    ],
    ids=["gpt2", "mixtral", "cuda"],
)
def test_a_killed_run_resumes_to_the_same_bits(tmp_path, rng, config, flags):
    data = write_tokens(tmp_path / "train.bin", rng.integers(VOCABULARY, size=5000))
    command = ("te-run", source_file(config, tmp_path), *ADAMW, "--data", data, "--device=cpu")
    command += tuple(flags.split())
    command += ("--learning-rate=0.01", "--warmup-steps=3", "--decay=cosine", "--decay-steps=5000")

    def saving(folder):
        return ("--checkpoints", folder, "--log", folder / "log")

    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    for _ in range(2):
        with running(*command, *saving(broken), FOREVER, "--checkpoint-every=1") as process:
            # The kill is aimed at the writing of a checkpoint.
            while process.poll() is None and not (broken / ".partial").exists():
                pass
    assert len({len(read_files(broken / f"step-{step}")) for step in get_steps(broken)}) == 1
    killed_at = get_steps(broken)[-1]
    last = killed_at + 3
    resumed = run(*command, *saving(broken), "--steps", last)
    assert resumed.stdout.startswith(f"step {killed_at + 1}:")
    run(*command, *saving(unbroken), "--steps", last)
    assert read_files(broken / f"step-{last}") == read_files(unbroken / f"step-{last}")

    def read_losses(folder):
        records = map(json.loads, (folder / "log").read_text().splitlines())
        return {(record["step"], record["loss"]) for record in records}

    assert read_losses(broken) == read_losses(unbroken)


def test_skipped_steps_keep_their_place_in_the_data(tmp_path, command):
    inputs = save(tmp_path / "inputs.safetensors", {"grad.loss": np.float32(np.inf)})
    command += ("--inputs", inputs, "--fill-missing")
    run(*command, "--steps=2")
    skipped = r"step 3: loss \S+, skipped"
    resumed = re.match(skipped, run(*command, "--steps=3").stdout)[0]
    shutil.rmtree(tmp_path / "run")
    assert resumed in run(*command, "--steps=3").stdout


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "qwen3_moe"])
def test_transformers_loads_a_checkpoint(tmp_path, training, family):
    transformers = pytest.importorskip("transformers")
    ReferenceModel.draw(CONFIGS[family]).model.save_pretrained(model := tmp_path / "model")
    (model / "merges.txt").write_text("a b\n")
    flags = (*training, "--learning-rate=0.01", "--steps=2")
    run("te-run", model, *flags, "--checkpoints", tmp_path / "run")
    run("te-run", model, *flags, "--outputs", tmp_path / "outputs.safetensors")

    folder, expected = tmp_path / "run" / "step-2", load(tmp_path / "outputs.safetensors")
    loaded, faults = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(faults.values())
    for name, parameter in ReferenceModel(loaded).get_parameters().items():
        assert_identical(parameter, expected[name], name)
    assert load(folder / "model.safetensors").keys() == load(model / "model.safetensors").keys()
    assert (folder / "merges.txt").read_text() == "a b\n"


def test_a_new_run_can_start_from_a_checkpoint_with_its_state(tmp_path, training, command):
    run(*command, "--steps=4", "--checkpoint-every=2")
    start, branch = tmp_path / "run" / "step-2", tmp_path / "branch"
    flags = ("--inputs", start / "training_state.safetensors", "--checkpoints", branch)
    branching = ("te-run", start, *training, "--learning-rate=0.01", *flags)
    assert "has made 2 steps already" in error_of(*branching, "--steps=2")
    run(*branching, "--steps=4")
    for name in ("step-4/model.safetensors", "step-4/training_state.safetensors"):
        assert (branch / name).read_bytes() == (tmp_path / "run" / name).read_bytes()


def go_on_from(checkpoint, training, state=None):
    state = (state or checkpoint) / "training_state.safetensors"
    return ("te-run", checkpoint, *training, "--learning-rate=0.01", "--inputs", state)


def test_a_new_run_goes_on_in_the_data_whatever_its_batches(tmp_path, training, command):
    def get_loss(*arguments):
        return re.search(r"loss ([\d.]+)", run(*arguments, "--batch=1").stdout)[1]

    run(*command, "--steps=2", "--microbatches=2")
    checkpoint, tokens = tmp_path / "run" / "step-2", np.fromfile(training[-1], np.uint16)
    rest = write_tokens(tmp_path / "rest.bin", tokens[4 * TOKENS :])
    expected = get_loss("te-run", checkpoint, *training[:-1], rest, "--learning-rate=0.01")
    assert get_loss(*go_on_from(checkpoint, training)) == expected


def test_a_damaged_place_in_the_data_is_refused(tmp_path, training, command):
    run(*command, "--steps=1")
    state = load(tmp_path / "run" / "step-1" / "training_state.safetensors")
    for count in ("-1", "many", str(2**63 - 1)):
        save_file(state, tmp_path / "training_state.safetensors", {"tokens_read": count})
        damaged = go_on_from(tmp_path / "run" / "step-1", training, state=tmp_path)
        assert f"its tokens_read is '{count}'" in error_of(*damaged)


def test_a_new_run_may_have_another_recipe(tmp_path, training, command):
    run(*command, "--steps=2", "--recipe=delayed", "--checkpoint-every=1")
    first, second = (tmp_path / "run" / f"step-{step}" for step in (1, 2))
    for flags in ((), ("--recipe=delayed", "--quantize-head")):
        result = run(*go_on_from(second, training), *flags)
        assert result.stdout.startswith("step 3:")
        assert "are left out" in result.stderr
    assert "left out" not in run(*go_on_from(second, training), "--recipe=delayed").stderr
    assert "--optimizer-state" in error_of(*go_on_from(second, training), "--optimizer-state=bf16")
    assert "from one checkpoint" in error_of(*go_on_from(second, training, state=first))


def test_other_settings_are_refused_and_lose_nothing(tmp_path, command):
    folder = tmp_path / "run"
    command += ("--decay=linear", "--keep-checkpoints=1", "--log", folder / "log")
    run(*command, "--steps=2")
    before = read_files(folder)
    assert "raise --steps" in run(*command, "--steps=2").stderr
    assert "--decay-steps 2, and this run has --decay-steps 4" in error_of(*command, "--steps=4")
    command += ("--decay-steps=2",)
    assert "already past --steps 1" in error_of(*command, "--steps=1")

    command += ("--steps=4",)
    weights = folder / "step-2" / "model.safetensors"
    for flag in (
        *("--seed=1", "--microbatches=2", "--warmup-steps=1", "--min-learning-rate=0.001"),
        *("--seq=6", "--size=seq=6", "--recipe=current", "--weight-decay=0", "--no-record"),
        *("--learning-rate=0.02", "--optimizer-state=bf16", f"--weights={weights}"),
    ):
        assert f"and this run has {flag.split('=')[0]}" in error_of(*command, flag)
    first = (data := tmp_path / "train.bin").read_bytes()[0]
    for path, old, new, message in (
        (data, bytes([first]), bytes([first ^ 1]), "this run has --data of"),
        (command[1], b": 80", b": 96", "this run has a config of"),
        (weights, b"pt", b"np", "model.safetensors has changed"),
        (weights.with_name("training_run.json"), b"}", b"", "is not JSON"),
    ):
        kept = path.read_bytes()
        path.write_bytes(kept.replace(old, new, 1))
        assert message in error_of(*command)
        path.write_bytes(kept)
    assert read_files(folder) == before

    # Files may move, and what changes no result may change.
    moved = data.rename(tmp_path / "moved.bin")
    resumed = run(*command, "--data", moved, "--save=minimal", "--validation-data", moved)
    assert "after step 2 the learning rate is 0" in resumed.stderr
    assert get_steps(folder) == [4]


def test_only_the_last_checkpoints_are_kept(tmp_path, command):
    folder = tmp_path / "run"
    for name in (".partial", "step-3-best"):
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text("")
    run(*command, "--steps=11", "--checkpoint-every=3", "--keep-checkpoints=2")
    names = {path.name for path in folder.iterdir()}
    assert names == {".lock", "step-3-best", "step-9", "step-11"}


def test_a_failed_save_leaves_the_last_checkpoint(tmp_path, command):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command += ("--keep-checkpoints=1",)
    run(*command, "--steps=1")
    before = read_files(tmp_path / "run")
    words = [program("te-run"), *map(str, command[1:]), "--steps=2"]
    failed = subprocess.run(words, preexec_fn=limit_files, capture_output=True, check=False)
    assert failed.returncode != 0
    assert get_steps(tmp_path / "run") == [1]
    assert before.items() <= read_files(tmp_path / "run").items()
    run(*command, "--steps=2")
    assert get_steps(tmp_path / "run") == [2]


def test_two_runs_cannot_share_a_folder(command):
    with running(*command, FOREVER, "--checkpoint-every=2", "--keep-checkpoints=1"):
        assert "is another run saving" in error_of(*command, "--steps=1")
