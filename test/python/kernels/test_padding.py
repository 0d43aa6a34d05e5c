"""Padding may hold anything, on every back end."""

import numpy as np
import pytest

from harness import assert_close
from program_builder import Program, Type

LENGTHS = {"queries": [150, 33, 0, 7], "keys": [129, 150, 5, 0]}


@pytest.mark.parametrize(("size", "options"), [(64, ""), (64, ", causal = true"), (6, "")])
def test_a_nan_past_the_lengths_reaches_nothing(backend, rng, size, options):
    """Keys and values are views. cuDNN takes heads of 64, and leaves those of 6 to our kernels."""
    program = Program(batch=4, seq=150)
    query = program.input("q", ["batch", "seq", size], "bf16")
    pair = program.input("kv", ["batch", "seq", 2 * size], "bf16")
    key, value = (program.op(f"slice $ axis 2 from {at}", [pair], query.type) for at in (0, size))
    lengths = [program.lengths(name, each, "seq") for name, each in LENGTHS.items()]
    syntax = f"attention $, $, $ lengths $, $ <heads = 1, kv_heads = 1{options}>"
    statistics = Type(("batch", 1, "seq"), "f32")
    y, _ = program.op(syntax, [query, key, value, *lengths], query.type, statistics)
    program.output("y", y)

    inputs = program.draw(rng, {"batch": 4, "seq": 150}, gradients=True)
    expected = backend.run(program.text, inputs)
    for name, side in {"q": "queries", "grad.y": "queries", "kv": "keys"}.items():
        for sequence, length in enumerate(LENGTHS[side]):
            inputs[name][sequence, length:] = np.nan
    actual = backend.run(program.text, inputs)
    for name in ("y", "grad.q", "grad.kv"):
        assert np.isfinite(actual[name].astype(np.float32)).all(), name
        # cuDNN sums a query's gradient in no fixed order.
        assert_close(actual[name], expected[name], 1e-3, name)
