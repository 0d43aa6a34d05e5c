"""te-compile: its budgets, its report, its cache and its answers to bad input."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MODELS, PROGRAMS, compile_program, error_of, run

MIB = 2**20
LINEAR = PROGRAMS / "linear.mlir"
LLAMA = MODELS / "llama-3-8b.json"
LLAMA_FLAGS = ("--batch", 2, "--seq", 4096, "--recipe", "delayed")
LINEAR_FLAGS = ("--recipe", "delayed")


def compile_with_cache(cache, artifact, *flags, source=LINEAR, size=""):
    """Returns the table."""
    env = {"TE_MLIR_CACHE_DIR": cache, "TE_MLIR_CACHE_SIZE": str(size)}
    return run("te-compile", source, "-o", artifact, *flags, env=env).stdout


def entries_of(cache):
    """The inode of each file, which changes when the file is written again."""
    return {path.name: path.stat().st_ino for path in cache.iterdir()}


def commands_of(report):
    return {(command["entry"], command["label"]): command for command in report["commands"]}


@pytest.mark.slow
def test_llama_block_meets_its_budgets(tmp_path):
    _, report = compile_program(LLAMA, tmp_path, *LLAMA_FLAGS)
    assert report["launches"] == len(report["commands"]) <= 34
    assert report["saved_bytes"] <= 1100 * MIB
    _, minimal = compile_program(LLAMA, tmp_path, *LLAMA_FLAGS, "--save", "minimal")
    assert minimal["launches"] <= 34
    assert minimal["saved_bytes"] <= 700 * MIB


@pytest.mark.slow
def test_report_counts_the_work_of_a_llama_block(tmp_path):
    _, report = compile_program(LLAMA, tmp_path, *LLAMA_FLAGS)
    commands = commands_of(report)
    assert len(commands) == len(report["commands"])
    tokens, weights = 2 * 4096, 4096 * (6144 + 4096 + 3 * 14336)
    gemms = [c for c in commands.values() if c["flops"] and not c["label"].startswith("attention")]
    assert sum(gemm["flops"] for gemm in gemms) == 3 * 2 * tokens * weights
    assert sum("wgrad" in gemm["label"] for gemm in gemms) == 7
    pairs = 4096 * 4097 // 2
    assert commands["forward", "attention"]["flops"] == 2 * 32 * pairs * 4 * 128

    out = commands["forward", "self_attn_o_proj_fprop"]
    assert out["inputs"] == ["f8E4M3FN[2x4096x4096] rowwise", "f8E4M3FN[4096x4096] rowwise"]
    # The first is the counter of its tiles.
    assert out["outputs"] == ["i32[1]", "bf16[2x4096x4096]"]
    assert out["bytes"] == tokens * 4096 + 4096 * 4096 + 2 * tokens * 4096
    for kernel in (command for command in commands.values() if command["kind"] == "kernel"):
        assert kernel["symbol"]
        assert kernel["fused_ops"]
        assert (kernel["bytes"] > 0) == (kernel["fused_ops"] != ["rehearsal"])
        assert 0 < kernel["registers"] <= 255


@pytest.mark.slow
def test_one_command_clears_all_amaxes_of_an_entry(tmp_path):
    _, report = compile_program(PROGRAMS / "llama_block.mlir", tmp_path, "--recipe", "current")
    zeros = [command["entry"] for command in report["commands"] if command["kind"] == "zero"]
    assert zeros == ["forward", "backward"]


def test_quantizing_weights_is_no_part_of_a_step(tmp_path):
    _, report = compile_program(LINEAR, tmp_path, "--recipe", "current", "--inference")
    entries = [command["entry"] for command in report["commands"]]
    assert set(entries) == {"forward", "quantize_weights"}
    assert report["launches"] == entries.count("forward")
    assert report["saved_bytes"] == 0


BLACKWELL = ("sm_100a", "sm_120a")
NATIVE = {
    "delayed": ("sm_89", "sm_90a", *BLACKWELL),
    "block": ("sm_90a", *BLACKWELL),
    "block --power-of-two-scales=false": ("sm_90a",),
    "mxfp8": BLACKWELL,
    "nvfp4": BLACKWELL,
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a", *BLACKWELL])
@pytest.mark.parametrize("recipe", NATIVE)
def test_emulation_is_reported_or_refused(tmp_path, recipe, target):
    flags = ("--recipe", *recipe.split(), "--target", target)
    is_native = target in NATIVE[recipe]
    _, report = compile_program(LINEAR, tmp_path, *flags, *["--require-native"] * is_native)
    assert report["target"] == target
    emulated = [remark for remark in report["remarks"] if remark["kind"] == "emulation"]
    assert len(emulated) == (0 if is_native else 3)
    gemms = [command for command in report["commands"] if command["kind"] == "gemm"]
    assert [gemm["inputs"][0].startswith("bf16") for gemm in gemms] == 3 * [not is_native]
    if not is_native:
        artifact = tmp_path / "strict.tem"
        message = error_of("te-compile", LINEAR, "-o", artifact, *flags, "--require-native")
        assert f"--require-native is set, but {emulated[0]['message']}" in message
        assert not artifact.exists()


@pytest.mark.slow
def test_a_declined_fusion_is_refused_only_on_request(tmp_path):
    """A norm's gradient holds whole rows, and 128 such rows do not fit in shared memory."""
    flags = ("--batch", 2, "--seq", 4096, "--recipe", "block")
    (remark, *_) = compile_program(LLAMA, tmp_path, *flags, "--require-native")[1]["remarks"]
    assert remark["kind"] == "declined_fusion"
    message = error_of("te-compile", LLAMA, "-o", tmp_path / "a.tem", *flags, "--require-fusion")
    assert f"--require-fusion is set, but {remark['message']}" in message
    compile_program(LINEAR, tmp_path, "--recipe", "block", "--require-fusion")


def test_require_native_refuses_generic_attention(tmp_path):
    source = tmp_path / "wide.mlir"
    source.write_text((PROGRAMS / "gpt2_block.mlir").read_text().replace("bf16", "f32"))
    message = error_of("te-compile", source, "-o", tmp_path / "block.tem", "--require-native")
    assert "--require-native is set, but attention runs in the unfused generic kernels" in message


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("recipe", ["block", "mxfp8", "nvfp4"])
def test_weight_gradients_are_written_in_place(recipe, target):
    source = run("te-translate", "--import-hf-config", LLAMA, "--batch", 2, "--seq", 4096).stdout
    pipeline = f"--te-pipeline=recipe={recipe} target={target} gemms=library"
    plan = run("te-opt", pipeline, stdin=source).stdout
    backward = plan[plan.index("te_plan.entry @backward") :]
    buffers = re.findall(r'(%\d+) = te_plan.buffer tensor "grad\.\S+_proj.weight"', backward)
    assert len(buffers) == 7
    for buffer in buffers:
        (matrix,) = re.findall(rf"(%\d+) = te_plan.matrix {buffer} ", backward)
        assert re.search(rf"te_plan.gemm .* into {matrix} ", backward)


def test_a_layer_can_stay_in_bf16(tmp_path):
    flags = ("--recipe", "current", "--keep-bf16", "down")
    commands = commands_of(compile_program(PROGRAMS / "ragged_mlp.mlir", tmp_path, *flags)[1])
    assert commands["forward", "up.fprop"]["inputs"][0].startswith("f8E4M3FN")
    assert commands["forward", "down.fprop"]["inputs"][0].startswith("bf16")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["linear", "ragged_mlp", "llama_block"])
def test_every_dump_compiles_to_the_same_commands(tmp_path, source):
    def summary(report):
        keys = ("entry", "label", "kind", "bytes", "flops")
        commands = [[command[key] for key in keys] for command in report["commands"]]
        return commands, report["saved_bytes"], report["workspace_bytes"]

    dump = tmp_path / "new" / "dump"
    flags = (*LINEAR_FLAGS, "--dump-dir", dump)
    _, report = compile_program(PROGRAMS / f"{source}.mlir", tmp_path, *flags)
    for symbol in (command["symbol"] for command in report["commands"] if "symbol" in command):
        assert symbol in (dump / f"{symbol}.cu").read_text()
        assert (dump / f"{symbol}.cubin").read_bytes().startswith(b"\x7fELF")

    original, *later = sorted(dump.glob("*.mlir"))
    assert len(later) == 5
    assert summary(compile_program(original, tmp_path, *LINEAR_FLAGS)[1]) == summary(report)
    for phase in later:
        assert summary(compile_program(phase, tmp_path)[1]) == summary(report), phase.name
        message = error_of("te-compile", phase, "-o", tmp_path / "no.tem", *LINEAR_FLAGS)
        assert "--recipe has no effect" in message


@pytest.mark.slow
def test_processes_share_an_empty_cache(tmp_path):
    cache, artifacts = tmp_path / "cache", [tmp_path / f"{index}.tem" for index in range(8)]
    with ThreadPoolExecutor(len(artifacts)) as pool:
        tables = set(
            pool.map(lambda path: compile_with_cache(cache, path, *LINEAR_FLAGS), artifacts)
        )
    assert len(tables) == 1
    assert len({artifact.read_bytes() for artifact in artifacts}) == 1
    assert {path.suffix for path in cache.iterdir()} == {".kernel"}


def test_cache_is_used_and_keyed_by_target(tmp_path):
    cache, cold, warm = tmp_path / "cache", tmp_path / "cold.tem", tmp_path / "warm.tem"
    table = compile_with_cache(cache, cold, *LINEAR_FLAGS)
    entries = entries_of(cache)
    assert compile_with_cache(cache, warm, *LINEAR_FLAGS) == table
    assert warm.read_bytes() == cold.read_bytes()
    assert entries_of(cache) == entries
    compile_with_cache(cache, warm, *LINEAR_FLAGS, "--target", "sm_89")
    assert len(entries_of(cache)) == 2 * len(entries)


def test_damaged_cache_entries_are_compiled_again(tmp_path):
    cache, before, after = tmp_path / "cache", tmp_path / "before.tem", tmp_path / "after.tem"
    compile_with_cache(cache, before, *LINEAR_FLAGS)
    intact = {path: path.read_bytes() for path in sorted(cache.iterdir())}
    emptied, cut, flipped, *_ = intact
    emptied.write_bytes(b"")
    cut.write_bytes(intact[cut][:-100])
    flipped.write_bytes(intact[flipped][:-1] + bytes([intact[flipped][-1] ^ 1]))
    compile_with_cache(cache, after, *LINEAR_FLAGS)
    assert after.read_bytes() == before.read_bytes()
    assert {path: path.read_bytes() for path in cache.iterdir()} == intact


def test_cache_evicts_what_was_used_longest_ago(tmp_path):
    cache, artifact = tmp_path / "cache", tmp_path / "linear.tem"
    compile_with_cache(cache, artifact)
    missing, *used = entries = sorted(cache.iterdir())
    needed = sum(path.stat().st_size for path in entries)
    missing.unlink()
    older, newer = (cache / f"{digit * 64}.kernel" for digit in "f0")
    foreign = [cache / "notes.kernel", cache / ("0" * 64)]
    for path in (older, newer, *foreign):
        path.write_bytes(bytes(1000))
    for day, path in enumerate([*foreign, *used, older, newer]):
        os.utime(path, (86400 * day,) * 2)
    compile_with_cache(cache, artifact, size=needed + 1999)
    assert used
    assert set(cache.iterdir()) == {*entries, newer, *foreign}


@pytest.mark.slow
def test_processes_evict_beside_each_other(tmp_path):
    cache, artifacts = tmp_path / "cache", [tmp_path / f"{index}.tem" for index in range(6)]
    with ThreadPoolExecutor(3) as pool:
        tables = set(pool.map(lambda path: compile_with_cache(cache, path, size="1K"), artifacts))
    (table,) = tables
    assert "remark" not in table
    assert len({artifact.read_bytes() for artifact in artifacts}) == 1
    assert not entries_of(cache)


@pytest.mark.parametrize("size", ["much", "-1", "1.5G", "G", "2GB"])
def test_a_bad_cache_size_is_an_error(tmp_path, size):
    env = {"TE_MLIR_CACHE_SIZE": size}
    message = error_of("te-compile", LINEAR, "-o", tmp_path / "linear.tem", env=env)
    assert f"which may end in K, M or G, not '{size}'" in message


def test_cache_defaults_to_the_users_cache_folder(tmp_path):
    env = {"TE_MLIR_CACHE_DIR": "", "XDG_CACHE_HOME": tmp_path}
    run("te-compile", LINEAR, "-o", tmp_path / "linear.tem", env=env)
    assert entries_of(tmp_path / "te-mlir")


def test_an_unusable_cache_is_reported_and_not_needed(tmp_path):
    (tmp_path / "file").touch()
    table = compile_with_cache(tmp_path / "file" / "cache", tmp_path / "linear.tem", *LINEAR_FLAGS)
    assert table.count("remark: kernels are not cached") == 1
    assert (tmp_path / "linear.tem").is_file()


def assert_refused(folder, expected, source, *flags):
    """One line of error, and the old artifact is all that the output folder holds."""
    outputs = folder / "outputs"
    outputs.mkdir()
    artifact = outputs / "old.tem"
    artifact.write_text("old")
    message = error_of(
        "te-compile", source, "-o", artifact, "--report", outputs / "new.json", *flags
    )
    assert message.startswith("te-compile: error: ")
    assert message.count("\n") == 1
    assert expected in message
    assert {path.name: path.read_text() for path in outputs.iterdir()} == {"old.tem": "old"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--recipe fp6", "--recipe takes bf16, delayed, current, block, mxfp8 or nvfp4, not 'fp6'"),
        ("--recipe current --square-weights=false", "needs --recipe block, mxfp8 or nvfp4"),
        ("--recipe block --hadamard", "--hadamard needs --recipe nvfp4"),
        ("--stats", "the program quantizes nothing"),
        ("--target sm_90", "unknown target 'sm_90'"),
        ("--save none", "--save takes all or minimal"),
        ("--batch 0", "--batch takes a whole number from 1 to 2147483647, not '0'"),
        ("--seq 1e3", "--seq takes a whole number"),
        ("--dropout nan", "--dropout takes a number"),
        ("--inference=maybe", "--inference takes true or false"),
        ("--batch 2", "--batch applies to a Hugging Face config"),
        ("--fp8-format hybrid", "--fp8-format needs --recipe delayed, current, block or mxfp8"),
        ("--recipe current --margin 0", "--margin needs --recipe delayed"),
        ("--recipe delayed --power-of-two-scales", "needs --recipe current"),
        ("--inference --save minimal", "cannot go with --inference"),
        ("--recipe current --keep-bf16 nowhere", "nowhere"),
        ("--recipe current --keep-bf16 linear,", "--keep-bf16 takes names with commas"),
        ("--dump-dir /dev/null/dump", "cannot create /dev/null/dump"),
    ],
)
def test_bad_options(tmp_path, flags, expected):
    assert_refused(tmp_path, expected, LINEAR, *flags.split())


def test_unknown_flags_are_refused(tmp_path):
    assert "--pp" in error_of("te-compile", LINEAR, "-o", tmp_path / "linear.tem", "--pp", 2)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("missing.mlir", None, "cannot read"),
        ("empty.mlir", "", "no entry point"),
        ("cut.mlir", LINEAR.read_text()[:-30], "cut.mlir:"),
        ("shapes.mlir", LINEAR.read_text().replace("96x64", "96x65"), "'te.dense' op"),
        ("binary.mlir", "\x00\x01\x02", "binary.mlir:"),
        ("old.tem", "TEM1", "compiled already"),
        ("cut.json", '{"model_type": "llama"', "cut.json"),
        ("config.json", json.dumps({"model_type": "bert"}), "bert"),
    ],
    ids=["missing", "empty", "cut", "shapes", "binary", "artifact", "cut-config", "model"],
)
def test_bad_sources(tmp_path, name, text, expected):
    if text is not None:
        (tmp_path / name).write_text(text)
    assert_refused(tmp_path, expected, tmp_path / name)


def test_sizes_that_no_gpu_could_run_are_refused(tmp_path):
    assert_refused(tmp_path, "at most", MODELS / "gpt2.json", "--batch", 2**20, "--seq", 2**20)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("-o linear.mlir", "must be different files"),
        ("-o a --report ./a", "must be different files"),
        ("-o missing/a --report b", "there is no folder missing"),
        ("-o .", "expected the name of a file"),
    ],
)
def test_bad_outputs(tmp_path, outputs, expected):
    source = tmp_path / "linear.mlir"
    source.write_text(LINEAR.read_text())
    assert expected in error_of("te-compile", source, *outputs.split(), cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_text() == LINEAR.read_text()


def test_a_full_disk_is_an_error_and_leaves_no_report(tmp_path):
    flags = ("-o", "/dev/full", "--report", tmp_path / "report.json")
    assert "No space left" in error_of("te-compile", LINEAR, *flags)
    assert not any(tmp_path.iterdir())


def test_a_replaced_artifact_keeps_its_permissions(tmp_path):
    artifact = tmp_path / "linear.tem"
    artifact.touch(mode=0o600)
    run("te-compile", LINEAR, "-o", artifact)
    assert artifact.stat().st_size > 0
    assert artifact.stat().st_mode & 0o777 == 0o600


def test_translation_does_not_replace_its_input(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(LLAMA.read_text())
    message = error_of("te-translate", "--import-hf-config", config, "-o", config)
    assert "must be different files" in message
    assert config.read_text() == LLAMA.read_text()


@pytest.mark.parametrize("name", ["te-compile", "te-run", "te-translate"])
def test_version_is_the_projects(name):
    assert re.fullmatch(r"TE-MLIR \d+\.\d+\.\d+\n", run(name, "--version").stdout)
