"""Attributes the device's activities, as a profiler lists them, to the commands of a step.

A library call may be any number of kernels and fills, under names that we do not know. So a trace
ends with one step in which a marker kernel comes before each command and after the last, and that
step shows how to cut the ordinary steps before it.
"""

import itertools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from bench.cases import Json


class Activity(NamedTuple):
    name: str
    microseconds: float


def list_activities(spans: Iterable[tuple[float, float, str]]) -> list[Activity]:
    """From each activity's start, end and name.

    A kernel that is launched early waits for the one before it, and that wait is not its time.
    """
    activities, busy_until = [], -math.inf
    for start, end, name in sorted(spans):
        activities.append(Activity(name, max(end - max(start, busy_until), 0)))
        busy_until = max(busy_until, end)
    return activities


def time_commands(trace: list[Activity], commands: int, steps: int) -> list[Json]:
    """For each command, its kernels and their median time over the last `steps` ordinary steps."""
    if not trace:
        raise RuntimeError("the profiler recorded nothing on the device")
    marks = [index for index, activity in enumerate(trace) if activity.name == trace[-1].name]
    if len(marks) != commands + 1:
        raise RuntimeError(f"the trace has {len(marks)} markers for {commands} commands")
    groups = [trace[start + 1 : end] for start, end in itertools.pairwise(marks)]
    names = [activity.name for group in groups for activity in group]
    ordinary = trace[: marks[0]][-steps * len(names) :]
    if [activity.name for activity in ordinary] != names * steps:
        raise RuntimeError("the steps of the trace do not all run the same kernels")

    def median_us(position: int) -> float:
        return statistics.median(each.microseconds for each in ordinary[position :: len(names)])

    positions = itertools.count()
    timed: list[Json] = []
    for group in groups:
        kernels = [{"name": each.name, "us": median_us(next(positions))} for each in group]
        timed.append({"kernels": kernels, "us": sum(kernel["us"] for kernel in kernels)})
    return timed


def kind_of(launch: Json) -> str:
    """As in the report, but a generated GEMM counts as a GEMM, with its epilogue."""
    if launch.get("symbol") in ("attention", "attention_grad"):
        return "attention"
    return "gemm" if launch["kind"] == "kernel" and launch.get("flops") else str(launch["kind"])


def share_of_ceiling(launch: Json, ceilings: Json) -> Json:
    """A launch's rate, and that rate over the card's: a GEMM's for products, else a copy's."""
    if kind_of(launch) == "gemm" and any("f8E" in operand for operand in launch["inputs"]):
        ceiling, work = "fp8_tflops", launch["flops"]
    elif kind_of(launch) in ("gemm", "attention"):
        ceiling, work = "bf16_tflops", launch["flops"]
    else:
        ceiling, work = "copy_tbps", launch["bytes"]
    rate = work / launch["us"] / 1e6 if launch["us"] else None
    share = rate / ceilings[ceiling] if rate is not None and ceiling in ceilings else None
    return {"ceiling": ceiling, "rate": rate, "share": share}
