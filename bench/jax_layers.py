"""Times llama8b-mlp and llama8b-block through jax.jit, beside the same steps from the C runtime."""

import argparse
import ctypes
import functools
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import Fp8DirectDotGeneralOp
from jax import Array

from bench import ROOT
from bench.cases import STEP_ENTRIES, Case, Variant
from bench.order import shuffle_turns
from bench.runtime import DTYPES, Program
from bench.workloads import WORKLOADS
from te_mlir.common import recipe
from te_mlir.jax import autocast
from te_mlir.jax.flax import TransformerLayer
from te_mlir.jax.layernorm_mlp import layernorm_mlp
from te_mlir.jax.quantize import QuantizerFactory

MLP, BLOCK = "llama8b-mlp", "llama8b-block"
# The block has the same sizes.
WORKLOAD = WORKLOADS[MLP]
RECIPES = {
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
}
ROUNDS = 12
EPSILON = 1e-5
WEIGHT_DEVIATION = 0.023  # as Transformer Engine's PyTorch modules initialize

# Runs that many steps, and waits for them.
Steps = Callable[[int], None]


class Operands(NamedTuple):
    x: Array
    gamma: Array
    up: Array
    down: Array


# From its scaling state and its operands to its result.
Layer = Callable[[Any, Any], Any]


@jax.jit
def draw() -> tuple[Operands, Array]:
    """Also the result's gradient."""
    width, inner = WORKLOAD.width, WORKLOAD.inner
    hidden = WORKLOAD.batch, WORKLOAD.seq, width
    x, dy, up, down = (
        jax.random.normal(jax.random.key(seed, impl="rbg"), shape)
        for seed, shape in enumerate((hidden, hidden, (width, 2 * inner), (inner, width)))
    )
    drawn = Operands(x, jnp.ones(width), WEIGHT_DEVIATION * up, WEIGHT_DEVIATION * down), dy
    rounded: tuple[Operands, Array] = jax.tree.map(lambda each: each.astype(jnp.bfloat16), drawn)
    return rounded


def make_plain_layer(fp8: bool) -> tuple[Layer, Any]:
    """The layer and its first state."""
    product = Fp8DirectDotGeneralOp if fp8 else None

    def make_dense(features: int) -> nn.Dense:
        return nn.Dense(features, use_bias=False, dtype=jnp.bfloat16, dot_general_cls=product)

    def project(state: Any, x: Array, kernel: Array) -> Any:
        return make_dense(kernel.shape[1]).apply(state | {"params": {"kernel": kernel}}, x)

    def layer(state: Any, operands: Operands) -> Any:
        norm = nn.RMSNorm(EPSILON, jnp.bfloat16)
        normed: Any = norm.apply({"params": {"scale": operands.gamma}}, operands.x)
        gate, linear = jnp.split(project(state[0], normed, operands.up), 2, axis=-1)
        return project(state[1], jax.nn.silu(gate) * linear, operands.down)

    @jax.jit
    def make_state() -> Any:
        return flax.core.pop(make_dense(1).init(jax.random.key(0), jnp.ones((1, 1))), "params")[0]

    return layer, [make_state(), make_state()]


def make_our_layer(name: str) -> tuple[Layer, Any]:
    def layer(state: Any, operands: Operands) -> Array:
        return layernorm_mlp(
            operands.x,
            operands.gamma,
            None,
            [operands.up.reshape(WORKLOAD.width, 2, -1), operands.down],
            None,
            "rmsnorm",
            epsilon=EPSILON,
            activation_type=("silu", "linear"),
            quantizer_sets=state,
        )

    return layer, QuantizerFactory.create_set(2, fp8_recipe=getattr(recipe, RECIPES[name])())


def make_block() -> TransformerLayer:
    workload = WORKLOADS[BLOCK]
    base = json.loads((ROOT / workload.source).read_text())["rope_theta"]
    init = nn.initializers.normal(WEIGHT_DEVIATION)
    return TransformerLayer(
        workload.width,
        workload.inner,
        workload.heads,
        num_gqa_groups=workload.kv_heads,
        layernorm_type="rmsnorm",
        layernorm_epsilon=EPSILON,
        mlp_activations=("silu", "linear"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        enable_relative_embedding=False,
        enable_rotary_pos_emb=True,
        rotary_pos_emb_windows=(1, base),
        rotary_pos_emb_group_method="alternate",
        scale_attn_logits=True,
        scaled_query_init=False,
        mha_kernel_init=init,
        mlp_kernel_init=init,
        dtype=jnp.bfloat16,
    )


def make_flax_layer(name: str, x: Array) -> tuple[Layer, Any]:
    """Its operands are the input and the parameters."""
    block, chosen = make_block(), getattr(recipe, RECIPES[name])() if name in RECIPES else None

    def layer(state: Any, operands: tuple[Array, Any]) -> Any:
        with autocast(chosen is not None, chosen):
            return block.apply(state | {"params": operands[1]}, operands[0])

    @jax.jit
    def make_state(x: Array) -> Any:
        with autocast(chosen is not None, chosen):
            return flax.core.pop(block.init(jax.random.key(0), x), "params")[0]

    return layer, make_state(x)


@jax.jit
def measure_norms(results: Any) -> Array:
    return jnp.stack([jnp.linalg.norm(x.astype(jnp.float32)) for x in jax.tree.leaves(results)])


def build_jax_steps(
    layer: Layer, state: Any, operands: Any, dy: Array
) -> tuple[Steps, list[float]]:
    """Forward and backward, whose new state goes into the next step. Also the results' norms."""

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, operands: Any, dy: Array) -> tuple[Any, Any]:
        y, pull = jax.vjp(layer, state, operands)
        state, gradients = pull(dy)
        return state, (y, gradients)

    def run(count: int) -> Any:
        nonlocal state
        for _ in range(count):
            state, results = step(state, operands, dy)
        return jax.block_until_ready(results)

    return run, measure_norms(run(3)).tolist()


def make_tensor(program: Program, name: str) -> Array:
    """One that JAX's layer has in another shape, or not at all."""
    info, shape = program.tensors[name], program.get_shape(name)
    dtype = DTYPES[info.dtype]
    if name == "positions":
        return jnp.zeros(shape, dtype) + jnp.arange(shape[-1], dtype=dtype)
    if info.role != "parameter":
        return jnp.full(shape, info.initial_value, dtype)
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    key = jax.random.key(info._index, impl="rbg")
    return (WEIGHT_DEVIATION * jax.random.normal(key, shape)).astype(dtype)


def build_runtime_steps(case: Case, given: Mapping[str, Array]) -> Steps:
    """What te-run does: te-compile's artifact through libte_runtime, here on JAX's memory."""
    if error := case.compile().get("error"):
        raise RuntimeError(error)
    program = Program(case.artifact)
    if unknown := set(given) - set(program.tensors):
        raise RuntimeError(f"{case} has no tensor '{min(unknown)}'")
    arrays = [
        given[name] if name in given else make_tensor(program, name) for name in program.tensors
    ]
    arrays += [jnp.zeros(n, jnp.uint8) for n in (program.saved_bytes, program.workspace_bytes)]
    *tensors, saved, workspace = (x.block_until_ready().unsafe_buffer_pointer() for x in arrays)
    # XLA and the runtime both use the device's primary context.
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("the device has no primary context")
    entries = [entry for entry in STEP_ENTRIES if entry in program.entries]
    step = program.bind(entries, 0, tensors, saved, workspace)

    def run(count: int, _memory: object = arrays) -> None:
        for _ in range(count):
            step()
        if status := driver.cuCtxSetCurrent(context) or driver.cuCtxSynchronize():
            raise RuntimeError(f"the device reports the error {status}")

    return run


def check_norms(label: str, norms: list[float], expected: list[float], tolerance: float) -> None:
    if not all(
        math.isclose(*pair, rel_tol=tolerance) for pair in zip(norms, expected, strict=True)
    ):
        raise RuntimeError(f"{label}: the results have the norms {norms}, and not {expected}")


def build_mlp_rows(recipes: list[str], folder: str) -> dict[str, Steps]:
    operands, dy = draw()
    rows: dict[str, Steps] = {}
    rows["JAX, BF16"], expected = build_jax_steps(*make_plain_layer(fp8=False), operands, dy)

    def add(label: str, layer: Layer, state: Any) -> None:
        rows[label], norms = build_jax_steps(layer, state, operands, dy)
        check_norms(label, norms, expected, 0.05)

    add("Flax's FP8 dense", *make_plain_layer(fp8=True))
    # The kernels are random, so they serve as their own transposes.
    names = "x", "norm.weight", "fc1.weight", "fc2.weight", "grad.y"
    given = dict(zip(names, (*operands, dy), strict=True))
    for name in recipes:
        add(f"TE-MLIR in jax.jit, {name}", *make_our_layer(name))
        case = Case(MLP, name, Variant("default"), Path(folder, f"{name}.tem"))
        rows[f"TE-MLIR's C runtime, {name}"] = build_runtime_steps(case, given)
    return rows


def build_block_rows(recipes: list[str], folder: str) -> dict[str, Steps]:
    (x, *_), dy = draw()
    variables = jax.jit(make_block().init)(jax.random.key(0, impl="rbg"), x)
    operands, rows, expected = (x, nn.unbox(variables["params"])), {}, None
    for name in "bf16", *recipes:
        label = f"TE-MLIR's Flax layer, {name}"
        rows[label], norms = build_jax_steps(*make_flax_layer(name, x), operands, dy)
        expected = expected or norms
        check_norms(label, norms, expected, 0.1)
        case = Case(BLOCK, name, Variant("default"), Path(folder, f"{name}.tem"))
        rows[f"TE-MLIR's C runtime, {name}"] = build_runtime_steps(case, {"x": x, "grad.y": dy})
    return rows


BUILDERS = {MLP: build_mlp_rows, BLOCK: build_block_rows}


def measure(steps: Steps, count: int) -> float:
    start = time.perf_counter()
    steps(count)
    return (time.perf_counter() - start) * 1e3 / count


def report(workload: str, recipes: list[str], steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = BUILDERS[workload](recipes, folder)
    # A turn inherits the clocks of the one before it, so there is no rest between them.
    turns: dict[str, list[float]] = {label: [] for label in rows}
    for label in shuffle_turns(rows, ROUNDS + 1):
        turns[label].append(measure(rows[label], steps))
    print(f"\n| {workload} | ms | least | most |\n" + "| --- " * 4 + "|")
    for label, (_warm_up, *times) in turns.items():
        print(f"| {label} | {statistics.median(times):.2f} | {min(times):.2f} | {max(times):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.jax_layers", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=30, help="in each turn")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be positive")
    # XLA's GEMMs go to cuBLAS. Trying its Triton kernels too takes longer than the benchmark.
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false")
    if jax.default_backend() != "gpu":
        print("nothing is timed through JAX, which has no CUDA device; install jax[cuda13]")
        return
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, median of {ROUNDS} rounds")
    for workload in options.workloads:
        report(workload, options.recipes, options.steps)


if __name__ == "__main__":
    main()
