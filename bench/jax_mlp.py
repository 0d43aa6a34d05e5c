"""Times llama8b-mlp through jax.jit, beside the same step from the C runtime, JAX and Flax."""

import argparse
import ctypes
import functools
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import Fp8DirectDotGeneralOp
from jax import Array

from bench.cases import STEP_ENTRIES, Case, Variant, add_prefix_option
from bench.runtime import Artifact, Program, Role
from bench.workloads import WORKLOADS

NAME = "llama8b-mlp"
WORKLOAD = WORKLOADS[NAME]
RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
}
ROUNDS = 5
# As Transformer Engine's PyTorch modules, and the other benchmarks, draw their weights.
KERNEL_INIT = nn.initializers.normal(0.023)

# Runs that many steps, and waits for them.
Steps = Callable[[int], None]


class PlainMlp(nn.Module):
    dot_general_cls: Any = None

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, None]:
        types: dict[str, Any] = {"dtype": jnp.bfloat16, "param_dtype": jnp.bfloat16}
        dense = functools.partial(
            nn.Dense,
            use_bias=False,
            kernel_init=KERNEL_INIT,
            dot_general_cls=self.dot_general_cls,
            **types,
        )
        gate, up = jnp.split(
            dense(features=2 * WORKLOAD.inner)(nn.RMSNorm(1e-5, **types)(x)), 2, axis=-1
        )
        return dense(features=WORKLOAD.width)(jax.nn.silu(gate) * up), None


def draw(seed: int, shape: tuple[int, ...]) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.float32).astype(jnp.bfloat16)


def build_jax_steps(module: nn.Module) -> Steps:
    """Forward and backward, with the new scaling state going into the next step."""
    x, dy = (draw(seed, (WORKLOAD.batch, WORKLOAD.seq, WORKLOAD.width)) for seed in (0, 1))
    state = dict(jax.jit(module.init)(jax.random.key(2), x))
    parameters = state.pop("params")

    def step(state: Any, parameters: Any, x: Array, dy: Array) -> tuple[Any, Any]:
        def forward(state: Any, parameters: Any, x: Array) -> Any:
            return module.apply(state | {"params": parameters}, x)[0]

        y, pull = jax.vjp(forward, state, parameters, x)
        state, *gradients = pull(dy)
        return state, (y, gradients)

    compiled = jax.jit(step, donate_argnums=0).lower(state, parameters, x, dy).compile()

    def run(count: int) -> None:
        nonlocal state
        for _ in range(count):
            state, results = compiled(state, parameters, x, dy)
        jax.block_until_ready(results)

    for _ in range(2):
        state, results = compiled(state, parameters, x, dy)
    if not all(0 < abs(leaf).max() < math.inf for leaf in jax.tree.leaves(results)):
        raise RuntimeError("results are zero or not finite")
    return run


def build_our_steps(name: str) -> Steps:
    import te_mlir.jax as te  # From the prefix, which is known only now.
    from te_mlir.common import recipe

    module = te.flax.LayerNormMLP(
        WORKLOAD.inner,
        activations=("silu", "linear"),
        layernorm_type="rmsnorm",
        epsilon=1e-5,
        dtype=jnp.bfloat16,
        kernel_init=KERNEL_INIT,
    )
    with te.autocast(enabled=True, recipe=getattr(recipe, RECIPES[name])()):
        return build_jax_steps(module)


def build_runtime_steps(case: Case) -> Steps:
    """What te-run does: te-compile's artifact through libte_runtime, here on JAX's memory."""
    if error := case.compile().get("error"):
        raise RuntimeError(error)
    artifact = Artifact(case.prefix, case.artifact)
    arrays = []
    for seed, info in enumerate(artifact.tensors):
        if info.role == Role.STATE:
            arrays.append(jnp.full(info.shape, info.initial_value, info.dtype))
        elif info.role == Role.PARAMETER:
            arrays.append(0.023 * draw(seed, info.shape) + (len(info.shape) == 1))
        else:
            arrays.append(draw(seed, info.shape))
    arrays += [jnp.zeros(n, jnp.uint8) for n in (artifact.saved_bytes, artifact.workspace_bytes)]
    *tensors, saved, workspace = (x.block_until_ready().unsafe_buffer_pointer() for x in arrays)
    # XLA and the runtime both use the device's primary context.
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("the device has no primary context")
    entries = [entry for entry in STEP_ENTRIES if entry in artifact.entries]
    step = Program(artifact).bind(entries, 0, tensors, saved, workspace)

    def run(count: int, _memory: object = arrays) -> None:
        for _ in range(count):
            step()
        if status := driver.cuCtxSynchronize_v2(context):
            raise RuntimeError(f"the device reports the error {status}")

    return run


def measure(steps: Steps, count: int) -> float:
    start = time.perf_counter()
    steps(count)
    return (time.perf_counter() - start) * 1e3 / count


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.jax_mlp", description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=30, help="in each turn")
    add_prefix_option(parser)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be positive")
    if jax.default_backend() != "gpu":
        parser.error("this needs a CUDA device, and JAX's CUDA plugin")
    sys.path.insert(0, os.fspath(options.prefix / "python"))

    rows = {
        "JAX, BF16": build_jax_steps(PlainMlp()),
        "Flax's FP8 dense": build_jax_steps(PlainMlp(Fp8DirectDotGeneralOp)),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name in options.recipes:
            rows[f"TE-MLIR in jax.jit, {name}"] = build_our_steps(name)
            case = Case(NAME, name, Variant("default"), options.prefix, Path(folder, f"{name}.tem"))
            rows[f"TE-MLIR's C runtime, {name}"] = build_runtime_steps(case)
    # In turns and without rest, so that all meet the same clocks. The first round warms up.
    rounds = [[measure(each, options.steps) for each in rows.values()] for _ in range(ROUNDS + 1)]
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, median of {ROUNDS} rounds")
    print(f"| {NAME} | ms | least | most |\n" + "| --- " * 4 + "|")
    for label, times in zip(rows, zip(*rounds[1:], strict=True), strict=True):
        print(f"| {label} | {statistics.median(times):.2f} | {min(times):.2f} | {max(times):.2f} |")


if __name__ == "__main__":
    main()
