"""Files as users save them, the names in them, and outputs that cannot be written."""

import ctypes
import json
import os
import re
import resource
import signal
import subprocess

import pytest

import te_mlir
from harness import MODELS, PROGRAMS, compile_program, error_of, load, program, run
from te_mlir import ir

LINEAR = PROGRAMS / "linear.mlir"
CONFIG = json.loads((MODELS / "llama-3.2-1b.json").read_text())
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 8, "head_dim": 8}
ENCODINGS = ["utf-8-sig", "utf-16"]


def save_as_windows_does(path, text, encoding):
    path.write_text(text, encoding=encoding, newline="\r\n")
    return path


def untidy(value):
    """The same JSON, with its keys reversed, an unknown one, and whole numbers as floats."""
    if isinstance(value, dict):
        return {key: untidy(value[key]) for key in reversed(value)} | {"comment": "größer"}
    return float(value) if type(value) is int else value


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_untidy_config_gives_the_same_block(tmp_path, encoding):
    clean = tmp_path / "clean.json"
    clean.write_text(json.dumps(CONFIG | SMALL))
    nulls = dict.fromkeys(["hidden_act", "attention_bias", "attention_dropout", "rope_parameters"])
    text = json.dumps(untidy(CONFIG | SMALL | nulls), indent=1, ensure_ascii=False)
    # Its name does not tell that it is a config.
    saved = save_as_windows_does(tmp_path / "config.txt", text, encoding)
    for read in (
        lambda path: run("te-translate", "--import-hf-config", path).stdout,
        lambda path: run("te-run", path, "--device", "cpu", "--seq", 4).stdout,
        lambda path: te_mlir.compile(path, target="cpu").ir,
    ):
        assert read(saved) == read(clean)


@pytest.mark.parametrize("encoding", [*ENCODINGS, "latin-1"])
def test_untidy_ir_gives_the_same_program(tmp_path, encoding):
    text = "// größer\n" + LINEAR.read_text().replace(
        'te.name = "bias", te.role = #te.role<parameter>',
        'te.role = #te.role<parameter>, te.name = "bias"',
    )
    saved = save_as_windows_does(tmp_path / "linear.mlir", text, encoding)
    for read in (
        lambda path: run("te-opt", path).stdout,
        lambda path: run("te-run", path, "--device", "cpu").stdout,
        lambda path: compile_program(path, tmp_path)[0].read_bytes(),
        lambda path: te_mlir.compile(path).report,
        lambda path: str(ir.Module.parse(path.read_bytes(), ir.Context())),
    ):
        assert read(saved) == read(LINEAR)


def test_attributes_of_other_dialects_are_passed_over(tmp_path):
    def add_note(text, after):
        assert after in text
        return text.replace(after, after + ', app.note = "a\\0A"')

    noted = add_note(add_note(LINEAR.read_text(), 'layer = "linear"'), 'te.name = "x"')
    assert compile_program(noted, tmp_path)[1] == compile_program(LINEAR, tmp_path)[1]


def test_an_untidy_tuning_gives_the_same_artifact(tmp_path):
    path = tmp_path / "tuning.json"
    flags = ("--recipe=current", "--tuning", path)
    problem = "gemm wgrad: f8E5M2[48x96] columnwise, f8E4M3FN[48x64] columnwise -> bf16[96x64]"
    entry = {"target": "sm_90a", "problem": problem, "settings": "library,algorithm=1.2"}
    path.write_text(json.dumps({"te_mlir_tuning": 1, "entries": [entry]}))
    clean = compile_program(LINEAR, tmp_path, *flags)[0].read_bytes()
    assert b"1.2" in clean
    tuning = untidy({"te_mlir_tuning": 1}) | {"entries": [untidy(entry) | {"device": None}]}
    save_as_windows_does(path, json.dumps(tuning, indent=1), "utf-8-sig")
    assert compile_program(LINEAR, tmp_path, *flags)[0].read_bytes() == clean


def test_kernel_times_are_read_as_any_json_is(tmp_path):
    times, trace = tmp_path / "times.json", tmp_path / "trace.json"
    flags = ("--inference", "--kernel-times", times, "--trace", trace)
    save_as_windows_does(times, json.dumps({"forward": {"linear.fprop": 7}}, indent=1), "utf-8-sig")
    compile_program(LINEAR, tmp_path, *flags)
    assert json.loads(trace.read_text())["traceEvents"][-1]["dur"] == 7
    times.write_text("[" * 10**6)
    assert "nested too deeply" in error_of("te-compile", LINEAR, "-o", "/dev/null", *flags)


ODD = '../../1 "é" \\ */ {0} %s ??/ #include <x> ' + 300 * "long"


def quote(name):
    return '"' + "".join(f"\\{byte:02X}" for byte in name) + '"'


def rename(old, name):
    """The linear layer, with another name for its layer, its input, its output or its size."""
    if old == "tokens":
        return LINEAR.read_text().replace("tokens:", quote(name) + ":")
    return LINEAR.read_text().replace(f'"{old}"', quote(name))


def test_odd_names_reach_reports_and_outputs_whole(tmp_path):
    text = rename("tokens", ODD.encode())
    for old in ("linear", "x", "y"):
        text = text.replace(f'"{old}"', quote((ODD + old).encode()))
    # Nothing can be asked of the name of a file, which remarks quote.
    source = tmp_path / 'line\nbreak "\\ \udcff.mlir'
    source.write_text(text)
    trace, dump = tmp_path / "trace.json", tmp_path / "a" / "b" / "dump"
    flags = ("--recipe", "current", "--stats", "--target", "sm_80", "--trace", trace)
    artifact, report = compile_program(source, tmp_path, *flags, "--dump-dir", dump)

    assert ODD + "linear.fprop" in [command["label"] for command in report["commands"]]
    assert "line\nbreak" in report["remarks"][0]["location"]
    assert f"backward: {ODD}linear.wgrad" in [
        event["name"] for event in json.loads(trace.read_text())["traceEvents"]
    ]
    written = [path for path in (tmp_path / "a").rglob("*.*") if path.suffix != ".cuh"]
    assert {path.parent for path in written} == {dump}
    assert not any("long" in path.read_text() for path in dump.glob("*.cu"))

    table = run("te-compile", source, "-o", artifact, *flags).stdout.splitlines()
    # A heading, two entries, an empty line and the totals.
    assert len(table) == len(report["commands"]) + len(report["remarks"]) + 5
    assert len(table[0]) < 200

    outputs = tmp_path / "outputs.safetensors"
    run("te-run", artifact, "--device", "cpu", "--outputs", outputs)
    assert {ODD + "y", f"grad.{ODD}x"} <= load(outputs).keys()


def test_a_layers_name_becomes_only_a_short_symbol():
    source = rename("linear", ODD.encode())
    plan = run("te-opt", "--te-pipeline=recipe=current gemms=alone", stdin=source).stdout
    cuda = run("te-translate", "--emit-cuda", stdin=plan).stdout
    symbols = [line for line in cuda.splitlines() if "long" in line]
    assert symbols
    assert all(re.fullmatch(r"TE_\w+\([\d, ]+\) [A-Za-z_]\w{0,199}\(", line) for line in symbols)


@pytest.mark.parametrize("old", ["linear", "x", "y", "tokens"])
def test_names_that_are_not_printable_are_refused(tmp_path, old):
    for name in (b"a\nb", b"a\0b", b"\x1b[2J", b"a\xffb"):
        message = error_of("te-compile", "-", "-o", tmp_path / "out.tem", stdin=rename(old, name))
        assert re.fullmatch(r"te-compile: error: <stdin>:\d+:\d+: .*must be UTF-8.*\n", message)


def test_names_that_would_collide_are_refused(tmp_path):
    def refuse(source, *flags):
        return error_of("te-run", "-", "--device", "cpu", *flags, stdin=source)

    outputs = ("--outputs", tmp_path / "outputs.safetensors")
    assert "cannot hold a tensor named" in refuse(rename("y", b"__metadata__"), *outputs)
    assert '"grad.weight"' in refuse(rename("x", b"grad.weight"))
    prepared = ("--recipe", "current", "--inference")
    run("te-run", LINEAR, "--device", "cpu", *prepared, *outputs)
    (codes,) = (name for name in load(outputs[1]) if name.endswith(".data"))
    assert f'"{codes}"' in refuse(rename("x", codes.encode()), *prepared)


def test_a_damaged_artifact_is_refused(tmp_path):
    artifact, _ = compile_program(LINEAR, tmp_path)
    whole = artifact.read_bytes()
    for damaged, cause in (
        (b"", "not a .tem artifact"),
        (whole[:-100], "truncated"),
        (whole.replace(b"te.gemm", b"te.germ"), "checksum does not match"),
    ):
        artifact.write_bytes(damaged)
        assert re.search(f"program.tem: .*{cause}", error_of("te-run", artifact, "--device", "cpu"))
        with pytest.raises(ValueError, match=cause):
            te_mlir.runtime.load(artifact, device="cpu")


def obey_permissions():
    """Takes CAP_DAC_OVERRIDE from root's next program, by PR_CAPBSET_DROP."""
    if os.geteuid() == 0 and ctypes.CDLL(None).prctl(24, 1, 0, 0, 0) != 0:
        raise PermissionError


def test_what_is_read_only_stays_as_it_is(tmp_path, monkeypatch):
    def compile_to(output):
        command = [program("te-compile"), LINEAR, "-o", output]
        try:
            return subprocess.run(
                command, capture_output=True, text=True, preexec_fn=obey_permissions
            )
        except subprocess.SubprocessError:
            pytest.skip("root cannot give up its right to write anywhere")

    folder, file = tmp_path / "folder", tmp_path / "old.tem"
    folder.mkdir(mode=0o555)
    file.touch(mode=0o444)
    assert "old.tem': Permission denied" in compile_to(file).stderr
    assert "its folder is not writable: Permission denied" in compile_to(folder / "new.tem").stderr
    monkeypatch.setenv("TE_MLIR_CACHE_DIR", str(folder))
    assert f"cannot write in {folder}: Permission denied" in compile_to("/dev/null").stdout
    assert (file.read_bytes(), list(folder.iterdir())) == (b"", [])


def run_on_a_full_disk(name, *args, **options):
    """No file can grow beyond 100 bytes, which binds root too."""

    def limit():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGXFSZ])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    command = [program(name), *args]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=limit, **options)


@pytest.mark.parametrize(
    "command",
    [
        ("te-compile", LINEAR, "-o"),
        ("te-compile", LINEAR, "-o", "/dev/null", "--report"),
        ("te-compile", LINEAR, "-o", "/dev/null", "--trace"),
        ("te-run", LINEAR, "--device", "cpu", "--outputs"),
        ("te-translate", "--import-hf-config", MODELS / "gpt2.json", "-o"),
        ("te-opt", LINEAR, "-o"),
    ],
    ids=lambda command: command[0] + command[-1],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, command):
    # As long as a name can be, so that a temporary one cannot be made by adding to it.
    old = tmp_path / (255 * "n")
    old.write_text("old")
    result = run_on_a_full_disk(*command, old)
    assert result.returncode == 1
    assert result.stderr.endswith(f"cannot write {old}: File too large\n")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_full_cache_is_a_remark_and_stays_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("TE_MLIR_CACHE_DIR", str(tmp_path))
    result = run_on_a_full_disk("te-compile", LINEAR, "-o", "/dev/null", check=True)
    assert result.stdout.count(f"not cached: cannot write in {tmp_path}: File too large") == 1
    assert not any(tmp_path.iterdir())
