"""Times the PyTorch modules in plain eager mode, beside PyTorch's own BF16 layers.

The "artifact" is what te-compile makes of the workload, launched as te-run launches it. The "graph"
is the module's own step, captured as one CUDA graph.

python -m bench.modules [WORKLOAD...]
"""

import argparse
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import te_mlir.pytorch as te
from bench import peer
from bench.cases import Case, Variant
from bench.order import shuffle_turns
from bench.runtime import Program
from bench.step import Step
from bench.workloads import WORKLOADS, Workload, uneven_groups
from te_mlir.common import recipe

RECIPES = {"bf16": None, "delayed": recipe.DelayedScaling()}
ROUNDS = 12
# Long enough for the card to settle at its power limit.
TURN_MS = 250
# As many tokens as inputs and outputs, from where FP8 loses to where it wins.
SQUARES = {
    f"linear-{n}": Workload("", "linear", 1, n, n, n, llama=False) for n in (1024, 4096, 8192)
}
LAYERS = {name: each for name, each in WORKLOADS.items() if not each.experts_per_token} | SQUARES


def build_layer(workload: Workload, **options: Any) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The module, and the options of its call."""
    options |= {"params_dtype": torch.bfloat16, "bias": not workload.llama}
    if workload.kind == "linear":
        return te.Linear(workload.width, workload.inner, **options), {}
    if workload.kind == "grouped":
        experts = te.GroupedLinear(workload.experts, workload.width, workload.inner, **options)
        return experts, {"m_splits": uneven_groups(workload.seq, workload.experts)}
    if workload.llama:
        options |= {"normalization": "RMSNorm", "activation": "swiglu"}
    if workload.kind == "mlp":
        return te.LayerNormMLP(workload.width, workload.inner, **options), {}
    layer = te.TransformerLayer(
        workload.width,
        workload.inner,
        workload.heads,
        num_gqa_groups=workload.kv_heads,
        attn_input_format="bshd",
        fuse_qkv_params=True,
        qkv_weight_interleaved=False,
        hidden_dropout=0,
        attention_dropout=0,
        **options,
    )
    rope = te.RotaryPositionEmbedding(workload.width // workload.heads)
    return layer, {"rotary_pos_emb": rope(workload.seq)} if workload.llama else {}


def build_step(workload: Workload, name: str) -> Callable[[], None]:
    """Does what the peer's step does."""
    torch.manual_seed(0)
    layer, options = build_layer(workload)
    shape = (workload.batch, workload.seq, workload.width)
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    width = workload.inner if workload.kind in ("linear", "grouped") else workload.width
    grad_y = torch.randn((*shape[:2], width), device="cuda", dtype=torch.bfloat16)
    leaves = [x, *layer.parameters()]

    def step() -> None:
        for leaf in leaves:
            leaf.grad = None
        with te.autocast(enabled=name != "bf16", recipe=RECIPES[name]):
            y = layer(x, **options)
        y.backward(grad_y)

    return step


def capture(step: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    # The graph has only the addresses of the tensors that the step holds.
    def replay(_: object = step) -> None:
        graph.replay()

    return replay


def load_artifact(workload: str) -> Step:
    with tempfile.TemporaryDirectory() as folder:
        case = Case(workload, "delayed", Variant("default"), Path(folder, "step.tem"))
        if error := case.compile().get("error"):
            raise RuntimeError(error)
        return Step(Program(case.artifact), "cuda")


def measure(step: Callable[[], None], repeats: int) -> tuple[float, float]:
    """The milliseconds of one step: until the host has enqueued it, and until it has run."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    enqueued = time.perf_counter()
    torch.cuda.synchronize()
    return (enqueued - start) * 1e3 / repeats, (time.perf_counter() - start) * 1e3 / repeats


def measure_in_turns(steps: dict[str, Callable[[], None]], rounds: int) -> dict[str, list[float]]:
    """The medians of `measure`."""
    for step in steps.values():
        measure(step, 3)
    repeats = {label: math.ceil(TURN_MS / measure(step, 3)[1]) for label, step in steps.items()}
    turns: dict[str, list[tuple[float, float]]] = {label: [] for label in steps}
    for label in shuffle_turns(steps, rounds):
        # In a long run the host would wait for room in the device's queue.
        host, _ = measure(steps[label], math.ceil(repeats[label] / 4))
        turns[label].append((host, measure(steps[label], repeats[label])[1]))
    return {label: [*map(statistics.median, zip(*turns[label], strict=True))] for label in steps}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["linear", "gpt2-block", "moe-fine", "llama8b-block", *SQUARES]
    parser.add_argument("workloads", nargs="*", default=usual)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - LAYERS.keys():
        parser.error(f"there is no workload {min(unknown)}; there are {', '.join(LAYERS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")

    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, median of {options.rounds} rounds")
    print("| workload | layer | host ms | total ms | against PyTorch |\n" + "| --- " * 5 + "|")
    for name in options.workloads:
        steps = {"PyTorch bf16": peer.build_step(LAYERS[name], "cuda", compiled=False)}
        steps |= {f"TE-MLIR {each}": build_step(LAYERS[name], each) for each in RECIPES}
        steps["graph, delayed"] = capture(build_step(LAYERS[name], "delayed"))
        if name in WORKLOADS:
            artifact = load_artifact(name)
            steps["artifact, delayed"] = artifact.run
        times = measure_in_turns(steps, options.rounds)
        for label, (host, total) in times.items():
            ratio = total / times["PyTorch bf16"][1]
            print(f"| {name} | {label} | {host:.3f} | {total:.3f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
