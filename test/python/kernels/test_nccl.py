"""Sharded programs on real NCCL, a process for each rank, against the interpreter."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import rank_programs
import ring_epilogues
from harness import PROGRAMS, compile_program, load, program, run, save
from harness.programs import SUPPORT
from harness.ranks import LOCAL_NCCL, TIMEOUT_SECONDS, finish, sharing_cards, started
from whole_models import assert_agree, draw_batch, write_tokens

pytestmark = pytest.mark.gpu

# Of ncclUint8, ncclFloat32 and ncclBfloat16.
NCCL_WIDTHS = {1: 1, 7: 4, 9: 2}

REDUCED_AMAX = """
!x = tensor<768x32xbf16>
!codes = !te.quantized<tensor<768x32xf8E4M3FN>, rowwise>
func.func @forward(%x: !x {te.name = "x"})
    -> (!x {te.name = "y"}, tensor<f32> {te.name = "scale"}) {
  %own = te.amax %x : (!x) -> tensor<f32>
  %amax = te.all_reduce max %own over <"stage", 2> : (tensor<f32>) -> tensor<f32>
  %scale = te.compute_scale %amax for f8E4M3FN : (tensor<f32>) -> tensor<f32>
  %codes = te.quantize %x, %scale : (!x, tensor<f32>) -> !codes
  %y = te.dequantize %codes : (!codes) -> !x
  return %y, %scale : !x, tensor<f32>
}
"""


def build(folder, name, source, *flags):
    (folder / name).mkdir()
    return compile_program(source, folder / name, *flags)[0].rename(folder / f"{name}.tem")


def te_run(artifact, *flags):
    return [
        program("te-run"),
        artifact,
        "--device",
        "cuda",
        "--rendezvous",
        artifact.parent,
        *flags,
    ]


def check(artifact, ranks, *flags):
    with started([te_run(artifact, "--check", *flags)] * ranks) as processes:
        table, *others = finish(processes)
    print(table)
    assert " ok\n" in table
    assert not any("tolerance" in printed for printed in others)


def run_ranks(artifact, ranks, inputs, *flags):
    outputs = artifact.with_suffix(".safetensors")
    flags += ("--inputs", save(artifact.with_suffix(".inputs"), inputs), "--outputs", outputs)
    with started([te_run(artifact, *flags)] * ranks) as processes:
        finish(processes)
    return load(outputs)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("recipe", ["delayed", "current", "mxfp8"])
def test_dense_and_mlp(tmp_path, recipe, ranks):
    flags = ("--recipe", recipe, "--tp", ranks, "--sequence-parallel", "--overlap", "always")
    check(build(tmp_path, "mlp", rank_programs.dense_and_mlp(), *flags), ranks, "--steps", 2)


def count_launches(folder, label):
    commands = json.loads((folder / "report.json").read_text())["commands"]
    return sum(each["label"].startswith(label) for each in commands)


@pytest.mark.parametrize("recipe", ["bf16", "current", "block"])
def test_a_ring_with_epilogues(tmp_path, recipe):
    flags = ("--recipe", recipe, *ring_epilogues.get_flags(2))
    artifact = build(tmp_path, "mlp", ring_epilogues.mlp(512, "gelu", 256), *flags)
    for label in ("up_fprop_gelu", "down_dgrad_gelu_grad"):
        assert count_launches(tmp_path / "mlp", label) == 2
    check(artifact, 2)


def test_a_ring_with_rope_as_its_epilogue(tmp_path):
    flags = ("--seq", 256, "--recipe", "delayed", *ring_epilogues.get_flags(2))
    artifact = build(tmp_path, "block", rank_programs.BLOCK | {"head_dim": 64}, *flags)
    assert count_launches(tmp_path / "block", "self_attn_qkv_proj_fprop_copy_rope") == 2
    check(artifact, 2, "--steps", 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_epilogues_of_a_ring_cast_as_one_process_would(tmp_path, cpu, rng, ranks):
    names = iter(("cold", "warm"))

    def run_kernels(source, inputs, *flags):
        artifact = build(tmp_path, next(names), source, *flags)
        for label in ("up_fprop_swiglu_amax_quantize", "down_dgrad_swiglu_grad"):
            assert count_launches(artifact.with_suffix(""), label) == ranks
        return run_ranks(artifact, ranks, inputs)

    ring_epilogues.check_cold_and_warm_steps(run_kernels, cpu, rng, ranks, 0.02)


@pytest.mark.parametrize(
    ("config", "split", "ranks"),
    [
        (rank_programs.BLOCK, ("--cp", 2, "--tp", 2), 4),
        (rank_programs.EXPERTS, ("--ep", 2, "--expert-capacity", 2), 2),
    ],
    ids=["context", "experts"],
)
def test_block(tmp_path, config, split, ranks):
    check(build(tmp_path, "block", config, "--batch", 2, "--seq", 64, *split), ranks)


def check_and_count(artifact, ranks):
    """For each rank, the bytes that NCCL's own log says it sent to others, by the kind of call."""
    logs = [artifact.with_suffix(f".{rank}.log") for rank in range(ranks)]
    commands = [["env", f"NCCL_DEBUG_FILE={log}", *te_run(artifact, "--check")] for log in logs]
    with started(commands, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="COLL") as processes:
        table = finish(processes)[0]
    assert " ok\n" in table
    sent = [count_sent_bytes(log.read_text(), rank, ranks) for rank, log in enumerate(logs)]
    print(table, sent)
    return sent


def count_sent_bytes(log, rank, ranks):
    sent = dict.fromkeys(("Send", "AllGather", "ReduceScatter", "AlltoAll"), 0)
    for call, *numbers in re.findall(
        r"(\w+): opCount .* count (\d+) datatype (\d+) op \d+ root (\d+)", log
    ):
        count, datatype, peer = map(int, numbers)
        # The ranks also gather the 64-bit fingerprints of their programs.
        if call in sent and datatype in NCCL_WIDTHS:
            sent[call] += (
                count * NCCL_WIDTHS[datatype] * (peer != rank if call == "Send" else ranks - 1)
            )
    return sent


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("comm_type", ["p2p", "all_gather"])
def test_ring_attention_sends_keys_twice_and_their_gradients_once(tmp_path, comm_type, ranks):
    flags = ("--batch", 2, "--seq", 512, "--cp", ranks, "--cp-comm-type", comm_type)
    artifact = build(tmp_path, "block", rank_programs.WIDE_HEADS, *flags)
    others = (ranks - 1) * 2 * (2 * 512 // ranks) * 64 * 2
    expected = (
        {"Send": 3 * others}
        if comm_type == "p2p"
        else {"AllGather": 2 * others, "ReduceScatter": others}
    )
    for sent in check_and_count(artifact, ranks):
        assert {call: count for call, count in sent.items() if count} == expected


@pytest.mark.parametrize("comm_type", ["p2p", "all_gather"])
def test_ring_attention_drops_what_the_interpreter_does(tmp_path, comm_type):
    flags = ("--seq", 512, "--dropout", 0.5, "--cp", 2, "--cp-comm-type", comm_type)
    check(build(tmp_path, "block", rank_programs.WIDE_HEADS, *flags), 2)


@pytest.mark.parametrize(("ranks", "recipe"), [(2, "bf16"), (4, "bf16"), (2, "mxfp8")])
def test_experts_get_only_the_rows_that_are_routed(tmp_path, ranks, recipe):
    flags = ("--batch", 4, "--seq", 64, "--ep", ranks, "--recipe", recipe)
    sent = check_and_count(build(tmp_path, "block", rank_programs.EXPERTS, *flags), ranks)
    # A token has two experts. Its rows go there and back in each pass, and those that stay on their
    # rank are not sent. Under MXFP8 they go there as codes, with a scale for each 32.
    row_bytes = 2 * (256 + (256 if recipe == "bf16" else 128 + 4))
    rows, rest = divmod(sum(each["Send"] for each in sent), row_bytes)
    assert rest == 0
    assert rows == pytest.approx(4 * 64 * 2 * (ranks - 1) / ranks, rel=0.2)
    assert all(each["AlltoAll"] == 4 * 4 * (ranks - 1) // ranks for each in sent)


def test_a_whole_model_trains_on_a_split_vocabulary(tmp_path):
    flags = ("--whole-model", "--batch", 2, "--seq", 32, "--tp", 2, "--sequence-parallel")
    artifact = build(tmp_path, "model", rank_programs.TIED_MODEL, *flags, "--optimizer=adamw")
    tokens = write_tokens(tmp_path / "tokens.bin", [*range(0, 96, 3)] * 20)
    training = ("--data", tokens, "--steps", 3, "--learning-rate", 0.001, "--log")
    logs = [tmp_path / f"{device}.jsonl" for device in ("cuda", "cpu")]
    with started([te_run(artifact, *training, logs[0])] * 2) as processes:
        finish(processes)
    run("te-run", artifact, "--device", "cpu", *training, logs[1])
    ours, expected = ([json.loads(line) for line in log.read_text().splitlines()] for log in logs)
    for key in ("loss", "grad_norm"):
        assert [each[key] for each in ours] == pytest.approx(
            [each[key] for each in expected], rel=0.03
        )


@pytest.mark.parametrize(
    ("batch", "split"),
    [(2, ("--cp", 2)), (1, ("--cp", 2, "--cp-comm-type", "p2p")), (2, ("--ep", 2))],
    ids=["a2a", "p2p", "experts"],
)
def test_a_whole_model_of_packed_documents_matches_one_process(tmp_path, cpu, rng, batch, split):
    """The second document runs from one rank's tokens into the other's."""
    config = rank_programs.TIED_MODEL | {"head_dim": 64}
    if "--ep" in split:
        # A token takes both experts, so that no rounding can change its choice.
        config |= {"model_type": "mixtral", "num_local_experts": 2}
    flags = ("--whole-model", "--batch", batch, "--seq", 128 // batch, "--documents", 3)
    inputs = draw_batch(rng, (batch, 128 // batch), 96) | {"offsets": np.int32([21, 90, 119])}
    artifact = build(tmp_path, "model", config, *flags, *split)
    actual = run_ranks(artifact, 2, inputs, "--fill-missing")
    expected = cpu.run(config, inputs, *flags, "--fill-missing")
    assert_agree(actual, {name: expected[name] for name in expected if name != "error_flags"})


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_codes_arrive_intact_under(tmp_path, launcher):
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    flags = {
        "torchrun": ["--no-python", "--nproc-per-node=2", "--master-addr=127.0.0.1"],
        "mpirun": ["-n", "2", "--oversubscribe", "--allow-run-as-root"],
    }[launcher]
    if launcher == "torchrun":
        flags += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    source = tmp_path / "moves.mlir"
    source.write_text(rank_programs.moves_of_codes(2, ["columns", "vector_rows", "fp4_columns"]))
    command = [program("te-run"), source, "--as-is", "--device", "cuda", "--check"]
    result = subprocess.run(
        [launcher, *flags, *sharing_cards(command, 2)],
        env=os.environ | LOCAL_NCCL | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("error 0.00e+00") == 7
    assert not list(tmp_path.glob("te-run-*/*"))


def test_communicators_from_python(tmp_path):
    """A stage of a pipeline, overlap against none, and a graph on the caller's communicator."""
    pytest.importorskip("torch")
    build(tmp_path, "amax", REDUCED_AMAX, "--inference")
    build(tmp_path, "ring", rank_programs.ring_of_gemms(4), "--inference")
    build(tmp_path, "rows", rank_programs.counted_rows(4), "--inference")
    for overlap in ("never", "always"):
        flags = ("--tp", 2, "--sequence-parallel", "--overlap", overlap)
        build(tmp_path, overlap, PROGRAMS / "linear.mlir", *flags)
    assert "ring_exchange" in (tmp_path / "always" / "report.json").read_text()
    worker = SUPPORT / "nccl_worker.py"
    with started([[sys.executable, worker, tmp_path]] * 4) as processes:
        finish(processes)


def test_ranks_with_different_programs_are_refused(tmp_path):
    ring = rank_programs.ring_of_gemms
    artifacts = [build(tmp_path, f"ring{rows}", ring(2, rows), "--inference") for rows in (32, 64)]
    with started([te_run(artifact) for artifact in artifacts]) as processes:
        for printed in finish(processes, status=1):
            assert "of group 'tp' hold different programs" in printed


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stuck"])
def test_a_lost_rank_ends_the_others(tmp_path, fate):
    artifact = build(tmp_path, "ring", rank_programs.ring_of_gemms(3), "--inference")
    command = te_run(artifact, "--steps", 10**9, "--timeout", 12)
    with started([command] * 3, NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="COLL") as processes:
        # NCCL logs each call, so the second of these comes after a whole step.
        scatters = (line for line in processes[1].stdout if "ReduceScatter: opCount" in line)
        next(scatters)
        next(scatters)
        processes[1].send_signal(fate)
        start = time.monotonic()
        printed = finish([processes[0], processes[2]], status=1)
    for text in printed:
        message = text.partition("te-run: error: ")[2].partition("\n")[0]
        print(message, f"after {time.monotonic() - start:.1f} s")
        assert "has lost a peer" in message or "remote process exited" in message


def test_one_rank_is_timed_alone(tmp_path):
    artifact = build(tmp_path, "ring", rank_programs.ring_of_gemms(8), "--inference")
    command = ("te-run", artifact, "--device", "cuda")
    assert "step" in run(*command, "--alone", "--benchmark").stdout
