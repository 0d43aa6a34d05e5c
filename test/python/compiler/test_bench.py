"""The parts of the benchmark that need no GPU, and one short run where there is one."""

import json
import lzma
import math
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest

from bench.cases import Case, parse_variant
from bench.launches import Activity, list_activities, time_commands
from bench.order import shuffle_turns
from bench.tables import add_comparisons, format_results
from bench.worker import Worker
from harness import ROOT, source_file
from whole_models import TINY, write_tokens


def test_variant_separates_its_options_from_the_compilers():
    variant = parse_variant("lean --save minimal --only linear,gpt2-block/current")
    assert (variant.name, variant.compile_flags) == ("lean", ("--save", "minimal"))
    assert variant.applies_to("linear", "delayed")
    assert variant.applies_to("gpt2-block", "current")
    assert not variant.applies_to("gpt2-block", "delayed")


def test_a_compiler_error_is_a_result(tmp_path):
    variant = parse_variant("bad --save everything")
    outcome = Case("linear", "current", variant, tmp_path / "linear.tem").compile()
    assert "everything" in outcome["error"]


def make_trace():
    """Three commands, of which the second is two activities and the third is none."""
    steps = [[("cast", us), ("fill", 1), ("gemm", 10 * us)] for us in (99, 2, 3, 7)]
    marked = [("mark", 1), ("cast", 50), ("mark", 1), ("fill", 1), ("gemm", 50), *[("mark", 1)] * 2]
    return [Activity(*activity) for step in [*steps, marked] for activity in step]


def test_an_early_launch_is_not_charged_for_its_wait():
    spans = [(2, 14, "early"), (0, 10, "first"), (20, 23, "late")]
    assert list_activities(spans) == [("first", 10), ("early", 4), ("late", 3)]


def test_activities_are_attributed_to_commands():
    times = time_commands(make_trace()[1:], commands=3, steps=3)
    assert [command["us"] for command in times] == [3, 31, 0]


def test_a_trace_with_a_gap_is_refused():
    trace = make_trace()
    del trace[7]
    with pytest.raises(RuntimeError, match="same kernels"):
        time_commands(trace, commands=3, steps=3)


@pytest.mark.parametrize("count", [2, 3, 9])
def test_each_round_has_every_variant_and_none_always_follows_the_same(count):
    order = shuffle_turns(range(count), rounds=7)
    rounds = [sorted(order[at : at + count]) for at in range(0, len(order), count)]
    assert rounds == [list(range(count))] * 7
    for variant in range(count):
        assert len({order[at - 1] for at in range(count, len(order)) if order[at] == variant}) > 1


def test_recorded_times_are_scaled_by_the_control():
    cast = {"entry": "forward", "label": "cast", "kind": "kernel", "bytes": 270e6, "us": 100}
    gemm = cast | {"label": "fc", "kind": "gemm", "flops": 96e9, "inputs": ["4x4xf8E4M3FN"]}
    case = {"workload": "llama8b-block", "recipe": "delayed", "variant": "default"}
    case |= {"direct_ms": 12.0, "graph_ms": 10.0, "launches": [cast, gemm]}
    results = {
        "card": "NVIDIA H100 80GB HBM3",
        "torch": "2",
        "ceilings": {"copy_tbps": 3.0, "fp8_tflops": 1200, "bf16_tflops": 600},
        "peers": {"llama8b-block": {"compile_ms": 19.12 * 1.1}},
        "cases": [case],
        "failures": [],
    }
    add_comparisons(results)
    assert (cast["share"], gemm["share"]) == pytest.approx((0.9, 0.8))
    assert (case["speedup"], case["scaled_speedup"]) == pytest.approx((1.321, 1.4531))
    assert format_results(results).splitlines()[-2].split()[3:] == (
        ["12.000", "10.000", "21.032", "13.21", "1.321", "14.53", "1.453", "1.29"]
    )


class TestWorker:
    """This module stands in for the measurements."""

    def test_an_error_keeps_the_process(self):
        with Worker(__name__, timeout=120) as worker:
            process = worker.call("behave", "well")
            assert worker.call("behave", "raise") == {"error": "behave: refused"}
            assert worker.call("behave", "well") == process

    @pytest.mark.parametrize("fault", ["lose the device", "exit", "hang"])
    def test_a_fault_replaces_the_process(self, fault):
        with Worker(__name__, timeout=120) as worker:
            process = worker.call("behave", "well")
            worker.timeout = 2
            assert "error" in worker.call("behave", fault)
            worker.timeout = 120
            assert worker.call("behave", "well")["pid"] != process["pid"]


def start():
    os.environ["DEVICE"] = "usable"


def check_device():
    assert os.environ["DEVICE"] == "usable"


def behave(how):
    if how == "well":
        return {"pid": os.getpid()}
    if how == "exit":
        os._exit(1)
    if how == "hang":
        time.sleep(600)
    if how == "lose the device":
        os.environ["DEVICE"] = "lost"
    raise RuntimeError("refused")


@pytest.mark.slow
def test_a_whole_model_is_timed_beside_its_peer(tmp_path):
    """It runs on the GPU if there is one."""
    path = tmp_path / "results.json"
    flags = ["--models=tiny", "--peers=convert", "--rounds=2", "--seconds=0.01", f"--json={path}"]
    variants = ["--variant=plain --recipe bf16", "--variant=bad --save everything"]
    command = [sys.executable, "-m", "bench.training", *flags, *variants]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    results = json.loads(path.read_text())["models"]["tiny"]
    assert done.returncode == 1
    assert "everything" in results.pop("bad")["error"]
    assert [*results] == re.findall(r"^\| (\w+) \| \d", done.stdout, re.M) == ["convert", "plain"]
    for result in results.values():
        assert "error" not in result
        assert len(result["ms"]) == 2
        # A model with random weights takes all tokens for equally likely.
        assert result["loss"] == pytest.approx(math.log(256), rel=0.1)


def test_recipes_are_compared_by_their_validation_loss(tmp_path):
    tokens = write_tokens(tmp_path / "tokens.bin", np.arange(200) % 7)
    (packed := tmp_path / "tokens.bin.xz").write_bytes(lzma.compress(tokens.read_bytes()))
    flags = ["--runs=bf16,current+head", "--steps=4", "--batch=2", "--seq=32", "--device=cpu"]
    files = [packed, tokens, tmp_path / "runs.json", "--model", source_file(TINY, tmp_path)]
    command = [sys.executable, "-m", "bench.convergence", "train", *files, *flags]
    table = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    runs = json.loads((tmp_path / "runs.json").read_text())
    plain, quantized = (run["validation"] for run in runs.values())
    assert plain["4"] < plain["1"]
    assert 0 < abs(excess := quantized["4"] / plain["4"] - 1) < 0.05
    assert f"| {quantized['4']:.3f} | {excess:+.2%} | 0 |" in table


@pytest.mark.gpu
def test_short_run(tmp_path):
    path = tmp_path / "results.json"
    flags = ["--workloads=linear", "--recipes=delayed", "--peers=eager", "--seconds=0.05"]
    command = [sys.executable, "-m", "bench", *flags, f"--json={path}"]
    subprocess.run(command, cwd=ROOT, check=True)
    (case,) = json.loads(path.read_text())["cases"]
    assert len(case["launches"]) == case["report"]["launches"]
    assert all(launch["us"] > 0 for launch in case["launches"])


@pytest.mark.gpu
def test_a_small_module_is_timed_beside_pytorch():
    command = [sys.executable, "-m", "bench.modules", "linear-1024"]
    table = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"^\| linear-1024 \| (.+?) \| ([\d.]+) \| ([\d.]+) \|", table, re.M)
    layers = ["PyTorch bf16", "TE-MLIR bf16", "TE-MLIR delayed", "graph, delayed"]
    assert [layer for layer, *_ in rows] == layers
    assert all(float(host) > 0 and float(total) > 0 for _, host, total in rows)
