"""What all the processes of bench.training do alike. Without a GPU they run on the CPU."""

import math
import time
from collections.abc import Callable

import torch

from bench.cases import Json

LEARNING_RATE = 1e-5


def get_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def start() -> None:
    check_device()


def check_device() -> None:
    """Raises if the CUDA context is lost."""
    torch.ones(1, device=get_device()).item()


def time_turn(step: Callable[[], torch.Tensor], seconds: float) -> Json:
    """The wall clock over back-to-back steps, each of which gives its loss."""

    def run(count: int) -> tuple[float, float]:
        begin = time.perf_counter()
        loss = [step() for _ in range(count)][-1]
        # The loss is known before the step ends.
        if loss.is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - begin) / count, loss.item()

    is_on_gpu = get_device() == "cuda"
    if is_on_gpu:
        torch.cuda.reset_peak_memory_stats()
    # The first step allocates memory, and may have no scales yet.
    run(1)
    each, loss = run(max(2, round(seconds / run(1)[0])))
    if not 0 < loss < math.inf:
        raise RuntimeError(f"the loss is {loss}")
    peak = torch.cuda.max_memory_allocated() / 2**30 if is_on_gpu else None
    return {"ms": 1e3 * each, "loss": loss, "peak_gib": peak}
