"""Runs the compiled whole models of bench.training."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from bench import measure
from bench.cases import Json
from bench.runtime import Program
from bench.step import Step
from bench.training_turns import LEARNING_RATE, check_device, get_device, start, time_turn

__all__ = ["check_device", "describe_card", "forget", "prepare", "start", "take_turn"]


class _ModelStep(Step):
    def __init__(self, artifact: Path) -> None:
        super().__init__(_load(artifact), get_device())
        torch.manual_seed(0)
        for name in ("tokens", "labels"):
            self.tensors[name].random_(len(self.tensors["model.embed_tokens.weight"]))
        self.tensors["grad.loss"].fill_(1)
        self.tensors["learning_rate"].fill_(LEARNING_RATE)
        self._seeds = [each for name, each in self.tensors.items() if name.endswith("seed")]

    def train(self) -> torch.Tensor:
        for seed in self._seeds:
            seed[1:] += 1
        self.run()
        return self.tensors["loss"]


@functools.cache
def _load(artifact: Path) -> Program:
    return Program(artifact, get_device())


def describe_card() -> Json:
    return measure.describe_card() if get_device() == "cuda" else {"card": "CPU"}


def prepare(artifacts: list[Path]) -> Json:
    """At once, since cuDNN compiles kernels for each. One that fails does so again when timed."""
    with ThreadPoolExecutor() as pool:
        for artifact in artifacts:
            pool.submit(_load, artifact)
    return {}


def _time_step(artifact: Path, seconds: float) -> Json:
    step = _ModelStep(artifact)
    result = time_turn(step.train, seconds)
    # A skipped step would be timed like any other.
    if not (norm := step.tensors["grad_norm"]).isfinite():
        raise RuntimeError(f"the gradient's norm is {norm.item()}")
    return result


def take_turn(artifact: Path, seconds: float) -> Json:
    """Each turn has new tensors, so that there is room for the peers between them."""
    try:
        return _time_step(artifact, seconds)
    finally:
        torch.cuda.empty_cache()


def time_launches(artifact: Path, commands: list[Json]) -> Json:
    result = measure.profile_commands(_ModelStep(artifact), commands, lead_in=3, steps=3)
    torch.cuda.empty_cache()
    return result


def time_copy() -> Json:
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda").random_()
    target = torch.empty_like(source)
    milliseconds = measure.step_ms(lambda: target.copy_(source), 0.05)
    return {"copy_tbps": 2 * source.nbytes / milliseconds / 1e9}


def forget() -> Json:
    _load.cache_clear()
    return {}
