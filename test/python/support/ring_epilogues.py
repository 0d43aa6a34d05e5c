"""An MLP whose rings of GEMMs cast their results, for the simulated ranks and for NCCL."""

import numpy as np

from harness import BF16, assert_close, normal
from program_builder import Program
from rank_programs import SP

ROWS, WIDTH, INNER = 48, 32, 64
STATE = ("scale", "amax_history")


def get_flags(ranks):
    return "--tp", ranks, SP, "--overlap", "always", "--gemms", "fused"


def mlp(tokens, activation="swiglu", inner=INNER):
    p, wide = Program(), 2 * inner if activation == "swiglu" else inner
    x = p.input("x", [tokens, WIDTH], "bf16")
    up = p.parameter("up", [wide, WIDTH], "bf16"), p.parameter("bias", [wide], "bf16")
    down = p.parameter("down", [WIDTH, inner], "bf16")
    product = p.op("dense @ contract [1] x [1]", [x, *up], x.type.with_columns(wide))
    active = p.op(f"activation {activation} $", [product], x.type.with_columns(inner))
    p.output("y", p.op("dense @ contract [1] x [1]", [active, down], x.type))
    return p.text


def draw_inputs(rng, ranks):
    """A scale of 1 would clip the activation and flush its gradient. One chunk's scale would not
    suit the next."""
    sizes = np.repeat(4.0 ** np.arange(ranks), ROWS).astype(BF16)[:, None]
    return {
        "x": normal(rng, (ranks * ROWS, WIDTH), scale=10) * sizes,
        "up": normal(rng, (2 * INNER, WIDTH)),
        "bias": normal(rng, (2 * INNER,)),
        "down": normal(rng, (WIDTH, INNER)),
        "grad.y": normal(rng, (ranks * ROWS, WIDTH), scale=1e-12) * sizes,
    }


def check_cold_and_warm_steps(run_kernels, cpu, rng, ranks, tolerance):
    """`run_kernels` takes the arguments of Backend.run."""
    source, inputs = mlp(ranks * ROWS), draw_inputs(rng, ranks)
    recipe = "--recipe", "delayed", "--amax-history", 4

    def compare(inputs, *reference):
        actual = run_kernels(source, inputs, *recipe, *get_flags(ranks))
        expected = cpu.run(source, inputs, *recipe, *reference)
        assert actual.keys() == expected.keys()
        for name in actual.keys() - STATE:
            assert_close(actual[name], expected[name], tolerance, name)
        for name in STATE:
            np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, err_msg=name)
        return {name: expected[name] for name in STATE}

    # In a cold slot, each rank goes by the amax of its own columns.
    learnt = compare(inputs, "--tp", ranks, SP, "--overlap", "never")
    compare(draw_inputs(rng, ranks) | learnt)
