"""The plans of sharded programs on simulated ranks, and how te-run finds its peers."""

import concurrent.futures
import json

import numpy as np
import pytest

import rank_programs
import ring_epilogues
from harness import Backend, compile_program, error_of, source_file


@pytest.fixture
def host(tmp_path):
    return Backend("host", tmp_path)


def test_codes_and_scales_of_every_layout_arrive_intact(host):
    table = host.check(rank_programs.moves_of_codes(3, rank_programs.LAYOUTS), "--as-is")
    assert table.count("error 0.00e+00") == len(table.splitlines()) == 25


def test_floats_are_moved_and_summed(host):
    assert host.check(rank_programs.moves_of_floats(3), "--as-is").count(" ok\n") == 7


@pytest.mark.parametrize("device", ["cpu", "host"])
def test_counted_rows_arrive_and_their_gradients_return(tmp_path, rng, device):
    # One count is negative, and one pair is more than a chunk holds.
    counts = np.int32([[[1, 2], [0, 0]], [[-1, 1], [4, 3]]])
    is_sent = np.arange(4) < counts.clip(0).sum(2, keepdims=True)
    x, grad = rng.standard_normal((2, 2, 2, 4, 8), np.float32)
    used = np.where(is_sent.swapaxes(0, 1), np.arange(8, dtype=np.int32).reshape(2, 4), -1)
    inputs = {"x": x.reshape(4, 4, 8), "grad.y": grad.reshape(4, 4, 8)}
    inputs |= {"sent": counts.ravel(), "used": used.reshape(4, 4)}
    outputs = Backend(device, tmp_path).run(rank_programs.counted_rows(2), inputs)
    y, back = (outputs[name].reshape(x.shape).copy() for name in ("y", "grad.x"))
    np.testing.assert_array_equal(y, (x * is_sent[..., None]).swapaxes(0, 1))
    np.testing.assert_array_equal(back[is_sent], grad.swapaxes(0, 1)[is_sent])
    # The simulator moves nothing else, and leaves NaNs there.
    np.testing.assert_array_equal(back[~is_sent], np.nan if device == "host" else 0)


def test_a_ring_needs_no_copy_and_spares_multiprocessors_only_in_flight(host, tmp_path):
    ring = rank_programs.ring_of_gemms(3)
    host.check(ring, "--as-is", "--tolerance", 1e-6)
    _, report = compile_program(ring, tmp_path, "--inference", "--nccl-sms", 8)
    keys = ("label", "stream", "waits_for", "spare_sms")
    assert [tuple(command[key] for key in keys) for command in report["commands"]] == [
        ("ring_exchange", 1, [], 0),
        ("ring_exchange.2", 1, [], 0),
        ("fc.fprop", 0, [], 8),
        ("fc.fprop.2", 0, ["ring_exchange"], 8),
        ("fc.fprop.3", 0, ["ring_exchange.2"], 0),
        ("reduce_scatter", 1, ["fc.fprop.3"], 0),
    ]
    scatter = report["commands"][-1]
    assert (scatter["group"], scatter["ranks"], scatter["bytes"]) == ("tp", 3, 2 * 64 * 128 * 4)


def test_the_timeline_follows_streams_and_events(tmp_path):
    """At this link, an exchange takes 5 + 4 us and the scatter 2 * 5 + 16."""
    ring, times, trace = rank_programs.ring_of_gemms(3), tmp_path / "times", tmp_path / "trace"
    flags = ("--inference", "--link-bandwidth", 4.096, "--link-latency", 5, "--kernel-times", times)
    kernels = {"fc.fprop": 12, "fc.fprop.2": 2, "fc.fprop.3": 3}
    times.write_text(json.dumps({"forward": kernels}))
    timeline = compile_program(ring, tmp_path, *flags, "--trace", trace)[1]["timeline"]
    assert timeline["kernel_times"] == "given"
    totals = [timeline[key] for key in ("step_us", "communication_us", "exposed_us")]
    assert totals == pytest.approx([47, 44, 4 + 26])
    spans = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert [(span["tid"], span["ts"], span["dur"]) for span in spans] == [
        *[(2, 0, 9), (2, 9, 9)],
        *[(1, 0, 12), (1, 12, 2), (1, 18, 3)],
        (2, 21, 26),
    ]

    command = ("te-compile", source_file(ring, tmp_path), "-o", tmp_path / "out.tem", *flags)
    for wrong, message in [
        ({"fc.fprop": 1}, "no time for 'fc.fprop.2' of forward"),
        (kernels | {"other": 1}, "of no kernel of this program"),
    ]:
        times.write_text(json.dumps({"forward": wrong}))
        assert message in error_of(*command)
    assert not (tmp_path / "out.tem").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "target"), [("delayed", "sm_90a"), ("block", "sm_90a"), ("nvfp4", "sm_100a")]
)
def test_sequence_parallel_layers(host, recipe, target):
    source = rank_programs.dense_and_mlp(tokens=256 if recipe == "block" else 32)
    flags = ("--recipe", recipe, "--target", target, "--tp", 2, "--sequence-parallel")
    flags += ("--overlap", "always")
    assert "grad.up.weight" in host.check(source, *flags)


@pytest.mark.slow
def test_the_epilogues_of_a_ring_cast_as_one_kernel_would(host, cpu, rng):
    ring_epilogues.check_cold_and_warm_steps(host.run, cpu, rng, 2, 0.01)


@pytest.mark.slow
def test_the_epilogues_of_a_ring_write_block_scales_in_place(host):
    flags = ("--recipe", "block", *ring_epilogues.get_flags(2))
    assert "grad.bias" in host.check(ring_epilogues.mlp(256, "gelu", 256), *flags)


@pytest.mark.slow
def test_a_block_on_a_grid_of_ranks(host):
    """Tokens travel as codes, and some find no room."""
    flags = ("--batch", 2, "--seq", 8, "--cp", 2, "--ep", 2, "--expert-capacity", 0.75)
    flags += ("--recipe", "mxfp8", "--overlap", "always")
    assert "grad.x" in host.check(rank_programs.EXPERTS, *flags)


@pytest.mark.slow
def test_experts_read_no_row_that_did_not_travel(host):
    flags = ("--batch", 2, "--seq", 8, "--ep", 2, "--recipe", "mxfp8", "--overlap", "always")
    assert "grad.x" in host.check(rank_programs.EXPERTS, *flags)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts one rank of two with no GPU in sight, and returns its error."""
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    source = source_file(rank_programs.ring_of_gemms(2), tmp_path)
    command = ("te-run", source, "--as-is", "--rendezvous", tmp_path / "messages")

    def start(*flags, rank=None, size=2):
        place = {} if rank is None else {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
        return error_of(*command, *flags, env=place | {"CUDA_VISIBLE_DEVICES": ""})

    return start


def test_a_wrong_launch_is_explained(launch):
    assert "has 2 ranks: start a process for each with `torchrun" in launch()
    assert "has 2 ranks, but WORLD_SIZE is 4" in launch(rank=0, size=4)
    assert "RANK is '2', but must be a number from 0 to 1" in launch(rank=2)
    assert "only on a sharded program with --device cuda" in launch("--device", "cpu")
    assert "only for --benchmark" in launch("--alone")
    for rank in (0, 1):
        assert f"no word from rank {1 - rank}" in launch("--timeout", 0.1, rank=rank)


def test_ranks_meet_and_leave_no_files(launch, tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        errors = list(pool.map(lambda rank: launch(rank=rank), range(2)))
    assert all("--device cpu runs the interpreter" in error for error in errors)
    assert not list((tmp_path / "messages").iterdir())
