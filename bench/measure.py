"""The measurements. Each runs in the worker process, and returns fields of the results."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from bench import peer
from bench.cases import Case, Json
from bench.launches import list_activities, time_commands
from bench.order import shuffle_turns
from bench.runtime import Program
from bench.step import Step
from bench.workloads import WORKLOADS

DEVICE = "cuda"


def start() -> None:
    # The default stream cannot be captured in a graph.
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    check_device()


def check_device() -> None:
    """Raises if the CUDA context is lost."""
    torch.ones(1, device=DEVICE).item()


def step_ms(step: Callable[[], object], seconds: float) -> float:
    """Wall clock over back-to-back steps: the median of three runs that last `seconds` together."""

    def run(count: int) -> float:
        torch.cuda.synchronize()
        begin = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - begin) / count

    run(3)
    # Sizing the runs doubles as a warm-up as long as one of them.
    estimate = run(math.ceil(seconds / 3 / run(5)))
    count = max(5, math.ceil(seconds / 3 / estimate))
    return 1e3 * statistics.median(run(count) for _ in range(3))


def describe_card() -> Json:
    return {"card": torch.cuda.get_device_name(), "torch": str(torch.__version__)}


def measure_ceilings(seconds: float, size: int = 8192) -> Json:
    """Sustained rates on random data. A copy counts the bytes read and those written."""
    source = torch.randn(8 * size * size, device=DEVICE, dtype=torch.bfloat16)
    target = torch.empty_like(source)
    a, b = source[: 2 * size * size].view(2, size, size)
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    one = torch.ones((), device=DEVICE)

    def fp8_product() -> torch.Tensor:
        return torch._scaled_mm(a8, b8.t(), one, one, out_dtype=a.dtype, use_fast_accum=True)

    return {
        "copy_tbps": 2 * source.nbytes / step_ms(lambda: target.copy_(source), seconds) / 1e9,
        "bf16_tflops": 2 * size**3 / step_ms(lambda: a @ b.t(), seconds) / 1e9,
        "fp8_tflops": 2 * size**3 / step_ms(fp8_product, seconds) / 1e9,
    }


@functools.cache
def _build_peer(workload: str, mode: str) -> Callable[[], None]:
    return peer.build_step(WORKLOADS[workload], DEVICE, compiled=mode == "compile")


def prepare_peer(workload: str, mode: str) -> Json:
    """The first step compiles the backward pass."""
    _build_peer(workload, mode)()
    torch.cuda.synchronize()
    return {}


def time_peer(workload: str, mode: str, seconds: float) -> Json:
    return {f"{mode}_ms": step_ms(_build_peer(workload, mode), seconds)}


@functools.cache
def _load(case: Case) -> Program:
    return Program(case.artifact)


def load_cases(cases: list[Case]) -> Json:
    """At once, since cuDNN compiles kernels for each. One that fails does so again when timed."""
    with ThreadPoolExecutor() as pool:
        for case in cases:
            pool.submit(_load, case)
    return {}


def time_direct(case: Case, seconds: float) -> Json:
    step = Step(_load(case), DEVICE)
    return {
        "direct_ms": step_ms(step.run, seconds),
        "norms": step.result_norms(),
        "fallbacks": step.program.fallbacks,
    }


def _capture(run: Callable[[], None], calls: int) -> torch.cuda.CUDAGraph:
    run()
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also collect garbage and empty the allocator, which takes long.
    graph.capture_begin()
    try:
        for _ in range(calls):
            run()
    finally:
        graph.capture_end()
    return graph


def time_graph(case: Case, seconds: float) -> Json:
    step = Step(_load(case), DEVICE)
    milliseconds = step_ms(_capture(step.run, 1).replay, seconds)
    step.result_norms()
    return {"graph_ms": milliseconds}


def take_turns(runs: list[Callable[[], None]], calls: int, rounds: int) -> list[list[float]]:
    """For each run, its milliseconds in each round, in which it is called so many times.

    The card lowers its clock to stay within its power limit, so it gets no rest between turns.
    """
    # As a graph, a turn does not wait for the host.
    turns = [_capture(run, calls) for run in runs]
    events, order = [], shuffle_turns(range(len(turns)), rounds + 1)
    for index in order:
        turns[index].replay()
        events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(True)))  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    times: list[list[float]] = [[] for _ in turns]
    # The first round only warms up.
    for at in range(len(turns), len(order)):
        times[order[at]].append(events[at - 1].elapsed_time(events[at]) / calls)
    return times


def time_in_turns(artifacts: dict[str, Path], seconds: float, rounds: int = 6) -> Json:
    """For each artifact, the milliseconds of its step in each round. All must compute the same."""
    steps = {name: Step(Program(path), DEVICE) for name, path in artifacts.items()}
    first = next(iter(steps.values()))
    calls = min(200, math.ceil(1e3 * seconds / (rounds + 1) / step_ms(first.run, 0.003)))
    times = take_turns([step.run for step in steps.values()], calls, rounds)

    expected = first.result_norms()
    for name, step in steps.items():
        norms = step.result_norms()
        if not all(math.isclose(norms[key], expected[key], rel_tol=1e-2) for key in expected):
            raise RuntimeError(f"the results of {name} have the norms {norms}, not {expected}")
    return {"ms": dict(zip(steps, times, strict=True))}


def time_launches(case: Case, commands: list[Json], seconds: float) -> Json:
    step = Step(_load(case), DEVICE)
    # Starting the profiler rests the card, so more steps bring it back to its sustained clocks.
    lead_in = min(200, math.ceil(1e3 * seconds / 3 / step_ms(step.run, seconds / 10)))
    return profile_commands(step, commands, lead_in)


def profile_commands(step: Step, commands: list[Json], lead_in: int, steps: int = 10) -> Json:
    """Adds to each of the report's commands its time on the device, within back-to-back steps."""
    marker = torch.zeros(1, dtype=torch.int8, device=DEVICE)
    labels: list[str] = []

    def mark(label: str) -> None:
        labels.append(label)
        marker.add_(1)

    # With a callback, the commands of side streams run in line, so that each has a time of its own.
    run_in_line = step.bind(step.entries, lambda _: None)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(lead_in + steps):
            run_in_line()
        step.bind(step.entries, mark)()
        marker.add_(1)
        torch.cuda.synchronize()

    commands = [each for entry in step.entries for each in commands if each["entry"] == entry]
    if labels != [command["label"] for command in commands]:
        raise RuntimeError(f"the runtime ran other commands than the report lists: {labels}")
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    trace = list_activities(
        (each.time_range.start, each.time_range.end, each.name) for each in events
    )
    try:
        times = time_commands(trace, len(commands), steps)
    except RuntimeError as error:
        return {"error": str(error), "trace": trace[-10 * len(commands) :]}
    return {"launches": [each | timed for each, timed in zip(commands, times, strict=True)]}
