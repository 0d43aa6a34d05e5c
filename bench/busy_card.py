"""Times steps while another kernel holds some multiprocessors, as NCCL does under DDP and FSDP.

A step's excess is its time over what the smaller share of the card explains.
"""

import argparse
import ctypes
import math
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import measure
from bench.cases import Case, Variant, parse_list
from bench.order import shuffle_turns
from bench.runtime import Program
from bench.step import Step
from bench.workloads import WORKLOADS

HELD = (0, 2, 8, 16, 32)
ROUNDS = 3
TURN_SECONDS = 0.1
# As NCCL's, its blocks leave no room for a GEMM's beside them.
THREADS, SHARED_BYTES = 512, 40000
SLEEP = b""".version 8.0
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 nanoseconds) {
  .reg .pred early; .reg .u64 end, now;
  ld.param.u64 end, [nanoseconds]; mov.u64 now, %globaltimer; add.u64 end, end, now;
again:
  nanosleep.u32 100000; mov.u64 now, %globaltimer; setp.lt.u64 early, now, end; @early bra again;
  ret;
}"""


class Holder:
    """A kernel that sleeps on a stream of its own."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream(priority=-1)  # type: ignore[no-untyped-call]
        self._driver, self._kernel = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        module = ctypes.c_void_p()
        self._call("cuModuleLoadData", ctypes.byref(module), SLEEP)
        self._call("cuModuleGetFunction", ctypes.byref(self._kernel), module, b"hold")

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with {status}")

    def hold(self, blocks: int, seconds: float) -> None:
        nanoseconds = ctypes.c_uint64(round(1e9 * seconds))
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(nanoseconds))
        stream = ctypes.c_void_p(self.stream.cuda_stream)
        grid = (blocks, 1, 1, THREADS, 1, 1, SHARED_BYTES)
        self._call("cuLaunchKernel", self._kernel, *grid, stream, parameters, None)
        time.sleep(0.002)


def take_turn(step: Step, steps: int, holder: Holder, held: int) -> float:
    """Milliseconds. The first half of the steps brings the card back to its sustained clock."""
    if held:
        holder.hold(held, 3.5 * TURN_SECONDS)
    events = []
    for _ in range(2):
        for _ in range(steps):
            step.run()
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)))  # type: ignore[no-untyped-call]
    events[1].synchronize()
    if held and holder.stream.query():
        raise RuntimeError(
            f"with {held} multiprocessors held, the steps outlasted the other kernel"
        )
    torch.cuda.synchronize()
    return float(events[0].elapsed_time(events[1])) / steps


def compare(case: Case, holder: Holder) -> str:
    step = Step(Program(case.artifact), measure.DEVICE)
    steps = math.ceil(1e3 * TURN_SECONDS / measure.step_ms(step.run, 0.01))
    turns: dict[int, list[float]] = {held: [] for held in HELD}
    for held in shuffle_turns(HELD, ROUNDS):
        turns[held].append(take_turn(step, steps, holder, held))
    step.result_norms()
    whole = torch.cuda.get_device_properties().multi_processor_count
    free, *busy = (statistics.median(turns[held]) for held in HELD)
    cells = [
        f"{ms:.2f} ({ms / free * (whole - held) / whole - 1:+.1%})"
        for held, ms in zip(HELD[1:], busy, strict=True)
    ]
    return f"| `{case.workload}` | {free:.2f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.busy_card", description=__doc__)
    usual = "llama8b-mlp,llama8b-block,qwen3-moe-block"
    parser.add_argument("--workloads", type=parse_list(WORKLOADS), default=usual)
    parser.add_argument("--recipe", default="delayed")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench: there is no CUDA device\n")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        cases = [
            Case(name, options.recipe, Variant("default"), Path(folder, f"{name}.tem"))
            for name in options.workloads
        ]
        for result in pool.map(Case.compile, cases):
            if "error" in result:
                parser.exit(1, f"bench: {result['error']}\n")
        measure.start()
        holder = Holder()
        print(f"{measure.describe_card()['card']}; milliseconds, and the excess")
        print(f"| Held | {' | '.join(map(str, HELD))} |\n{'| --- ' * (len(HELD) + 1)}|")
        for case in cases:
            print(compare(case, holder), flush=True)


if __name__ == "__main__":
    main()
